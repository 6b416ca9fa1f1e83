//! Linked lists of work requests, so that a batch rings the doorbell once.
#![allow(unsafe_code)]

use std::{io, ptr};

use ibverbs_sys as ffi;
use ipoib_netstack::adapter::{Buffer, SendRequest};

use super::device::check;
use super::queue_pair::{Address, QueuePair};
use super::shared::Shared;

/// The most requests in one call, and so the most sends that share a completion.
pub(super) const CHAIN_LEN: usize = 64;

/// The adapter took the first `accepted` requests, and refused the next.
pub(super) struct Refusal {
    pub(super) accepted: usize,
    pub(super) error: io::Error,
}

/// Never grows beyond [`CHAIN_LEN`], and is empty again after each post.
pub(super) struct Chain<Request> {
    requests: Vec<Request>,
    entries: Vec<ffi::ibv_sge>,
}

// SAFETY: the pointers in a chain are followed only during a post, on the thread that made them.
unsafe impl<Request> Send for Chain<Request> {}

impl<Request> Chain<Request> {
    pub(super) fn new() -> Self {
        Self { requests: Vec::with_capacity(CHAIN_LEN), entries: Vec::with_capacity(CHAIN_LEN) }
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    fn push(&mut self, request: Request, buffer: Buffer) {
        self.requests.push(request);
        let (addr, lkey) = (buffer.address.get(), buffer.lkey.get());
        self.entries.push(ffi::ibv_sge { addr, length: buffer.len, lkey });
    }

    /// Links each request to the next and to its buffer, and hands the first one to `post`.
    fn submit(
        &mut self,
        link: impl Fn(&mut Request, *mut Request, *mut ffi::ibv_sge),
        post: impl FnOnce(*mut Request, &mut *mut Request) -> Option<i32>,
    ) -> Result<(), Refusal> {
        let (len, first, entries) =
            (self.len(), self.requests.as_mut_ptr(), self.entries.as_mut_ptr());
        if len == 0 {
            return Ok(());
        }
        for index in 0..len {
            let next =
                if index + 1 < len { first.wrapping_add(index + 1) } else { ptr::null_mut() };
            // SAFETY: the index is in bounds, and nothing else refers to that request.
            link(unsafe { &mut *first.add(index) }, next, entries.wrapping_add(index));
        }
        let mut refused = first;
        let result = check(post(first, &mut refused).unwrap_or(libc::EOPNOTSUPP));
        self.requests.clear();
        self.entries.clear();
        result.map_err(|error| {
            let index = refused.addr().wrapping_sub(first.addr()) / size_of::<Request>();
            Refusal { accepted: if index < len { index } else { 0 }, error }
        })
    }
}

impl Chain<ffi::ibv_send_wr> {
    pub(super) fn push_send(&mut self, tag: u64, send: &SendRequest, to: &Address, inline: bool) {
        let mut request = ffi::ibv_send_wr {
            wr_id: tag,
            num_sge: 1,
            opcode: ffi::ibv_wr_opcode::IBV_WR_SEND,
            send_flags: if inline { ffi::ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 },
            ..Default::default()
        };
        request.wr.ud.ah = to.raw();
        request.wr.ud.remote_qpn = send.remote_qpn.get();
        request.wr.ud.remote_qkey = send.remote_qkey.get();
        self.push(request, send.buffer);
    }

    /// Only the last request asks for a completion.
    ///
    /// # Safety
    ///
    /// The buffers are as `Adapter::post_send` demands, and the addresses are still live.
    pub(super) unsafe fn post(&mut self, shared: &Shared, pair: &QueuePair) -> Result<(), Refusal> {
        if let Some(last) = self.requests.last_mut() {
            last.send_flags |= ffi::ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        let post = shared.device.operations().post_send;
        self.submit(
            |request, next, entry| (request.next, request.sg_list) = (next, entry),
            // SAFETY: the list is linked, the queue pair is live, and the caller vouches for the rest.
            |first, refused| Some(unsafe { post?(pair.raw(), first, refused) }),
        )
    }
}

impl Chain<ffi::ibv_recv_wr> {
    pub(super) fn push_receive(&mut self, tag: u64, buffer: Buffer) {
        self.push(ffi::ibv_recv_wr { wr_id: tag, num_sge: 1, ..Default::default() }, buffer);
    }

    /// Posts to the shared receive queue, or if there is none, to `pair`.
    ///
    /// # Safety
    ///
    /// The buffers are as `Adapter::post_receive` demands.
    pub(super) unsafe fn post(
        &mut self,
        shared: &Shared,
        pair: Option<&QueuePair>,
    ) -> Result<(), Refusal> {
        let operations = shared.device.operations();
        self.submit(
            |request, next, entry| (request.next, request.sg_list) = (next, entry),
            // SAFETY: the list is linked, the queues are live, and the caller vouches for the rest.
            |first, refused| unsafe {
                Some(match shared.receive_queue() {
                    Some(queue) => operations.post_srq_recv?(queue, first, refused),
                    None => operations.post_recv?(pair?.raw(), first, refused),
                })
            },
        )
    }
}
