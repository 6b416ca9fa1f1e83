//! `Link` on the in-process fabric, under a manual clock: short stories that never sleep.

mod adapters;
mod addresses;
mod bridging;
mod crowding;
mod dhcp;
mod groups;
mod harm;
mod identity;
mod joins;
mod kernel;
mod mtu;
mod net;
mod packets;
mod probe;
mod properties;
mod recheck;
mod stations;
mod subnet_manager;
mod succession;
mod sweeps;
mod warnings;
