//! Writes frames to the TAP, merged as far as the kernel takes that.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use ipoib_netstack::Link;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{LinkExt, ReceiveTray};
use rustix::io::{Errno, writev};

use crate::port::Port;

/// One turn's share, so that neither direction starves the other, or the link's timers.
const FRAMES_PER_TURN: usize = 64;
const BYTES_PER_TURN: usize = 512 * 1024;
/// Frames in one turn that count as a burst.
const BURST: usize = 16;
/// A yield this long gave the core to a busy process and not to a reader, so yielding pauses.
const LONG_YIELD: Duration = Duration::from_millis(1);
/// Room for the virtio header and all the slices that the link lends for one merged frame.
const MOST_PARTS: usize = 128;

/// Where frames wait for the host.
pub trait Arrivals {
    /// As [`LinkExt::receive_coalesced`].
    fn next(&mut self, merging: Merging, write: impl FnOnce(&Offload, &[&[u8]]) -> bool) -> bool;
}

impl Arrivals for Link<Port> {
    fn next(&mut self, merging: Merging, write: impl FnOnce(&Offload, &[&[u8]]) -> bool) -> bool {
        self.receive_coalesced(merging, write)
    }
}

impl Arrivals for ReceiveTray {
    fn next(&mut self, merging: Merging, write: impl FnOnce(&Offload, &[&[u8]]) -> bool) -> bool {
        self.receive_coalesced(merging, write)
    }
}

#[derive(Clone)]
pub struct Writer {
    tap: Arc<OwnedFd>,
    has_header: bool,
    /// It is less than the kernel offered once that has refused.
    merging: Merging,
    next_yield: Instant,
}

impl Writer {
    pub fn new(tap: Arc<OwnedFd>, has_header: bool, merging: Merging) -> Self {
        Self { tap, has_header, merging, next_yield: Instant::now() }
    }

    /// Writes one turn's share, and returns whether there was anything.
    pub fn deliver(&mut self, arrivals: &mut impl Arrivals) -> bool {
        let (mut frames, mut bytes, mut refused) = (0, 0, None);
        while frames < FRAMES_PER_TURN && bytes < BYTES_PER_TURN && refused.is_none() {
            let found = arrivals.next(self.merging, |offload, parts| {
                // Each merged UDP datagram takes room in the reader's socket, so each counts.
                if offload.gso_type == Offload::GSO_UDP_L4 {
                    frames += parts.len() - 2;
                }
                let result = self.write(offload, parts);
                if result == Err(Errno::INVAL) && parts.len() > 1 {
                    refused = Some(offload.gso_type);
                }
                result.map(|len| bytes += len).is_ok()
            });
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

    fn write(&self, offload: &Offload, parts: &[&[u8]]) -> Result<usize, Errno> {
        let header = offload.octets();
        let header = IoSlice::new(if self.has_header { &header } else { &[] });
        if let [frame] = parts {
            return writev(&self.tap, &[header, IoSlice::new(frame)]);
        }
        let mut slices = [header; MOST_PARTS];
        let slices = slices.get_mut(..=parts.len()).ok_or(Errno::MSGSIZE)?;
        for (slice, part) in slices[1..].iter_mut().zip(parts) {
            *slice = IoSlice::new(part);
        }
        writev(&self.tap, slices)
    }

    /// Some kernels accept the offloads, and then refuse each merged write. The frames of this one
    /// are still there.
    #[cold]
    fn stop_merging(&mut self, gso_type: u8) {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            log::warn!(
                "the kernel refuses merged frames, so it gets plain ones, which is slower; use \
                 another kernel, or give --no-offload to silence this"
            );
        });
        self.merging =
            if gso_type == Offload::GSO_UDP_L4 { Merging::Tcp } else { Merging::Nothing };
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
}

/// For frames from elsewhere on this host.
#[cfg(feature = "vhost-user")]
impl Writer {
    pub fn takes(&self, offload: &Offload) -> bool {
        self.merging != Merging::Nothing
            || (offload.gso_type == Offload::GSO_NONE && !offload.needs_checksum())
    }

    /// Returns whether the kernel took it.
    pub fn put(&mut self, offload: &Offload, frame: &[u8]) -> bool {
        self.write(offload, &[frame]).is_ok()
    }
}
