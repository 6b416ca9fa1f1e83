//! Moves frames between the TAP and a link, in bounded batches and with no allocation.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::{DropReason, Link, SendError};
use rustix::io::{Errno, read, write, writev};

use super::tap::{Tap, deleted};
use crate::port::Port;
use crate::runtime::Runtime;

/// The largest IP packet, behind its virtio, Ethernet and two VLAN headers.
const BUFFER_LEN: usize = Offload::LEN + 14 + 8 + 40 + 65_535;
/// One turn's share in each direction, so that neither starves the other, or the link's timers.
const FRAMES_PER_TURN: usize = 64;
const DELIVERED_PER_TURN: usize = 512 * 1024;
const SENT_PER_TURN: usize = 128 * 1024;
/// Frames in one turn that count as a burst.
const BURST: usize = 16;
/// A yield this long gave the core to a busy process and not to a reader, so yielding pauses.
const LONG_YIELD: Duration = Duration::from_millis(1);
/// Room for the virtio header and all the slices that the link lends for one merged frame.
const MOST_PARTS: usize = 128;

pub struct Pump {
    tap: Tap,
    /// What is merged on the way to the kernel, which is less than it offered once it has refused.
    merging: Option<Merging>,
    buffer: Box<[u8]>,
    /// The frame in `buffer` that the link has not taken in full.
    unsent: Option<Unsent>,
    /// False once a read has found nothing, so that no system call is spent on asking again.
    may_have_frames: bool,
    next_yield: Instant,
}

#[derive(Clone, Copy)]
struct Unsent {
    len: usize,
    next_piece: usize,
}

impl Pump {
    pub fn new(tap: Tap) -> Self {
        let (merging, buffer) = (tap.merging(), vec![0; BUFFER_LEN].into());
        Self {
            tap,
            merging,
            buffer,
            unsent: None,
            may_have_frames: true,
            next_yield: Instant::now(),
        }
    }

    pub fn tap(&self) -> &Tap {
        &self.tap
    }

    /// Whether a frame is waiting for the send pool.
    pub fn is_blocked(&self) -> bool {
        self.unsent.is_some()
    }

    /// Makes the next turn read the TAP.
    pub fn expect_frames(&mut self) {
        self.may_have_frames = true;
    }

    /// Returns whether anything moved.
    pub fn turn(&mut self, runtime: &mut Runtime) -> anyhow::Result<bool> {
        let Some(link) = runtime.link_mut() else {
            let discarded = self.next_frame(|reason| runtime.count_drop(reason))?.is_some();
            if discarded {
                runtime.count_drop(DropReason::LinkDown);
            }
            return Ok(discarded);
        };
        let delivered = self.deliver(link);
        // The host's stack may have queued an answer, such as an ACK, during the write.
        self.may_have_frames |= delivered;
        let sent = self.send(link)?;
        link.flush();
        Ok(delivered || sent)
    }

    fn deliver(&mut self, link: &mut Link<Port>) -> bool {
        let tap = &self.tap;
        let (mut frames, mut bytes, mut refused) = (0, 0, None);
        while frames < FRAMES_PER_TURN && bytes < DELIVERED_PER_TURN && refused.is_none() {
            let found = if let Some(merging) = self.merging {
                link.receive_coalesced(merging, |offload, parts| {
                    // Each merged UDP datagram takes room in the reader's socket, so each counts.
                    if offload.gso_type == Offload::GSO_UDP_L4 {
                        frames += parts.len() - 2;
                    }
                    let result = write_parts(tap, offload, parts);
                    if result == Err(Errno::INVAL) && parts.len() > 1 {
                        refused = Some(offload.gso_type);
                    }
                    result.map(|len| bytes += len).is_ok()
                })
            } else {
                let taken = link.receive(|frame| match tap.merging().is_some() {
                    true => write_parts(tap, &Offload::default(), &[frame]),
                    false => write(tap, frame),
                });
                match taken {
                    Some(Ok(len)) => bytes += len,
                    Some(Err(_)) => link.count_drop(DropReason::HostRefused),
                    None => {}
                }
                taken.is_some()
            };
            if !found {
                break;
            }
            frames += 1;
        }
        if let Some(gso_type) = refused {
            self.stop_merging(gso_type);
        }
        if frames >= BURST {
            self.let_readers_run();
        }
        frames > 0
    }

