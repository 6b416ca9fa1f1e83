//! Reads the members of a gzip file as one stream (RFC 1952 §2.2).
//!
//! flate2's `MultiGzDecoder` fails on the zeros with which tapes and `dd` pad a file, though gzip
//! itself accepts them.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::GzDecoder;

pub(super) const MAGIC: [u8; 2] = [0x1f, 0x8b];
const BUFFER_LEN: usize = 32 << 10;

pub(super) struct Members<'s>(GzDecoder<Box<dyn BufRead + 's>>);

impl<'s> Members<'s> {
    pub fn new(stream: impl Read + 's) -> Self {
        Self(GzDecoder::new(Box::new(BufReader::with_capacity(BUFFER_LEN, stream))))
    }

    /// After a member: passes any zeros, and returns whether something follows them.
    fn skip_padding(&mut self) -> io::Result<bool> {
        let stream = self.0.get_mut();
        loop {
            let bytes = stream.fill_buf()?;
            match bytes.iter().take_while(|&&byte| byte == 0).count() {
                0 => return Ok(!bytes.is_empty()),
                zeros => stream.consume(zeros),
            }
        }
    }
}

impl Read for Members<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.0.read(buffer)?;
            if count > 0 || buffer.is_empty() || !self.skip_padding()? {
                return Ok(count);
            }
            let stream = std::mem::replace(self.0.get_mut(), Box::new(io::empty()));
            self.0.reset(stream);
        }
    }
}
