//! A model of a write-back cache that DMA does not see, between the CPU and any coherent adapter.
//!
//! A real port needs only the `impl Cache`, with its processor's instructions in place of ours: on a
//! Cortex-M7, DCCMVAC to clean and DCIMVAC to invalidate, each followed by DSB.
//!
//! The CPU is given memory of the model's own, in which every line counts as cached. The adapter
//! keeps the real memory. A line passes between the two in a hook, or by chance while it is posted:
//! a dirty one is evicted, and a clean one is fetched again, as by speculation.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::NonNull;

use ipoib_netstack::adapter::{
    Adapter, AddressHandle, Buffer, Cache, Completion, Event, MAD_LEN, Management, Path, PortInfo,
    QueueConfig, ReceiveRequest, Region, Regions, SendRequest, WorkId,
};
use ipoib_netstack::{Error, Gid, Lid, PKey, Qpn};

const LINE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// How the board treats its cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Upkeep {
    /// There is no cache in the way.
    Coherent,
    Complete,
    /// The hook of this name does nothing.
    Without(&'static str),
}

/// One region, twice.
struct Mirror {
    memory: Region,
    /// What the CPU sees.
    view: NonNull<[Line]>,
    /// Each line as it was last fetched or written back. One that differs from this is dirty.
    fetched: Vec<Line>,
}

impl Mirror {
    fn new(memory: Region) -> Self {
        let fetched = vec![Line([0; LINE]); memory.memory.len() / LINE];
        let view = NonNull::from(Box::leak(fetched.clone().into_boxed_slice()));
        Self { memory, view, fetched }
    }

    fn region(&self) -> Region {
        let bytes = NonNull::slice_from_raw_parts(self.view.cast(), self.view.len() * LINE);
        Region::new(bytes, self.memory.address, self.memory.lkey)
    }

    /// Empty for bytes of another region.
    fn lines(&self, offset: u64, len: usize) -> Range<usize> {
        let start = usize::try_from(offset).ok().filter(|&it| it < self.view.len() * LINE);
        start.map_or(0..0, |start| start / LINE..(start + len).div_ceil(LINE).min(self.view.len()))
    }

    fn lines_for_device(&self, buffer: Buffer) -> Range<usize> {
        self.lines(
            buffer.address.get().wrapping_sub(self.memory.address.get()),
            buffer.len as usize,
        )
    }

    fn lines_for_cpu(&self, bytes: NonNull<[u8]>) -> Range<usize> {
        self.lines(bytes.addr().get().wrapping_sub(self.view.addr().get()) as u64, bytes.len())
    }

    /// # Safety
    ///
    /// The line is one of `lines`, and the CPU has no reference to it. So for the next two.
    unsafe fn clean(&mut self, index: usize) {
        // SAFETY: both have this line, and the device runs only inside the adapter's calls.
        unsafe {
            let line = self.view.cast::<Line>().add(index).read();
            if core::mem::replace(&mut self.fetched[index], line) != line {
                self.memory.memory.cast::<Line>().add(index).write(line);
            }
        }
    }

    /// The line is fetched again at once, which is the worst that speculation can do.
    unsafe fn invalidate(&mut self, index: usize) {
        // SAFETY: as in `clean`.
        unsafe {
            self.fetched[index] = self.memory.memory.cast::<Line>().add(index).read();
            self.view.cast::<Line>().add(index).write(self.fetched[index]);
        }
    }

    /// Evicts about half of the lines.
    unsafe fn churn(&mut self, lines: Range<usize>, random: &mut u32) {
        for index in lines {
            *random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            if *random >> 31 == 1 {
                // SAFETY: the caller's promise.
                unsafe {
                    self.clean(index);
                    self.invalidate(index);
                }
            }
        }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the regions end with the adapter.
        drop(unsafe { Box::from_raw(self.view.as_ptr()) });
    }
}

pub struct Cached<A> {
    adapter: A,
    upkeep: Upkeep,
    random: u32,
    /// The send region's and the receive region's, unless it is coherent.
    mirrors: Vec<Mirror>,
    receives: Vec<(WorkId, Buffer)>,
}

impl<A> Cached<A> {
    /// # Safety
    ///
    /// The adapter's device runs only on this thread, as a model does. Lines are copied while posted.
    pub unsafe fn new(adapter: A, upkeep: Upkeep, seed: u32) -> Self {
        Self { adapter, upkeep, random: seed, mirrors: Vec::new(), receives: Vec::new() }
    }

    fn in_hook(
        &mut self,
        name: &'static str,
        bytes: NonNull<[u8]>,
        mut each: impl FnMut(&mut Mirror, usize),
    ) {
        for mirror in self.mirrors.iter_mut().filter(|_| self.upkeep != Upkeep::Without(name)) {
            mirror.lines_for_cpu(bytes).for_each(|index| each(mirror, index));
        }
    }

