//! `Link` on the in-process fabric, under a manual clock: short stories that never sleep.

mod adapters;
mod addresses;
mod bridging;
mod dhcp;
mod groups;
mod joins;
mod mtu;
mod net;
mod packets;
mod probe;
mod properties;
mod recheck;
mod stations;
mod subnet_manager;
mod troubleshooting;
