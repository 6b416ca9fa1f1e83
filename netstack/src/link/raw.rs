//! What a user of raw frames needs, and smoltcp or a kernel does in its own way.

use alloc::boxed::Box;
use alloc::format;
use core::net::IpAddr;

use super::Link;
use super::hosts::Basis;
use crate::adapter::{Adapter, Management};
use crate::report::Datagram;
use crate::{Error, ErrorKind};

impl<A: Adapter + Management> Link<A> {
    /// Receives an untagged multicast group until [`Link::leave_group`], whether or not the link is
    /// up yet. A stack that sends IGMP or MLD reports need not call this, and sending needs no join.
    ///
    /// # Errors
    ///
    /// If the address is not that of a group on the link, or [`max_groups`](crate::Config::max_groups)
    /// leaves no room.
    pub fn join_group(&mut self, group: IpAddr) -> Result<(), Error> {
        let (hosts, now) = (&mut self.parts.hosts, self.parts.cx.now);
        let station = hosts.homes()[0];
        let Some(wanted) = hosts.listen(station, group, Basis::Kernel, now) else {
            let cause = format!("{group} is not a multicast address");
            let remedy = "expected one in 224.0.0.0/4, or in ff00::/8 with at least link scope";
            return Err(Error::new(ErrorKind::InvalidInput, cause, remedy));
        };
        if !hosts.is_listening(station, group) || self.parts.receive_group(station, wanted).is_err()
        {
            self.leave_group(group);
            let cause =
                format!("there is no room for {group} beside {} groups", self.config.max_groups);
            return Err(Error::new(ErrorKind::Exhausted, cause, "leave one, or raise max_groups"));
        }
        Ok(())
    }

    /// Undoes [`Link::join_group`]. The group's packets may go on arriving for a few seconds.
    pub fn leave_group(&mut self, group: IpAddr) {
        let hosts = &mut self.parts.hosts;
        hosts.unlist(hosts.homes()[0], group, self.parts.cx.now);
    }

    /// Shows `observer` each datagram that the link sends or receives, and each message to and from
    /// the subnet administrator. It is called within the link's own calls, and slows them.
    pub fn start_capture(&mut self, mut observer: impl FnMut(Datagram<'_>) + Send + 'static) {
        let transport = &mut self.parts.cx.transport;
        transport.set_observer(Some(Box::new(move |envelope, payload| {
            observer(Datagram { envelope, payload });
        })));
    }

    /// Drops the observer of [`Link::start_capture`].
    pub fn stop_capture(&mut self) {
        self.parts.cx.transport.set_observer(None);
    }
}
