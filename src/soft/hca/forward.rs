//! The methods of `Adapter` that are the same on both fabrics.

/// Writes each method that only calls the `Hca` method of its name. The type provides `with_hca`,
/// which lends the adapter and its port's attributes.
macro_rules! forward_to_hca {
    () => {
        fn register(
            &mut self,
            send_bytes: usize,
            receive_bytes: usize,
            sends: u32,
            receives: u32,
        ) -> Result<Regions, Error> {
            self.with_hca(|hca, _| hca.register(send_bytes, receive_bytes, sends, receives))
        }

        fn port(&mut self) -> Result<PortInfo, Error> {
            self.with_hca(|hca, port| hca.port(port))
        }

        fn pkey(&mut self, index: u16) -> Result<PKey, Error> {
            self.with_hca(|hca, port| hca.pkey(port, index))
        }

        fn restart_queue(&mut self, queue: Qpn) -> Result<(), Error> {
            self.with_hca(|hca, _| hca.restart_queue(queue))
        }

        fn close_queue(&mut self, queue: Qpn) {
            self.with_hca(|hca, _| hca.close_queue(queue));
        }

        fn create_address(&mut self, path: &Path) -> Result<AddressHandle, Error> {
            self.with_hca(|hca, _| hca.create_address(path))
        }

        fn destroy_address(&mut self, address: AddressHandle) {
            self.with_hca(|hca, _| hca.destroy_address(address));
        }

        fn attach(&mut self, queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error> {
            self.with_hca(|hca, _| hca.attach(queue, group, lid))
        }

        fn detach(&mut self, queue: Qpn, group: Gid, lid: Lid) {
            self.with_hca(|hca, _| hca.detach(queue, group, lid));
        }

        #[inline]
        fn poll_event(&mut self) -> Option<Event> {
            self.with_hca(|hca, _| hca.poll_event())
        }
    };
}

pub(in crate::soft) use forward_to_hca;
