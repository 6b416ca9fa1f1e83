//! One partition's way up: its P_Key, then the broadcast join, which gates carrier (RFC 4391 §5).

use super::sa::{Question, REFUSALS_TOLERATED};
use crate::adapter::PortInfo;
use crate::link::ids::{DestinationId, StationId};
use crate::wire::datagram::ENCAPSULATION_LEN;
use crate::wire::mad::{MemberRecord, Status};
use crate::{Counters, DownReason, Error, ErrorKind, LinkState, Mtu, PKey, report};

/// An entry of the port's P_Key table: its index and its key.
pub type Binding = (u16, PKey);

/// How far the join of the broadcast group has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Join {
    /// The port or the P_Key is not ready, so nothing is asked.
    Stopped,
    Joining,
    Joined,
    /// The join was called invalid, and the next request reads the group to find out why.
    Diagnosing,
}

/// What to do after the broadcast join was refused.
#[derive(Debug, PartialEq, Eq)]
pub enum AfterRefusal {
    /// Send the partition's next question at once.
    Diagnose,
    /// Ask again later. With a reason, go down until then.
    Retry(Option<DownReason>),
}

/// A partition of the link, with its carrier and MTU. Only the fabric has it mutably.
pub struct PartitionEntry {
    pub vlan: Option<u16>,
    /// `None` follows the table's first entry.
    pub(super) configured: Option<PKey>,
    pub(super) binding: Option<Binding>,
    join: Join,
    pub state: LinkState,
    /// The link's own MAC. Only its queue pair is attached to groups, so that a multicast packet
    /// takes one slot and reaches the Ethernet side once.
    pub(super) home: StationId,
    pub(super) broadcast: Option<DestinationId>,
    /// The last answer to the broadcast join. Every other group copies it.
    pub parameters: MemberRecord,
    /// The IP MTU.
    pub mtu: usize,
    /// Another link is on duty, so this state is not the interface's.
    pub(super) is_standing_by: bool,
}

impl PartitionEntry {
    pub fn new(vlan: Option<u16>, configured: Option<PKey>, home: StationId, max_mtu: Mtu) -> Self {
        Self {
            vlan,
            configured,
            binding: None,
            join: Join::Stopped,
            state: LinkState::Down(DownReason::Probing),
            home,
            broadcast: None,
            parameters: MemberRecord::default(),
            mtu: Mtu::BYTES_2048.min(max_mtu).bytes() - ENCAPSULATION_LEN,
            is_standing_by: false,
        }
    }

    #[inline(always)]
    pub fn pkey(&self) -> PKey {
        self.binding.map(|(_, pkey)| pkey).or(self.configured).unwrap_or(PKey::DEFAULT)
    }

