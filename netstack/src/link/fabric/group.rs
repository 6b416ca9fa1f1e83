//! One multicast group: what the Ethernet side wants of it, and what the port has been granted.

use smoltcp::time::Instant;

use super::sa::Question;
use crate::adapter::Adapter;
use crate::link::ids::{DestinationId, PartitionId};
use crate::link::table::{Id, Keyed};
use crate::link::time::Timer;
use crate::link::transport::Context;
use crate::{Error, Gid, Lid, Qpn};

pub type GroupId = Id<Group>;

/// What the Ethernet side wants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listening {
    No,
    Until(Instant),
    Always,
}

/// What the subnet administrator has granted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Membership {
    /// Nothing, or only the right to send.
    Outside,
    Full,
    /// A group made before the partition's Q_Key, MTU or rate changed refuses everyone, and lasts
    /// while any port is a member, as this one may be. So the next request is a leave.
    Outdated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attachment {
    Detached,
    Attached(Qpn, Lid),
    /// The adapter has reached its limit of groups.
    Refused,
}

pub struct Group {
    pub partition: PartitionId,
    pub gid: Gid,
    pub destination: DestinationId,
    pub listening: Listening,
    pub membership: Membership,
    pub attachment: Attachment,
    pub retry: Timer,
    pub answered: Instant,
    pub last_used: Instant,
}

impl Keyed for Group {
    type Key = (PartitionId, Gid);

    fn key(&self) -> Self::Key {
        (self.partition, self.gid)
    }
}

impl Group {
    pub fn new(
        (partition, gid): (PartitionId, Gid),
        destination: DestinationId,
        now: Instant,
    ) -> Self {
        Self {
            partition,
            gid,
            destination,
            listening: Listening::No,
            membership: Membership::Outside,
            attachment: Attachment::Detached,
            retry: Timer::default(),
            answered: now,
            last_used: now,
        }
    }

    pub fn is_listening(&self) -> bool {
        self.listening != Listening::No
    }

    /// Changes when its listeners expire. Returns whether it has any that can.
    pub fn move_expiry(&mut self, timer: &mut Timer, moved: impl Fn(Instant) -> Instant) -> bool {
        let Listening::Until(until) = &mut self.listening else { return false };
        *until = moved(*until);
        timer.no_later_than(*until);
        true
    }

    /// What to ask next. `leaves` says whether a group without listeners is left.
    pub fn question(&self, leaves: bool) -> Question {
        match (self.membership, self.is_listening()) {
            (Membership::Outdated, _) => Question::Leave,
            (Membership::Full, false) if leaves => Question::Leave,
            (_, false) => Question::JoinToSend,
            (_, true) => Question::JoinToListen,
        }
    }

    pub fn joined(&mut self, is_full: bool, now: Instant) {
        self.membership = if is_full { Membership::Full } else { Membership::Outside };
        (self.answered, self.retry) = (now, Timer::default());
        if self.attachment == Attachment::Refused {
            self.attachment = Attachment::Detached;
        }
    }

    /// Forgets what the subnet administrator said.
    pub fn reset(&mut self, cx: &mut Context<impl Adapter>) {
        self.detach(cx);
        (self.membership, self.attachment) = (Membership::Outside, Attachment::Detached);
        self.retry = Timer::default();
    }

    /// Attaches a queue pair under an MLID, if the port is a member and somebody listens.
    pub fn attach(
        &mut self,
        cx: &mut Context<impl Adapter>,
        at: Option<(Qpn, Lid)>,
    ) -> Result<(), Error> {
        let wanted = at.filter(|_| self.membership == Membership::Full && self.is_listening());
        if wanted.is_none_or(|(qpn, lid)| self.attachment != Attachment::Attached(qpn, lid)) {
            self.detach(cx);
            if let Some((qpn, lid)) = wanted {
                self.attachment = Attachment::Refused;
                cx.transport.attach(qpn, self.gid, lid)?;
                self.attachment = Attachment::Attached(qpn, lid);
            }
        }
        Ok(())
    }

    pub fn detach(&mut self, cx: &mut Context<impl Adapter>) {
        if let Attachment::Attached(qpn, lid) = self.attachment {
            cx.transport.detach(qpn, self.gid, lid);
            self.attachment = Attachment::Detached;
        }
    }
}
