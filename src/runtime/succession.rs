//! What one process's runtime does to take over from another's.

use ipoib_netstack::internal::{Heritage, LinkExt};
use ipoib_netstack::{Counters, Link};

use super::Runtime;
use super::member::Member;

impl Runtime {
    /// What a successor needs to know.
    pub fn heritage(&self) -> Heritage {
        let own = || self.active.either(Link::heritage, |kept| kept.heritage());
        self.bequest.clone().unwrap_or_else(own)
    }

    /// Stops announcing, answering and leaving groups, since another process is on duty.
    pub fn stand_by(&mut self) {
        self.wishes.stands_by = true;
        self.update_links();
        self.appoint(None);
    }

    /// Whether another process is on duty.
    pub fn stands_by(&self) -> bool {
        self.wishes.stands_by
    }

    /// Prepares each port for a predecessor's stations, peers and groups. It can be repeated.
    pub fn inherit(&mut self, heritage: &Heritage) {
        // Leases hang on it, so another first port does not change it.
        if let Some((ours, theirs)) = self.wishes.identity.as_mut().zip(heritage.guid()) {
            *ours = theirs;
        }
        self.bequest = self.active.link.is_none().then(|| heritage.clone());
        let members = [&mut self.active].into_iter().chain(&mut self.spares);
        let links = members.filter_map(|member| member.link.as_mut());
        links.for_each(|link| self.wishes.bequeath(link, heritage));
    }

    /// Whether what was inherited is in place, or waiting would not help.
    pub fn is_prepared(&self) -> bool {
        let may_take_over = |spare: &Member| spare.is_under_way() || spare.state().is_up();
        let is_settled = self.state().is_up() || !self.spares.iter().any(may_take_over);
        is_settled && self.link().is_none_or(Link::is_prepared)
    }

    /// Ends standing by, and announces every station.
    pub fn take_duty(&mut self) {
        self.wishes.stands_by = false;
        self.update_links();
        self.appoint(None);
    }

    /// Adds a predecessor's counters to ours.
    pub fn add_counters(&mut self, counters: &Counters) {
        self.active.link.iter_mut().for_each(|link| link.add_counters(counters));
        self.active.kept.iter_mut().for_each(|kept| kept.add_counters(counters));
    }

    /// Whether a port is there, but this process may not open it.
    pub fn needs_privilege(&self) -> bool {
        self.members().any(Member::is_denied)
    }

    /// The GUID that the interface is known by. `None` if that is the port's, and its adapter is away.
    #[cfg(feature = "cli")]
    pub(crate) fn guid(&self) -> Option<ipoib_netstack::Guid> {
        self.wishes.identity.or(self.link().map(|link| link.port().gid.guid()))
    }

    /// The GUID that the MAC and the DHCP identities derive from, unless it is the only port's.
    #[cfg(feature = "cli")]
    pub(crate) fn identity(&self) -> Option<ipoib_netstack::Guid> {
        self.wishes.identity
    }
}
