//! The bytes of a capture, decompressed if need be, in a window that moves through them.
//!
//! `pcap-parser` has streaming readers of its own, but they drop the cause of an I/O error, need
//! the whole file header from the first read, and fail on blocks that replay has no use for.

use std::io::{self, Cursor, Read};

use super::errors::unreadable;
use super::gzip::{self, Members};
use crate::Error;

/// The window's first size. It grows to hold the longest record so far.
const WINDOW_LEN: usize = 256 << 10;

pub(super) struct Input<'s> {
    /// The byte order of the file's fields, which in pcapng each section sets anew.
    pub is_big_endian: bool,
    source: Box<dyn Read + 's>,
    window: Vec<u8>,
    start: usize,
    end: usize,
    /// Where `start` is in the decompressed stream.
    offset: u64,
    lacks_gzip_trailer: bool,
    /// The first sign of damage that did not stop the reading.
    damage: Option<String>,
}

impl<'s> Input<'s> {
    pub fn new(mut stream: impl Read + 's) -> Result<Self, Error> {
        let mut magic = Vec::new();
        stream.by_ref().take(2).read_to_end(&mut magic).map_err(unreadable)?;
        let is_gzip = magic == gzip::MAGIC;
        let mut source: Box<dyn Read> = Box::new(Cursor::new(magic).chain(stream));
        if is_gzip {
            source = Box::new(Members::new(source));
        }
        Ok(Self {
            is_big_endian: false,
            source,
            window: vec![0; WINDOW_LEN],
            start: 0,
            end: 0,
            offset: 0,
            lacks_gzip_trailer: false,
            damage: None,
        })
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
            match self.source.read(&mut self.window[self.end..]) {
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

    pub fn available(&self) -> &[u8] {
        &self.window[self.start..self.end]
    }

    /// The 32-bit field that starts `at` bytes into what `fill` has made available.
    pub fn peek_u32(&self, at: usize) -> u32 {
        let bytes = std::array::from_fn(|index| self.window[self.start + at + index]);
        if self.is_big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) }
    }

    /// The first of two 16-bit fields there.
    pub fn peek_u16(&self, at: usize) -> u16 {
        (self.peek_u32(at) >> if self.is_big_endian { 16 } else { 0 }) as u16
    }

    /// Consumes bytes that `fill` has made available.
    pub fn take(&mut self, len: usize) -> &mut [u8] {
        self.start += len;
        self.offset += len as u64;
        &mut self.window[self.start - len..self.start]
    }

    /// After `fill` has failed: whether the stream stopped in the middle of something.
    pub fn ended_early(&self) -> bool {
        self.start < self.end || self.lacks_gzip_trailer
    }

    /// Notes that the record at hand looks damaged, though a careless writer could have made it so.
    #[cold]
    pub fn suspect(&mut self, sign: &str) {
        self.damage.get_or_insert_with(|| format!("the record at byte {} {sign}", self.offset));
    }

    pub fn damage(&self) -> Option<&str> {
        self.damage.as_deref()
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }
}
