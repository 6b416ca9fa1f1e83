//! The bytes of a capture, decompressed if need be, in a window that moves through them.

use std::io::{self, Chain, Cursor, Read};

use flate2::read::MultiGzDecoder;
use pcap_file::Endianness;

use crate::{Error, ErrorKind};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const WINDOW_LEN: usize = 256 << 10;

/// The stream, with the bytes that were read to recognise it put back.
type Rewound<R> = Chain<Cursor<Vec<u8>>, R>;

enum Source<R> {
    Plain(Rewound<R>),
    Gzip(Box<MultiGzDecoder<Rewound<R>>>),
}

pub(super) struct Input<R> {
    source: Source<R>,
    window: Vec<u8>,
    start: usize,
    end: usize,
    /// Of `start`, in the decompressed stream.
    offset: u64,
    lacks_gzip_trailer: bool,
}

impl<R: Read> Input<R> {
    pub fn new(mut stream: R) -> Result<Self, Error> {
        let mut magic = Vec::new();
        stream.by_ref().take(2).read_to_end(&mut magic).map_err(unreadable)?;
        let is_gzip = magic == GZIP_MAGIC;
        let stream = Cursor::new(magic).chain(stream);
        let source = match is_gzip {
            true => Source::Gzip(Box::new(MultiGzDecoder::new(stream))),
            false => Source::Plain(stream),
        };
        let window = vec![0; WINDOW_LEN];
        Ok(Self { source, window, start: 0, end: 0, offset: 0, lacks_gzip_trailer: false })
    }

    /// Makes `len` bytes available, and returns false if the stream ends first.
    #[inline]
    pub fn fill(&mut self, len: usize) -> Result<bool, Error> {
        if self.end - self.start >= len { Ok(true) } else { self.refill(len) }
    }

    fn refill(&mut self, len: usize) -> Result<bool, Error> {
        self.window.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.window.len() < len {
            self.window.resize(len, 0);
        }
        while self.end < len {
            let room = &mut self.window[self.end..];
            let result = match &mut self.source {
                Source::Plain(stream) => stream.read(room),
                Source::Gzip(stream) => stream.read(room),
            };
            match result {
                Ok(0) => return Ok(false),
                Ok(count) => self.end += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    self.lacks_gzip_trailer = true;
                    return Ok(false);
                }
                Err(error) => return Err(unreadable(error)),
            }
        }
        Ok(true)
    }
}

impl<R> Input<R> {
    pub fn available(&self) -> &[u8] {
        &self.window[self.start..self.end]
    }

    /// Consumes bytes that `fill` has made available.
    pub fn take(&mut self, len: usize) -> &[u8] {
        self.start += len;
        self.offset += len as u64;
        &self.window[self.start - len..self.start]
    }

    /// After `fill` has failed: whether the stream stopped in the middle of something.
    pub fn ended_early(&self) -> bool {
        self.start < self.end || self.lacks_gzip_trailer
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }
}

/// Bytes in a file's own byte order. The caller has checked their length.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a [u8], pub Endianness);

impl Fields<'_> {
    fn little_endian<const N: usize>(self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.0[offset..offset + N]);
        if matches!(self.1, Endianness::Big) {
            bytes.reverse();
        }
        bytes
    }

    pub fn u16(self, offset: usize) -> u16 {
        u16::from_le_bytes(self.little_endian(offset))
    }

    pub fn u32(self, offset: usize) -> u32 {
        u32::from_le_bytes(self.little_endian(offset))
    }

    pub fn i64(self, offset: usize) -> i64 {
        i64::from_le_bytes(self.little_endian(offset))
    }
}

fn unreadable(error: io::Error) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("cannot read the capture: {error}"),
        "check that it is a readable file, and undamaged if it is compressed",
    )
}
