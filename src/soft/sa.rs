//! What the subnet administrators of both fabrics share. Defaults are OpenSM's.

use ipoib_netstack::adapter::PortInfo;
use ipoib_netstack::internal::wire::mad::{Mad, MemberRecord, Method, PathRecord, Record, Status};
use ipoib_netstack::{Gid, Guid, Lid, Mtu, PKey, QKey, Rate};

use super::random::Random;

pub(super) const SM_LID: Lid = Lid::new(1);
pub(super) const DEFAULT_QKEY: QKey = QKey::new(0x0b1b);
/// 10 Gb/s.
pub(super) const GROUP_RATE: Rate = Rate::from_code(3);
/// 100 Gb/s.
pub(super) const PORT_RATE: Rate = Rate::from_code(16);
pub(super) const FIRST_MLID: u16 = 0xc000;
pub(super) const MLID_COUNT: u16 = 0xffff - FIRST_MLID;

/// Locally administered, with "soft" in the middle. The low 16 bits are for a LID.
const GUID_PREFIX: u64 = 0x0200_736f_6674_0000;

/// The GUID of the port at `lid`, unless it was given another.
pub(super) fn guid_for(lid: Lid) -> Guid {
    Guid::new(GUID_PREFIX | u64::from(lid.get()))
}

/// The inverse of [`guid_for`]. Other GUIDs hash to LIDs well above those handed out in order.
pub(super) fn lid_for(guid: Guid) -> Lid {
    const FIRST_HASHED: u16 = 0x1000;
    let low = Lid::new(guid.get() as u16);
    if guid_for(low) == guid && low.is_unicast() && low != SM_LID {
        return low;
    }
    Lid::new(
        FIRST_HASHED + Random::new(guid.get()).below((FIRST_MLID - FIRST_HASHED).into()) as u16,
    )
}

/// A group's MLID, hashed from its GID so that all ports agree. Groups may share one, as they may under OpenSM.
pub(super) fn mlid_for(group: Gid) -> Lid {
    let bits = u128::from_be_bytes(group.octets());
    let seed = Random::new((bits >> 64) as u64).number() ^ bits as u64;
    Lid::new(FIRST_MLID + Random::new(seed).below(MLID_COUNT.into()) as u16)
}

/// The partition that an IPoIB group's GID names.
pub(super) fn partition_of(group: Gid) -> PKey {
    let octets = group.octets();
    PKey::new(u16::from_be_bytes([octets[4], octets[5]]))
}

/// A group with no members.
pub(super) fn group_record(group: Gid, lid: Lid, qkey: QKey, mtu: Mtu, rate: Rate) -> MemberRecord {
    let pkey = partition_of(group);
    let mut record = MemberRecord { qkey, pkey, mtu: Some(mtu), ..MemberRecord::default() };
    record.path.route.gid = group;
    record.path.lid = lid;
    record.path.rate = rate;
    record.path.is_global = true;
    record
}

/// The path that `query` asks for, from `source` to the port at `lid`.
pub(super) fn path_record(query: &PathRecord, source: &PortInfo, lid: Lid, mtu: Mtu) -> Record {
    let mtu = Some(mtu.min(source.mtu).min(Mtu::BYTES_4096));
    let mut record = PathRecord { source_lid: source.lid, mtu, ..*query };
    record.path.lid = lid;
    record.path.rate = source.rate;
    Record::Path(record)
}

/// The answer to `request`. The upper half of the transaction id is overwritten, as Linux does.
pub(super) fn answer(request: &Mad, result: Result<Record, Status>) -> Mad {
    const AGENT: u64 = 0x50f7 << 32;
    let is_delete = request.method == Method::Delete;
    Mad {
        method: if is_delete { Method::DeleteResponse } else { Method::GetResponse },
        status: result.err().unwrap_or(Status::OK),
        transaction: AGENT | request.transaction & u64::from(u32::MAX),
        mask: request.mask,
        record: result.unwrap_or(request.record),
    }
}
