//! Why packets are dropped, and how many.

use core::fmt;

macro_rules! drop_reasons {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// Why a packet was not passed on. Each has a counter.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum DropReason {
            $(#[doc = $meaning] $variant,)*
        }

        impl DropReason {
            /// Every reason.
            pub const ALL: &'static [Self] = &[$(Self::$variant,)*];

            /// The counter's name, which is stable.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// One sentence for a person.
            pub const fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }
        }
    };
}

// A new one goes last, since a program may have cast the others to numbers.
drop_reasons! {
    Truncated "truncated" "The packet is shorter than its headers say.",
    NotIp "not_ip" "IPoIB carries only ARP, IPv4 and IPv6.",
    MalformedIp "malformed_ip" "The IP header is not valid.",
    MalformedArp "malformed_arp" "The ARP packet is not for IPv4 on this kind of link.",
    MalformedNd "malformed_nd" "A neighbour discovery message is not valid, or was routed.",
    MalformedDhcp "malformed_dhcp" "A DHCP message has a bad length, option or checksum.",
    MalformedOffload "malformed_offload" "The offload header does not fit its frame.",
    BadSource "bad_source" "The sender's link address cannot belong to an interface.",
    TooBig "too_big" "The packet exceeds the MTU of either side, and may not be fragmented.",
    UnmappedVlan "unmapped_vlan" "No partition is mapped to the frame's VLAN tag.",
    LinkDown "link_down" "The link or partition was down.",
    StationLimit "station_limit" "The station table is full, so a new source MAC was refused.",
    NoQueue "no_queue" "The adapter gave the station no working queue pair.",
    UnknownDestination "unknown_destination" "No peer has the destination MAC; discovery was restarted.",
    LocalDestination "local_destination" "The destination MAC is on the Ethernet side.",
    NoPath "no_path" "The subnet administrator has no path to the peer.",
    NoListener "no_listener" "Nobody has joined the multicast group.",
    JoinFailed "join_failed" "The subnet administrator refused to add this port to the group.",
    GroupLimit "group_limit" "The group table is full.",
    NoAddressHandle "no_address_handle" "The adapter has no address handle left.",
    ParkingFull "parking_full" "Too many packets were already waiting for the subnet administrator.",
    SaTimeout "sa_timeout" "The subnet administrator did not answer in time.",
    NoBuffer "no_buffer" "The send pool had no slot for the packet.",
    SendError "send_error" "The adapter failed the send.",
    ReceiveError "receive_error" "The adapter failed the receive.",
    Flushed "flushed" "The send was flushed from a queue that had stopped.",
    OwnEcho "own_echo" "Our own multicast came back, as it does on InfiniBand.",
    NoStation "no_station" "The packet arrived on a queue pair that had just been closed.",
    HostRefused "host_refused" "The Ethernet side did not take the frame.",
    StandingBy "standing_by" "The link was standing by, and left the packet to the one on duty.",
    NoRoute "no_route" "The interface has no route to the packet's destination.",
    NoNeighbour "no_neighbour" "The packet's next hop does not answer ARP or ND.",
    ReassemblyFailed "reassembly_failed" "A packet's fragments did not all come, or did not fit together.",
    BacklogFull "backlog_full" "Too many connections were waiting to be accepted.",
    GuestBusy "guest_busy" "A vhost-user guest was not running, or had no buffer for the frame.",
    SocketFull "socket_full" "The UDP socket had no room for the datagram.",
}

impl fmt::Display for DropReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl core::error::Error for DropReason {}

macro_rules! counters {
    ($($field:ident $meaning:literal,)*) => {
        /// What a link has done since it was made.
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $meaning] pub $field: u64,)*
            drops: [u64; DropReason::ALL.len()],
        }

        impl Default for Counters {
            fn default() -> Self {
                Self { $($field: 0,)* drops: [0; _] }
            }
        }

        impl Counters {
            /// Every field: its name, its meaning and its value.
            pub(crate) fn totals(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
                [$((stringify!($field), $meaning, self.$field),)*].into_iter()
            }

            /// Every field, then every reason's drops.
            pub(crate) fn counts_mut(&mut self) -> impl Iterator<Item = &mut u64> {
                [$(&mut self.$field,)*].into_iter().chain(&mut self.drops)
            }
        }
    };
}

counters! {
    sent_packets "Datagrams that the adapter sent.",
    sent_bytes "Their bytes, from IPoIB's header on.",
    received_packets "Datagrams that the adapter received.",
    received_bytes "Their bytes, from IPoIB's header on.",
    sa_requests "Requests to the subnet administrator.",
    sa_timeouts "Requests that it did not answer.",
    sa_refusals "Requests that it refused.",
    sa_stray_answers "Answers that were late, repeated or not understood.",
    flush_errors "Work requests flushed behind an error.",
    queue_restarts "Times that a stopped queue pair was brought back.",
    send_timeouts "Times that a queue pair was reset because a send did not complete.",
    dma_rechecks "Times that the DMA probe was started again.",
    carrier_losses "Times that a partition went down.",
    stations_removed "Stations that aged out, or gave way to another.",
    addresses_forgotten "IP addresses of stations that made room for others.",
    groups_not_attached "Times that the adapter had no room to receive a group.",
    packets_fragmented "IPv4 packets that were cut to fit the MTU of either side.",
    peers_forgotten "Peers that made room for others.",
    dhcp_requests_forgotten "DHCP requests that made room for others before they were answered.",
    duplicate_addresses "IP addresses that two interfaces on the link have claimed at once.",
}

impl Counters {
    /// How many packets were dropped for one reason.
    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.drops[reason as usize]
    }

    /// Every reason with its count, zeros included.
    pub fn drops(&self) -> impl Iterator<Item = (DropReason, u64)> {
        DropReason::ALL.iter().copied().zip(self.drops)
    }

    /// Adds another link's counts. Whatever they are, there is room left to go on counting.
    pub(crate) fn add(&mut self, other: &Self) {
        for (count, more) in self.counts_mut().zip(other.clone().counts_mut()) {
            *count = count.saturating_add(*more).min(1 << 62);
        }
    }

    pub(crate) fn count_drop(&mut self, reason: DropReason) -> DropReason {
        self.count_drops(reason, 1);
        reason
    }

    pub(crate) fn count_drops(&mut self, reason: DropReason, count: usize) {
        self.drops[reason as usize] += count as u64;
    }
}
