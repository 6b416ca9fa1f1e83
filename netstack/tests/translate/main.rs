//! The wire formats and translation, on bytes alone.

mod addresses;
mod checks;
mod coalesce;
mod dhcp;
mod formats;
mod icmp;
mod inspect;
mod membership;
mod nd;
mod properties;
mod split;
mod support;