    pub fn report(&self) -> report::Partition<'_> {
        let MemberRecord { path, qkey, mtu, .. } = self.parameters;
        let (gid, lid, rate) = (path.route.gid, path.lid, path.rate);
        let mtu = mtu.filter(|_| self.state.is_up());
        let broadcast = mtu.map(|mtu| report::Broadcast { gid, lid, qkey, mtu, rate });
        report::Partition { vlan: self.vlan, pkey: self.pkey(), state: &self.state, broadcast }
    }

    /// What to ask about the broadcast group, unless the join is stopped.
    pub(super) fn question(&self) -> Option<Question> {
        match self.join {
            Join::Stopped => None,
            Join::Joining | Join::Joined => Some(Question::JoinBroadcast),
            Join::Diagnosing => Some(Question::DescribeBroadcast),
        }
    }

    /// Logs a change of state. A failed partition stays failed.
    pub(super) fn set_state(&mut self, counters: &mut Counters, state: LinkState) {
        if self.state == state || matches!(self.state, LinkState::Failed(_)) {
            return;
        }
        let was_up = self.state.is_up();
        counters.carrier_losses += u64::from(was_up && !self.is_standing_by);
        let level = match &state {
            _ if self.is_standing_by => log::Level::Debug,
            LinkState::Up => log::Level::Info,
            LinkState::Down(reason) if was_up || !reason.is_transient() => log::Level::Warn,
            LinkState::Failed(error) if error.kind() == ErrorKind::AdapterGone => log::Level::Warn,
            // Any other failure is for the caller to report, as it ends the link.
            _ => log::Level::Debug,
        };
        match self.vlan {
            None => log::log!(level, "link {state}"),
            Some(vlan) => log::log!(level, "VLAN {vlan} {state}"),
        }
        self.state = state;
    }

    /// Returns whether the join had started.
    pub(super) fn stop(&mut self, counters: &mut Counters, state: LinkState) -> bool {
        self.set_state(counters, state);
        core::mem::replace(&mut self.join, Join::Stopped) != Join::Stopped
    }

    pub(super) fn start(&mut self) {
        self.join = Join::Joining;
    }

    /// Takes the group's Q_Key, rate and MTU as the partition's (RFC 4391 §4.1 and §7).
    pub(super) fn adopt(&mut self, record: &MemberRecord, max_mtu: Mtu) -> Result<(), DownReason> {
        let mtu = match record.mtu {
            // A replay from InfiniBand carries whole connected-mode messages, whatever the group says.
            _ if max_mtu == Mtu::REASSEMBLED => max_mtu,
            Some(mtu) if mtu <= max_mtu.min(Mtu::BYTES_4096) => mtu,
            Some(mtu) => return Err(DownReason::SlotsTooSmall(mtu)),
            // With a guess, peers could send more than a slot holds, which stops the queue pair.
            None => {
                return Err(DownReason::Adapter(Error::new(
                    ErrorKind::Other,
                    "the broadcast group's MTU has a code that is not known",
                    "give the group an MTU of 4096 or less in the subnet manager's configuration",
                )));
            }
        };
        (self.parameters, self.mtu) = (*record, mtu.bytes() - ENCAPSULATION_LEN);
        Ok(())
    }

    /// Returns whether this brought the partition up.
    pub(super) fn joined(&mut self, counters: &mut Counters) -> bool {
        let was_up = self.state.is_up();
        self.join = Join::Joined;
        self.set_state(counters, LinkState::Up);
        !was_up
    }

    /// `earlier` counts the refusals in a row before this one.
    pub(super) fn refused(&mut self, status: Status, earlier: u8) -> AfterRefusal {
        AfterRefusal::Retry(match status {
            _ if self.join == Join::Joined && earlier < REFUSALS_TOLERATED => None,
            Status::TOO_FEW_COMPONENTS => Some(DownReason::GroupMissing(self.pkey())),
            Status::INVALID => {
                self.join = Join::Diagnosing;
                return AfterRefusal::Diagnose;
            }
            Status(status) => Some(DownReason::JoinRefused { pkey: self.pkey(), status }),
        })
    }

    /// Explains a join that was called invalid, given the answer to a look at the group.
    pub(super) fn diagnose(
        &self,
        group: Result<MemberRecord, Status>,
        port: &PortInfo,
    ) -> DownReason {
        let (pkey, port_mtu, port_rate) = (self.pkey(), port.mtu, port.rate);
        match group.map(|group| (group.mtu, group.path.rate)) {
            Ok((Some(group_mtu), group_rate))
                if group_mtu > port_mtu || group_rate.megabits() > port_rate.megabits() =>
            {
                DownReason::GroupMismatch { port_mtu, port_rate, group_mtu, group_rate }
            }
            Err(Status::NO_RECORDS) => DownReason::GroupMissing(pkey),
            _ => DownReason::JoinRefused { pkey, status: Status::INVALID.0 },
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;
    use crate::link::transport::tests::first_station;
    use crate::wire::mad::{Mad, Method, Record};

    /// In a MAD: after the SA's header, byte 38 of the MCMemberRecord.
    const MTU_BYTE: usize = 56 + 38;

    /// The IP MTU that a granted join gives, if its record has this MTU code.
    fn adopt(code: u8) -> Result<usize, DownReason> {
        let (method, record) = (Method::GetResponse, Record::Member(MemberRecord::default()));
        let mut bytes = Mad { method, status: Status::OK, transaction: 1, mask: 0, record }.emit();
        bytes[MTU_BYTE] = 0x80 | code;
        let mad = Mad::parse(&bytes).unwrap();
        let Record::Member(record) = mad.record else { unreachable!() };
        assert!(record.mtu.is_none() || mad.emit()[MTU_BYTE] == bytes[MTU_BYTE]);
        let mut partition = PartitionEntry::new(None, None, first_station(), Mtu::BYTES_4096);
        partition.adopt(&record, Mtu::BYTES_4096).map(|()| partition.mtu)
    }

    #[test]
    fn a_group_with_an_omni_path_or_unknown_mtu_keeps_the_partition_down_with_the_reason() {
        assert_eq!([4, 5].map(adopt), [Ok(2044), Ok(4092)]);
        // `enum opa_mtu` in Linux's rdma/ib_verbs.h.
        for (code, words) in
            [(6, "MTU of 8192"), (7, "MTU of 10240"), (0, "not known"), (8, "not known")]
        {
            let reason = adopt(code).unwrap_err().to_string();
            assert!(reason.contains(words) && reason.contains("4096 or less"), "{reason}");
        }
    }
}
