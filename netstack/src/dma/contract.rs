//! The two traits that a link needs from its hardware.
#![allow(unsafe_code)]

use super::attributes::{Event, Path, PortInfo, QueueConfig};
use super::cache::Cache;
use super::region::Regions;
use super::work::{AddressHandle, Buffer, Completion, ReceiveRequest, SendRequest};
use crate::{Error, Gid, Lid, PKey, Qpn};

/// The length of a management datagram.
pub const MAD_LEN: usize = 256;

/// One InfiniBand port that sends and receives unreliable datagrams. No method blocks for long.
///
/// All queue pairs take their buffers from one shared receive queue, and report to one completion
/// queue. An adapter that opens only one queue pair at a time can use that pair's own receive queue:
/// a link posts receives only while a queue is open, and posts again what closing one flushes.
///
/// Each accepted request completes exactly once, unless the adapter is gone. Sends of one queue
/// complete in order. A failed send stops its queue's sending, and a failed receive stops the
/// whole queue pair; later sends are flushed until [`Adapter::restart_queue`].
///
/// # Memory
///
/// A region is divided into slots, each of which starts and ends on a multiple of 64 bytes and has
/// one owner at a time. So no cache line is shared between owners. A buffer lies in one slot, and may
/// cross a page.
///
/// | Buffer | Starts | Length | The CPU | The device |
/// |---|---|---|---|---|
/// | Send | On a multiple of 4, usually 60 bytes into a line | Any, from 1 to the MTU | Writes the slot before the post | Reads the buffer, and may read the rest of its lines |
/// | Receive | On a multiple of 4, usually 20 bytes into a line | A multiple of 4: 40 and the MTU | Reads **and writes** the slot between its completion and its next post | Writes only inside the buffer |
/// | [Management datagram](Management) | On a multiple of 64 | 256 | Writes a request before the post, and reads an answer after the call | As that trait says |
///
/// From a post until its completion has been polled, the CPU touches no byte of the slot.
///
/// # Safety
///
/// The implementer guarantees:
///
/// - The two regions from [`Adapter::register`] are initialised, do not overlap, and stay valid for
///   reads and writes at the same CPU address until the adapter is dropped, even if it is moved,
///   and from any thread that it is moved to. Nothing else uses them.
/// - The device touches only the buffers of requests that are posted and not yet completed. It
///   writes only those of receives. [`Management`] says when it may touch a management datagram.
/// - CPU writes made before a post are visible to the device, and the device's writes are visible
///   to the CPU once [`Adapter::poll`] has returned the completion. Barriers are the adapter's
///   work. So is cache maintenance, which it may leave to its [`cache`](Adapter::cache).
/// - A post returns no fewer requests than it accepted.
/// - On drop, the device stops before the memory is released. If it cannot be stopped, the memory leaks.
pub unsafe trait Adapter {
    /// Supplies and registers the memory of both pools, each aligned to 64 bytes or more, with
    /// local access only. `receives` is the most receives that will be outstanding, and `sends` the
    /// most sends over all queues. It is called once, before any queue is opened.
    fn register(
        &mut self,
        send_bytes: usize,
        receive_bytes: usize,
        sends: u32,
        receives: u32,
    ) -> Result<Regions, Error>;

    /// The hooks that keep the CPU's cache and the regions in step, where DMA is not coherent. The
    /// answer never changes. They cover each send, each receive and [`Management::post_mad`].
    fn cache(&mut self) -> Option<&mut dyn Cache> {
        None
    }

    /// Reads the port's attributes afresh.
    fn port(&mut self) -> Result<PortInfo, Error>;

    /// Reads one entry of the port's P_Key table.
    fn pkey(&mut self, index: u16) -> Result<PKey, Error>;

    /// Creates a queue pair that is ready to send and receive.
    fn open_queue(&mut self, config: &QueueConfig) -> Result<Qpn, Error>;

    /// Stops a queue pair whose sends do not complete, so that they do, as flushed. The caller then
    /// calls [`Adapter::restart_queue`]. Without this, a link stays down until they complete.
    fn stop_queue(&mut self, queue: Qpn) {
        let _ = queue;
    }

