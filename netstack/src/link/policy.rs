//! How a link that converts a capture behaves differently from one on a fabric.

#[derive(Clone, Copy)]
pub struct Policy {
    /// Whether the link writes packets of its own and joins groups to listen. Without this it has
    /// no announcer or querier, and sends no ICMP errors.
    pub originates: bool,
    /// Whether any MAC that a frame names becomes a station, at the cost of an older one. Frames
    /// between two stations then go out to our own port.
    pub every_mac_is_a_station: bool,
    /// Whether to drop packets from the link's own addresses, and from ones that no interface has.
    pub checks_sources: bool,
    /// Whether TCP over the MTU is segmented. A capture holds it as it was before its sender's
    /// adapter did that.
    pub segments_tcp: bool,
    /// Whether the pieces of a frame wait with the caller until their path is known, so that none
    /// is lost for want of parking space.
    pub waits_for_paths: bool,
    /// How many offloaded sends may be ahead of the adapter.
    pub send_window: usize,
}

impl Policy {
    pub const LIVE: Self = Self {
        originates: true,
        every_mac_is_a_station: false,
        checks_sources: true,
        segments_tcp: false,
        waits_for_paths: false,
        // A longer lead gains nothing, and pushes slots out of the cache before they are read.
        send_window: 128,
    };

    pub const REPLAY: Self = Self {
        originates: false,
        every_mac_is_a_station: true,
        checks_sources: false,
        segments_tcp: true,
        waits_for_paths: true,
        send_window: usize::MAX,
    };
}
