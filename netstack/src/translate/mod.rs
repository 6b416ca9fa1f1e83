//! Translation between Ethernet and IPoIB, on slices. It serves `Link` and is not a stable API.
//!
//! A function that works in place takes `buf`, from the start of the IP packet to the end of the
//! room that it may grow into, and the packet's `len`; it returns the new length. A checksum that
//! was wrong stays wrong by the same amount. A function that writes a packet of its own returns
//! its length, which is 0 if the buffer is too short.

#![allow(missing_docs)]

pub mod checksum;
pub mod coalesce;
pub mod dhcp;
pub mod flow;
pub mod icmp;
pub mod ip;
pub mod membership;
pub mod nd;
pub mod split;
