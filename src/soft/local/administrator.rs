//! A subnet administrator that keeps groups and members, and refuses what OpenSM refuses.

use std::collections::{BTreeMap, BTreeSet};

use ipoib_netstack::internal::wire::mad::{MemberRecord, Method, Status, join_state, mask};
use ipoib_netstack::{Gid, Lid, Mtu, PKey, QKey, Rate};

use crate::soft::hca::Attributes;
use crate::soft::sa::{self, FIRST_MLID, MLID_COUNT};

const QKEY_BIT: u64 = 1 << 2;
const MTU_BIT: u64 = 1 << 5;
const PKEY_BIT: u64 = 1 << 7;
const RATE_BIT: u64 = 1 << 9;
/// The components that a join must give for OpenSM to create the group.
const CREATE_MASK: u64 = 0x1_30c7;
const CREATING: u8 = join_state::FULL_MEMBER | join_state::SEND_ONLY_FULL_MEMBER;
const RECEIVING: u8 = join_state::FULL_MEMBER | join_state::NON_MEMBER;

/// A partition with OpenSM's `ipoib` flag, which gives it a broadcast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionConfig {
    /// Its key. The membership bit does not matter.
    pub pkey: PKey,
    /// The broadcast group's Q_Key.
    pub qkey: QKey,
    /// The broadcast group's MTU.
    pub mtu: Mtu,
    /// The broadcast group's rate.
    pub rate: Rate,
}

impl PartitionConfig {
    /// With OpenSM's defaults: Q_Key 0x0b1b, MTU 2048 and 10 Gb/s.
    pub fn new(pkey: PKey) -> Self {
        Self { pkey, qkey: sa::DEFAULT_QKEY, mtu: Mtu::BYTES_2048, rate: sa::GROUP_RATE }
    }
}

pub(super) struct Group {
    pub(super) record: MemberRecord,
    /// Each port's join state: one record a port, with no count of its users.
    pub(super) members: BTreeMap<usize, u8>,
}

#[derive(Default)]
pub(super) struct Administrator {
    /// Every group of every partition exists.
    pub(super) is_permissive: bool,
    /// New groups other than broadcast ones share one MLID.
    pub(super) shares_mlids: bool,
    pub(super) mlid_limit: Option<usize>,
    /// By broadcast GID.
    partitions: BTreeMap<Gid, PartitionConfig>,
    pub(super) groups: BTreeMap<Gid, Group>,
    /// The groups that use each MLID.
    mlids: BTreeMap<Lid, BTreeSet<Gid>>,
    last_mlid: u16,
    shared_mlid: Option<Lid>,
}

impl Administrator {
    /// The ports that packets for `mlid` are forwarded to.
    pub(super) fn listeners(&self, mlid: Lid) -> BTreeSet<usize> {
        let groups = self.mlids.get(&mlid).into_iter().flatten();
        let members = groups.flat_map(|gid| &self.groups[gid].members);
        members.filter(|&(_, state)| state & RECEIVING != 0).map(|(&port, _)| port).collect()
    }

    pub(super) fn add_partition(&mut self, partition: PartitionConfig) {
        let gid = Gid::broadcast(partition.pkey);
        self.remove_partition(partition.pkey);
        self.partitions.insert(gid, partition);
        let lid = self.unused_mlid();
        self.create(sa::group_record(gid, lid, partition.qkey, partition.mtu, partition.rate));
    }

    /// Deletes all of its groups.
    pub(super) fn remove_partition(&mut self, pkey: PKey) {
        self.partitions.remove(&Gid::broadcast(pkey));
        for gid in self.groups_of(|partition| partition.same_partition(pkey)) {
            self.delete(gid);
        }
    }

    /// Forgets every membership. The groups made from now on get other MLIDs.
    pub(super) fn restart(&mut self) {
        self.groups.clear();
        self.mlids.clear();
        self.shared_mlid = None;
        for partition in std::mem::take(&mut self.partitions).into_values() {
            self.add_partition(partition);
        }
    }

    /// Removes a port from every group for whose P_Key `ends` is true.
    pub(super) fn expel(&mut self, port: usize, ends: impl Fn(PKey) -> bool) {
        for gid in self.groups_of(ends) {
            self.set_state(gid, port, 0);
        }
    }

    fn groups_of(&self, is_wanted: impl Fn(PKey) -> bool) -> Vec<Gid> {
        let groups = self.groups.iter().filter(|(_, group)| is_wanted(group.record.pkey));
        groups.map(|(&gid, _)| gid).collect()
    }

