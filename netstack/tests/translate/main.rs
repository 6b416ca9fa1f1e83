//! The wire formats and translation, on bytes alone.

mod addresses;
mod checks;
mod coalesce;
mod dhcp;
mod formats;
mod inspect;
mod membership;
mod nd;
mod notices;
mod properties;
mod split;
mod support;
