//! What the caller has asked of the link, kept for each port that opens later.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipoib_netstack::internal::{Heritage, HostFacts, LinkExt};
use ipoib_netstack::{Config, Guid, Link};

use crate::port::Port;

#[derive(Default)]
pub(super) struct Wishes {
    pub(super) config: Config,
    /// The GUID that DHCP identities derive from, where it may not be that of the link's port.
    pub(super) identity: Option<Guid>,
    pub(super) addresses: BTreeSet<IpAddr>,
    pub(super) is_router: bool,
    /// For a spare that has never been open.
    pub(super) facts: Option<HostFacts>,
    /// Whether another process is on duty.
    pub(super) stands_by: bool,
}

impl Wishes {
    pub(super) fn leaves_groups(&self) -> bool {
        self.config.leave_groups && !self.stands_by
    }

    pub(super) fn bequeath(&self, link: &mut Link<Port>, heritage: &Heritage) {
        link.inherit(heritage);
        self.identity.inspect(|&guid| link.identify_as(guid));
    }
}