    /// Makes a stopped queue pair ready again, with its number and groups. The caller first waits
    /// for all of its sends to complete. It is harmless on a healthy queue.
    fn restart_queue(&mut self, queue: Qpn) -> Result<(), Error>;

    /// Destroys a queue pair. The caller first detaches it and waits for all of its sends to complete.
    fn close_queue(&mut self, queue: Qpn);

    /// Creates a handle for sending along `path`.
    fn create_address(&mut self, path: &Path) -> Result<AddressHandle, Error>;

    /// Destroys a handle. The caller first waits for all sends that name it to complete.
    fn destroy_address(&mut self, address: AddressHandle);

    /// Lets a queue pair receive a group that the port has joined.
    fn attach(&mut self, queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error>;

    /// Undoes [`Adapter::attach`].
    fn detach(&mut self, queue: Qpn, group: Gid, lid: Lid);

    /// Posts sends in order, and returns how many it took. It stops at a full queue, which a later
    /// completion relieves. A request that can never succeed is taken, and completes with an error.
    ///
    /// # Safety
    ///
    /// Each buffer lies in the send region, and is not written until its completion has been polled.
    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize;

    /// Posts a send whose payload the CPU copies into the work queue, and returns whether it was
    /// taken. Only a DMA probe that has already failed calls this, to tell which direction is broken.
    ///
    /// # Safety
    ///
    /// As for [`Adapter::post_send`].
    unsafe fn post_send_inline(&mut self, request: &SendRequest) -> bool {
        let _ = request;
        false
    }

    /// Posts receives, and returns how many it took. They may be used in any order.
    ///
    /// # Safety
    ///
    /// Each buffer lies in the receive region, and is neither read nor written until its completion
    /// has been polled.
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize;

    /// Fills the start of `completions`, and returns how many there were. An error, such as a
    /// negative result from the completion queue, ends the link and becomes its cause.
    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error>;

    /// Takes the next event. A link calls this in every poll, so finding none should be cheap.
    fn poll_event(&mut self) -> Option<Event>;

    /// Asks for a wake-up, such as an interrupt or a readable descriptor, at the next completion,
    /// event or management datagram. The caller polls for all three once more, and sleeps only
    /// if that finds nothing and it has posted no send and sent no request since.
    fn arm(&mut self) {}
}

/// The way to the subnet administrator: queue pair 1 of the same port.
///
/// A link and the conformance suite keep each request in the send region of [`Adapter::register`],
/// and the buffer for answers in the receive region, both aligned to 64 bytes. Other callers of
/// the safe methods may pass any memory. An adapter that copies them implements
/// [`send_mad`](Self::send_mad) and [`receive_mad`](Self::receive_mad). One whose device reads
/// requests in its own time also implements the other two methods.
pub trait Management {
    /// Sends a request to the subnet administrator at `to`. It may be lost; the link retries.
    /// The upper half of the transaction id may be overwritten, in a copy.
    ///
    /// Nothing may read `mad` after the call has returned.
    fn send_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN]);

    /// As [`send_mad`](Self::send_mad), but the device may read the request from `buffer` for as
    /// long as [`pending_mads`](Self::pending_mads) counts it. A link sends every request this way,
    /// and has at most 16 pending. They do not count among the `sends` of [`Adapter::register`].
    ///
    /// # Safety
    ///
    /// `buffer` names the bytes of `mad`. They lie in the send region, and are not written while
    /// the request is pending.
    unsafe fn post_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN], buffer: Buffer) {
        let _ = buffer;
        self.send_mad(to, mad);
    }

    /// How many of the latest posted requests the device may still read. They end in order.
    fn pending_mads(&mut self) -> usize {
        0
    }

    /// Takes the next answer, and returns whether there was one. A link calls this in every poll
    /// while it awaits an answer, and before it sleeps. Nothing may write `mad` after the call.
    fn receive_mad(&mut self, mad: &mut [u8; MAD_LEN]) -> bool;
}
