//! Reads frames from some of the TAP's queues, and keeps each until it has been sent in full.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::anyhow;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::{DropReason, Link, SendError};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, read};

use super::LONGEST_FRAME;
use super::guests::Guests;
use super::tap::deleted;
use crate::port::Port;

const BUFFER_LEN: usize = Offload::LEN + LONGEST_FRAME;

/// Room for one frame, and how far that has been sent.
pub struct Outgoing {
    buffer: Box<[u8]>,
    /// With the virtio header. 0 while there is no frame.
    len: usize,
    next_piece: usize,
    /// Whether the guests have seen it.
    is_switched: bool,
}

impl Outgoing {
    pub fn new() -> Self {
        Self { buffer: vec![0; BUFFER_LEN].into(), len: 0, next_piece: 0, is_switched: false }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn clear(&mut self) {
        (self.len, self.next_piece, self.is_switched) = (0, 0, false);
    }

    /// The frame, the work that is left to do on it, and the first piece that has not been sent.
    pub fn parts(&mut self) -> Result<(&[u8], Offload, &mut usize), DropReason> {
        let bytes = &self.buffer[..self.len];
        let offload = Offload::parse(bytes)?;
        Ok((&bytes[Offload::LEN..], offload, &mut self.next_piece))
    }

    /// Gives the link as much as it takes, and returns whether that was anything.
    #[inline]
    pub fn send(&mut self, link: &mut Link<Port>, guests: &mut Option<Box<dyn Guests>>) -> bool {
        let first_piece = self.next_piece;
        let guests = guests.as_mut().filter(|_| !std::mem::replace(&mut self.is_switched, true));
        let is_done = match self.parts() {
            // Any other error is a drop, which the link has counted.
            Ok((frame, offload, next_piece)) => {
                guests.is_some_and(|guests| guests.take_from_host(link, frame, &offload))
                    || link.send_offloaded(frame, &offload, next_piece) != Err(SendError::Busy)
            }
            Err(reason) => {
                link.count_drop(reason);
                true
            }
        };
        if is_done {
            self.clear();
        }
        is_done || self.next_piece != first_piece
    }
}

pub struct Reader {
    queues: Vec<Arc<OwnedFd>>,
    has_header: bool,
    /// The queue that is read next.
    turn: usize,
    /// How many reads in a row may still find nothing, before all queues are known to be empty.
    tries: usize,
}

impl Reader {
    pub fn new(queues: Vec<Arc<OwnedFd>>, has_header: bool) -> Self {
        Self { tries: queues.len(), queues, has_header, turn: 0 }
    }

    /// Until this is called, no system call is spent on queues that were found empty.
    pub fn expect_frames(&mut self) {
        self.tries = self.queues.len();
    }

    /// One for each queue.
    pub fn watched(&self, events: PollFlags) -> impl Iterator<Item = PollFd<'_>> {
        self.queues.iter().map(move |queue| PollFd::new(queue, events))
    }

    /// Reads a frame into `out`, which is empty, and returns whether there was one.
    #[inline]
    pub fn read(&mut self, out: &mut Outgoing) -> anyhow::Result<bool> {
        // Where the kernel writes no virtio header, the buffer's zeros stand for one.
        let start = if self.has_header { 0 } else { Offload::LEN };
        while self.tries > 0 {
            self.turn = if self.turn + 1 < self.queues.len() { self.turn + 1 } else { 0 };
            out.len = match read(&self.queues[self.turn], &mut out.buffer[start..]) {
                // Of a longer frame the kernel reports the whole length; the link finds it truncated.
                Ok(len) => (start + len).min(BUFFER_LEN),
                // The kernel had no virtio header for the frame's kind of segmentation. A length
                // too short for one gets it counted as that.
                Err(Errno::INVAL) => 1,
                Err(Errno::INTR) => continue,
                Err(Errno::AGAIN) => {
                    self.tries -= 1;
                    continue;
                }
                Err(Errno::BADFD | Errno::FAULT) => return Err(deleted()),
                Err(error) => {
                    return Err(anyhow!(
                        "cannot read from the interface: {error}; start the driver again"
                    ));
                }
            };
            self.expect_frames();
            return Ok(true);
        }
        Ok(false)
    }
}