    pub(super) fn serve(
        &mut self,
        port: usize,
        attributes: &Attributes,
        method: Method,
        components: u64,
        request: &MemberRecord,
    ) -> Result<MemberRecord, Status> {
        let gid = request.path.route.gid;
        if method == Method::Get {
            let visible = |record: &MemberRecord| attributes.membership(record.pkey).is_some();
            let record = self.groups.get(&gid).map(|group| group.record);
            let record =
                record.or_else(|| self.is_permissive.then(|| self.invent(gid, attributes)));
            return record.filter(visible).ok_or(Status::NO_RECORDS);
        }
        if components & mask::LEAVE != mask::LEAVE {
            return Err(Status::TOO_FEW_COMPONENTS);
        }
        if request.port_gid != attributes.info.gid || request.join_state == 0 || !gid.is_multicast()
        {
            return Err(Status::INVALID);
        }
        let existing = self.groups.get(&gid);
        let held = existing.and_then(|group| group.members.get(&port).copied()).unwrap_or(0);
        let (record, state) = match (method, existing.map(|group| group.record)) {
            (Method::Delete, Some(record)) if held & request.join_state != 0 => {
                (record, held & !request.join_state)
            }
            (Method::Set, Some(record)) => {
                if !self.is_permissive {
                    check_components(&record, request, components)?;
                    check_port(&record, attributes)?;
                }
                (record, held | request.join_state)
            }
            (Method::Set, None) => {
                let record = self.plan_group(attributes, components, request)?;
                self.create(record);
                (record, request.join_state)
            }
            _ => return Err(Status::INVALID),
        };
        self.set_state(gid, port, state);
        let join_state = if method == Method::Delete { request.join_state } else { state };
        Ok(MemberRecord { port_gid: request.port_gid, join_state, ..record })
    }

    fn plan_group(
        &mut self,
        attributes: &Attributes,
        components: u64,
        request: &MemberRecord,
    ) -> Result<MemberRecord, Status> {
        if self.is_permissive {
            return Ok(self.invent(request.path.route.gid, attributes));
        }
        if request.join_state & CREATING == 0 {
            return Err(Status::INVALID);
        }
        if components & CREATE_MASK != CREATE_MASK {
            return Err(Status::TOO_FEW_COMPONENTS);
        }
        let mut record = MemberRecord { port_gid: Gid::default(), join_state: 0, ..*request };
        if components & MTU_BIT == 0 {
            record.mtu = Some(attributes.info.mtu.min(Mtu::BYTES_4096));
        }
        if components & RATE_BIT == 0 {
            record.path.rate = attributes.info.rate;
        }
        check_port(&record, attributes)?;
        let shared =
            self.shared_mlid.filter(|lid| self.shares_mlids && self.mlids.contains_key(lid));
        let limit = self.mlid_limit.unwrap_or(usize::MAX).min(MLID_COUNT.into());
        record.path.lid = match shared {
            Some(lid) => lid,
            None if self.mlids.len() >= limit => return Err(Status::NO_RESOURCES),
            None => self.unused_mlid(),
        };
        self.shared_mlid = self.shares_mlids.then_some(record.path.lid);
        Ok(record)
    }

    fn invent(&mut self, gid: Gid, attributes: &Attributes) -> MemberRecord {
        let mtu = attributes.info.mtu.min(Mtu::BYTES_4096);
        sa::group_record(gid, self.unused_mlid(), sa::DEFAULT_QKEY, mtu, sa::GROUP_RATE)
    }

    /// The next MLID in turn that is free, or just the next if none is.
    fn unused_mlid(&mut self) -> Lid {
        loop {
            let lid = Lid::new(FIRST_MLID + self.last_mlid);
            self.last_mlid = (self.last_mlid + 1) % MLID_COUNT;
            if !self.mlids.contains_key(&lid) || self.mlids.len() >= MLID_COUNT.into() {
                return lid;
            }
        }
    }

    fn create(&mut self, record: MemberRecord) {
        let gid = record.path.route.gid;
        self.mlids.entry(record.path.lid).or_default().insert(gid);
        self.groups.insert(gid, Group { record, members: BTreeMap::new() });
    }

    fn delete(&mut self, gid: Gid) {
        let Some(Group { record, .. }) = self.groups.remove(&gid) else { return };
        let users = self.mlids.entry(record.path.lid).or_default();
        users.remove(&gid);
        if users.is_empty() {
            self.mlids.remove(&record.path.lid);
        }
    }

    /// Sets a port's join state. A group that a join created is deleted with its last full member.
    fn set_state(&mut self, gid: Gid, port: usize, state: u8) {
        let Some(Group { members, .. }) = self.groups.get_mut(&gid) else { return };
        members.remove(&port);
        if state != 0 {
            members.insert(port, state);
        }
        let is_kept = self.is_permissive || self.partitions.contains_key(&gid);
        if !is_kept && members.values().all(|state| state & CREATING == 0) {
            self.delete(gid);
        }
    }
}

fn check_components(group: &MemberRecord, asked: &MemberRecord, given: u64) -> Result<(), Status> {
    let agreements = [
        (QKEY_BIT, asked.qkey == group.qkey),
        (MTU_BIT, asked.mtu == group.mtu),
        (PKEY_BIT, asked.pkey.same_partition(group.pkey)),
        (RATE_BIT, asked.path.rate == group.path.rate),
    ];
    let agree = agreements.iter().all(|&(bit, agrees)| given & bit == 0 || agrees);
    agree.then_some(()).ok_or(Status::INVALID)
}

fn check_port(group: &MemberRecord, port: &Attributes) -> Result<(), Status> {
    let fits = port.membership(group.pkey).is_some()
        && group.mtu.is_some_and(|mtu| mtu <= port.info.mtu)
        && group.path.rate.megabits() <= port.info.rate.megabits();
    fits.then_some(()).ok_or(Status::INVALID)
}