    /// # Safety
    ///
    /// The buffer is posted, in the region at this place.
    unsafe fn churn(&mut self, place: usize, buffer: Buffer) {
        if let Some(mirror) = self.mirrors.get_mut(place) {
            // SAFETY: the CPU keeps away from a posted buffer's lines.
            unsafe { mirror.churn(mirror.lines_for_device(buffer), &mut self.random) };
        }
    }
}

impl<A> Cache for Cached<A> {
    unsafe fn before_send(&mut self, lines: NonNull<[u8]>) {
        // SAFETY: the caller's promise.
        self.in_hook("before_send", lines, |mirror, index| unsafe { mirror.clean(index) });
    }

    unsafe fn before_receive(&mut self, lines: NonNull<[u8]>) {
        // SAFETY: the caller's promise.
        self.in_hook("before_receive", lines, |mirror, index| unsafe { mirror.clean(index) });
    }

    unsafe fn after_receive(&mut self, lines: NonNull<[u8]>) {
        // SAFETY: the caller's promise.
        self.in_hook("after_receive", lines, |mirror, index| unsafe { mirror.invalidate(index) });
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self $(, $argument: $type)*) $(-> $result)? {
            self.adapter.$name($($argument),*)
        }
    )*};
}

// SAFETY: the views live as long as this does, and change only in a hook or where a buffer is posted.
// The adapter gives the other guarantees. With a hook left out, the data is wrong but still bytes.
unsafe impl<A: Adapter> Adapter for Cached<A> {
    forward! {
        fn port() -> Result<PortInfo, Error>;
        fn pkey(index: u16) -> Result<PKey, Error>;
        fn open_queue(config: &QueueConfig) -> Result<Qpn, Error>;
        fn stop_queue(queue: Qpn);
        fn restart_queue(queue: Qpn) -> Result<(), Error>;
        fn close_queue(queue: Qpn);
        fn create_address(path: &Path) -> Result<AddressHandle, Error>;
        fn destroy_address(address: AddressHandle);
        fn attach(queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error>;
        fn detach(queue: Qpn, group: Gid, lid: Lid);
        fn poll_event() -> Option<Event>;
        fn arm();
    }

    fn register(
        &mut self,
        send_bytes: usize,
        receive_bytes: usize,
        sends: u32,
        receives: u32,
    ) -> Result<Regions, Error> {
        let regions = self.adapter.register(send_bytes, receive_bytes, sends, receives)?;
        if self.upkeep == Upkeep::Coherent {
            return Ok(regions);
        }
        self.receives.reserve(receives as usize);
        self.mirrors = vec![Mirror::new(regions.send), Mirror::new(regions.receive)];
        for mirror in &mut self.mirrors {
            // SAFETY: nobody has the view yet.
            (0..mirror.view.len()).for_each(|index| unsafe { mirror.invalidate(index) });
        }
        Ok(Regions::new(self.mirrors[0].region(), self.mirrors[1].region()))
    }

    fn cache(&mut self) -> Option<&mut dyn Cache> {
        if self.upkeep == Upkeep::Coherent { None } else { Some(self) }
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            requests.iter().for_each(|request| self.churn(0, request.buffer));
            self.adapter.post_send(requests)
        }
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        // SAFETY: the caller's promise is passed on.
        let taken = unsafe { self.adapter.post_receive(requests) };
        for request in requests.iter().take(taken).filter(|_| self.upkeep != Upkeep::Coherent) {
            self.receives.push((request.id, request.buffer));
        }
        taken
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error> {
        let count = self.adapter.poll(completions)?;
        for completion in completions.iter().take(count) {
            if let Completion::Received(id, _) | Completion::Failed(id, _) = completion
                && let Some(place) = self.receives.iter().position(|(posted, _)| posted == id)
            {
                let (_, buffer) = self.receives.swap_remove(place);
                // SAFETY: the caller has not seen the completion yet. An eviction now undoes the
                // device's write, and a line that stays was fetched too early.
                unsafe { self.churn(1, buffer) };
            }
        }
        Ok(count)
    }
}

impl<A: Management> Management for Cached<A> {
    forward! {
        fn send_mad(to: Lid, mad: &[u8; MAD_LEN]);
        fn pending_mads() -> usize;
        fn receive_mad(mad: &mut [u8; MAD_LEN]) -> bool;
    }

    unsafe fn post_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN], buffer: Buffer) {
        let in_memory = self.mirrors.first().map(|mirror| {
            // SAFETY: the buffer lies in the send region, and starts on a line.
            unsafe {
                mirror
                    .memory
                    .memory
                    .cast::<Line>()
                    .add(mirror.lines_for_device(buffer).start)
                    .cast()
                    .as_ref()
            }
        });
        // SAFETY: the caller's promise is passed on, for the same bytes as the device has them.
        unsafe { self.adapter.post_mad(to, in_memory.unwrap_or(mad), buffer) }
    }
}