    /// Some kernels accept the offloads, and then refuse each merged write. The link still has the
    /// frames of this one.
    #[cold]
    fn stop_merging(&mut self, gso_type: u8) {
        if self.merging == self.tap.merging() {
            log::warn!(
                "the kernel refuses merged frames, so it gets plain ones, which is slower; use \
                 another kernel, or give --no-offload to silence this"
            );
        }
        self.merging = (gso_type == Offload::GSO_UDP_L4).then_some(Merging::Tcp);
    }

    /// Yields after a burst. A program that shares this core must read before its socket overflows.
    fn let_readers_run(&mut self) {
        let start = Instant::now();
        if start >= self.next_yield {
            std::thread::yield_now();
            let waited = start.elapsed();
            if waited > LONG_YIELD {
                self.next_yield = start + 3 * waited;
            }
        }
    }

    fn send(&mut self, link: &mut Link<Port>) -> anyhow::Result<bool> {
        let (mut frames, mut bytes) = (0, 0);
        while frames < FRAMES_PER_TURN && bytes < SENT_PER_TURN {
            let Some(mut unsent) = self.next_frame(|reason| link.count_drop(reason))? else {
                break;
            };
            let (frame, first_piece) = (&self.buffer[..unsent.len], unsent.next_piece);
            let result = if self.tap.merging().is_none() {
                link.send(frame)
            } else if let Ok(offload) = Offload::parse(frame) {
                link.send_offloaded(&frame[Offload::LEN..], &offload, &mut unsent.next_piece)
            } else {
                link.count_drop(DropReason::MalformedOffload);
                Ok(())
            };
            // Any other error is a drop, which the link has counted.
            if result == Err(SendError::Busy) {
                self.unsent = Some(unsent);
                return Ok(frames > 0 || unsent.next_piece != first_piece);
            }
            frames += 1;
            bytes += unsent.len;
        }
        Ok(frames > 0)
    }

    fn next_frame(
        &mut self,
        count_drop: impl FnOnce(DropReason),
    ) -> anyhow::Result<Option<Unsent>> {
        if self.unsent.is_some() || !self.may_have_frames {
            return Ok(self.unsent.take());
        }
        match read(&self.tap, &mut self.buffer[..]) {
            // Of a longer frame the kernel reports the whole length; the link finds it truncated.
            Ok(len) => Ok(Some(Unsent { len: len.min(BUFFER_LEN), next_piece: 0 })),
            Err(Errno::AGAIN) => {
                self.may_have_frames = false;
                Ok(None)
            }
            // The kernel had no virtio header for the frame's kind of segmentation.
            Err(Errno::INVAL) => {
                count_drop(DropReason::MalformedOffload);
                Ok(None)
            }
            Err(Errno::INTR) => Ok(None),
            Err(Errno::BADFD | Errno::FAULT) => Err(deleted()),
            Err(error) => {
                Err(anyhow!("cannot read from the interface: {error}; start the driver again"))
            }
        }
    }
}

fn write_parts(tap: &Tap, offload: &Offload, parts: &[&[u8]]) -> Result<usize, Errno> {
    let header = offload.octets();
    let mut slices = [IoSlice::new(&header); MOST_PARTS];
    let slices = slices.get_mut(..=parts.len()).ok_or(Errno::MSGSIZE)?;
    for (slice, part) in slices[1..].iter_mut().zip(parts) {
        *slice = IoSlice::new(part);
    }
    writev(tap, slices)
}
