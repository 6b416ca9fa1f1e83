//! What a software adapter has seen. Names follow the lab's adapter where it has the same counter.

macro_rules! counters {
    ($($name:ident $meaning:literal,)*) => {
        /// One adapter's counters.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $meaning] pub $name: u64,)*
        }

        impl Counters {
            /// Every counter with its name.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name),)*].into_iter()
            }
        }
    };
}

counters! {
    protection_errors "Work requests with a bad key, range or direction.",
    length_errors "Sends over the MTU, and receive buffers that were too short.",
    ah_destroyed_early "Sends whose address handle did not exist when they were read.",
    contract_violations "Calls that the adapter's contract forbids, such as closing a busy queue.",
    qkey_violations "Packets refused for their Q_Key.",
    pkey_violations "Packets refused for their P_Key.",
    drop_bad_dlid "Unicast sent to a LID that no port has.",
    drop_bad_dgid "Unicast whose GRH names another port.",
    drop_bad_mcast "Multicast without a GRH, or not to queue pair 0xffffff.",
    drop_wrong_mlid "Multicast whose MLID differs from the attached one.",
    drop_not_attached "Multicast that no queue pair here asked for.",
    drop_no_qp "Packets for a queue pair that is missing or has stopped.",
    drop_no_recv "Packets that found no posted receive and could not wait.",
    drop_too_big "Packets over the receiving port's MTU.",
    drop_port_down "Packets lost because a port was not active.",
    drop_injected "Packets lost on purpose.",
    drop_peer_stalled "Packets for a process that had stopped reading its full ring, or read too slowly.",
    peers_refused "Connections from another user, of another version, or over the limit.",
    peers_delayed "Attempts to take a new port that failed for want of descriptors or memory.",
    peers_corrupt "Connections closed because the other process damaged its ring.",
    left_to_other_users "Unicast for no queue pair here, while the port had another user.",
    injected_errors "Work requests failed on purpose.",
    flushed "Sends flushed from a stopped queue.",
    tx_packets "Packets sent.",
    inline_sends "Sends whose payload the CPU copied.",
    registrations "Times that the pools were registered.",
    doorbells "Times that a sleeping process was woken.",
}

impl Counters {
    /// Whether the caller kept the adapter's contract. Losses and changes on the fabric do not count.
    pub fn kept_contract(&self) -> bool {
        self.protection_errors
            + self.length_errors
            + self.ah_destroyed_early
            + self.contract_violations
            + self.drop_bad_mcast
            == 0
    }

    /// Whether the contract was kept and no packet had a wrong key or address. A correct caller
    /// also sends such packets, just after the subnet manager changes a LID or a key.
    pub fn is_clean(&self) -> bool {
        let misaddressed = self.qkey_violations
            + self.pkey_violations
            + self.drop_bad_dlid
            + self.drop_bad_dgid
            + self.drop_wrong_mlid;
        self.kept_contract() && misaddressed == 0
    }

    /// The counters of lost packets and refused peers, with their names.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        self.iter().filter(|(name, _)| {
            name.starts_with("drop_")
                || name.starts_with("peers_")
                || name.ends_with("key_violations")
        })
    }
}
