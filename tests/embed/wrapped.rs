//! An adapter with only the methods of release 0.1, around the software one.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;

use ipoib::Error;
use ipoib::netstack::adapter::*;
use ipoib::netstack::{Gid, Lid, PKey, Qpn};
use ipoib::soft::LocalPort;

/// It insists that management datagrams lie in registered memory. With `IS_HASTY`, it instead gives
/// a request back before the device has read it.
pub struct Wrapped<const IS_HASTY: bool = false> {
    pub port: LocalPort,
    pub poll_error: Option<Error>,
    /// The bits of a send's and of a receive's address that the device ignores.
    pub ignored_bits: [u64; 2],
    /// The CPU's addresses of the send and the receive region.
    pub regions: [Range<usize>; 2],
}

impl<const IS_HASTY: bool> Wrapped<IS_HASTY> {
    pub fn new(port: LocalPort) -> Self {
        Self { port, poll_error: None, ignored_bits: [0; 2], regions: Default::default() }
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self $(, $argument: $type)*) $(-> $result)? {
            self.port.$name($($argument),*)
        }
    )*};
}

// SAFETY: the port gives the guarantees.
unsafe impl<const IS_HASTY: bool> Adapter for Wrapped<IS_HASTY> {
    forward! {
        fn port() -> Result<PortInfo, Error>;
        fn pkey(index: u16) -> Result<PKey, Error>;
        fn open_queue(config: &QueueConfig) -> Result<Qpn, Error>;
        fn restart_queue(queue: Qpn) -> Result<(), Error>;
        fn close_queue(queue: Qpn);
        fn create_address(path: &Path) -> Result<AddressHandle, Error>;
        fn destroy_address(address: AddressHandle);
        fn attach(queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error>;
        fn detach(queue: Qpn, group: Gid, lid: Lid);
        fn poll_event() -> Option<Event>;
    }

    fn register(
        &mut self,
        send: usize,
        receive: usize,
        sends: u32,
        receives: u32,
    ) -> Result<Regions, Error> {
        let regions = self.port.register(send, receive, sends, receives)?;
        let span = |memory: NonNull<[u8]>| memory.addr().get()..memory.addr().get() + memory.len();
        self.regions = [regions.send.memory, regions.receive.memory].map(span);
        Ok(regions)
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        let mut requests = requests.to_vec();
        requests.iter_mut().for_each(|it| ignore(self.ignored_bits[0], &mut it.buffer));
        // SAFETY: the caller's promise is passed on. Each buffer stays in its slot.
        unsafe { self.port.post_send(&requests) }
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        let mut requests = requests.to_vec();
        requests.iter_mut().for_each(|it| ignore(self.ignored_bits[1], &mut it.buffer));
        // SAFETY: as in `post_send`.
        unsafe { self.port.post_receive(&requests) }
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error> {
        self.poll_error.clone().map_or_else(|| self.port.poll(completions), Err)
    }
}

#[track_caller]
fn assert_within(region: &Range<usize>, mad: &[u8; MAD_LEN]) {
    let start = mad.as_ptr().addr();
    assert!(region.contains(&start) && start + MAD_LEN <= region.end && start.is_multiple_of(64));
}

impl Management for Wrapped<false> {
    fn send_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN]) {
        assert_within(&self.regions[0], mad);
        self.port.send_mad(to, mad);
    }

    fn receive_mad(&mut self, mad: &mut [u8; MAD_LEN]) -> bool {
        assert_within(&self.regions[1], mad);
        self.port.receive_mad(mad)
    }
}

impl Management for Wrapped<true> {
    forward! {
        fn send_mad(to: Lid, mad: &[u8; MAD_LEN]);
        fn receive_mad(mad: &mut [u8; MAD_LEN]) -> bool;
    }

    unsafe fn post_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN], buffer: Buffer) {
        // SAFETY: the port reads only inside calls on this thread, and counts a request that changed.
        unsafe { self.port.post_mad(to, mad, buffer) }
    }
}

fn ignore(bits: u64, buffer: &mut Buffer) {
    buffer.address = DeviceAddress::new(buffer.address.get() & !bits);
}

#[test]
fn the_suite_fails_an_adapter_that_drops_low_address_bits() {
    for ignored_bits in [[0, 0], [3, 3], [7, 0], [0, 7], [7, 7], [63, 63]] {
        let fabric = ipoib::soft::Fabric::new(1);
        let first = fabric.add_port(Default::default()).id();
        let open =
            || Ok(Wrapped::<false> { ignored_bits, ..Wrapped::new(fabric.add_adapter(first)) });
        let report = ipoib::netstack::conformance::run(open, || {});
        assert_eq!(report.passed(), ignored_bits.iter().all(|&bits| bits < 4), "{report}");
    }
}
