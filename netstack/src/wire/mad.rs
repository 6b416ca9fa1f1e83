//! Subnet administration datagrams: multicast member records and path records.

use core::fmt;

use super::{array_at, put, u16_at, u32_at};
use crate::adapter::{GlobalRoute, MAD_LEN, Path};
use crate::{Gid, Lid, Mtu, PKey, QKey, Rate};

/// Base version 1, the subnet administration class, class version 2.
const PREAMBLE: [u8; 3] = [1, 0x03, 2];
const METHOD: usize = 3;
const STATUS: usize = 4;
const TRANSACTION: usize = 8;
const ATTRIBUTE: usize = 16;
const MASK: usize = 48;
const RECORD: usize = 56;

const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;
/// The selector in the top two bits of an MTU or rate byte.
const EXACTLY: u8 = 2 << 6;

/// Which fields of a record a request sets.
pub mod mask {
    /// MGID alone: reads a group's parameters.
    pub const GROUP_BY_MGID: u64 = 0x1;
    /// MGID, port GID, P_Key and join state: joins a group that exists.
    pub const JOIN: u64 = 0x1_0083;
    /// Those, and everything needed to create the group.
    pub const JOIN_OR_CREATE: u64 = 0x1_73f7;
    /// MGID, port GID and join state.
    pub const LEAVE: u64 = 0x1_0003;
    /// Both GIDs, traffic class, number of paths and P_Key.
    pub const PATH: u64 = 0x340c;
}

/// The bits of a member record's join state.
pub mod join_state {
    pub const FULL_MEMBER: u8 = 1;
    pub const NON_MEMBER: u8 = 2;
    pub const SEND_ONLY_NON_MEMBER: u8 = 4;
    pub const SEND_ONLY_FULL_MEMBER: u8 = 8;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Method {
    Get = 0x01,
    Set = 0x02,
    Delete = 0x15,
    GetResponse = 0x81,
    DeleteResponse = 0x95,
}

impl Method {
    pub fn is_response(self) -> bool {
        self as u8 & 0x80 != 0
    }
}

/// The status of an answer: the SA's own code in the high byte, the MAD layer's in the low one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status(pub u16);

impl Status {
    pub const OK: Self = Self(0);
    /// What the subnet manager's host answers when no SA runs there.
    pub const UNSUPPORTED: Self = Self(0x000c);
    pub const NO_RESOURCES: Self = Self(0x0100);
    pub const INVALID: Self = Self(0x0200);
    pub const NO_RECORDS: Self = Self(0x0300);
    pub const TOO_FEW_COMPONENTS: Self = Self(0x0600);

    /// Whether no SA considered the request: it is busy, elsewhere or not running.
    pub fn is_unavailable(self) -> bool {
        self.0 & 0xff != 0
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.0 {
            0 => "success",
            0x0100 => "no resources, such as multicast LIDs, are left",
            0x0200 => "the request is invalid",
            0x0300 => "no such record",
            0x0400 => "too many records",
            0x0500 => "invalid GID",
            0x0600 => "too few components to create the group",
            0x0700 => "the request was denied",
            _ if self.is_unavailable() => "no subnet administrator is serving",
            _ => "unknown",
        };
        write!(f, "SA status {:#06x}: {meaning}", self.0)
    }
}

/// An MCMemberRecord.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemberRecord {
    /// The MGID and MLID, and how to send there.
    pub path: Path,
    pub port_gid: Gid,
    pub qkey: QKey,
    pub pkey: PKey,
    pub mtu: Option<Mtu>,
    pub join_state: u8,
}

/// A PathRecord.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathRecord {
    /// The destination's GID and LID, and how to send there.
    pub path: Path,
    pub source_gid: Gid,
    pub source_lid: Lid,
    pub pkey: PKey,
    pub mtu: Option<Mtu>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    Member(MemberRecord),
    Path(PathRecord),
}

/// A request to the subnet administrator, or its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mad {
    pub method: Method,
    pub status: Status,
    pub transaction: u64,
    pub mask: u64,
    pub record: Record,
}

impl Mad {
    /// `None` for any other class, method or attribute.
    pub fn parse(bytes: &[u8; MAD_LEN]) -> Option<Self> {
        use Method::{Delete, DeleteResponse, Get, GetResponse, Set};
        if !bytes.starts_with(&PREAMBLE) {
            return None;
        }
        let methods = [Get, Set, Delete, GetResponse, DeleteResponse];
        Some(Self {
            method: methods.into_iter().find(|&method| method as u8 == bytes[METHOD])?,
            status: Status(u16_at(bytes, STATUS)),
            transaction: u64::from_be_bytes(array_at(bytes, TRANSACTION)),
            mask: u64::from_be_bytes(array_at(bytes, MASK)),
            record: match u16_at(bytes, ATTRIBUTE) {
                MEMBER_RECORD => Record::Member(MemberRecord::parse(&bytes[RECORD..])),
                PATH_RECORD => Record::Path(PathRecord::parse(&bytes[RECORD..])),
                _ => return None,
            },
        })
    }

    pub fn emit(&self) -> [u8; MAD_LEN] {
        let mut bytes = [0; MAD_LEN];
        put(&mut bytes, 0, &PREAMBLE);
        bytes[METHOD] = self.method as u8;
        put(&mut bytes, STATUS, &self.status.0.to_be_bytes());
        put(&mut bytes, TRANSACTION, &self.transaction.to_be_bytes());
        put(&mut bytes, MASK, &self.mask.to_be_bytes());
        let attribute = match &self.record {
            Record::Member(record) => {
                record.emit(&mut bytes[RECORD..]);
                MEMBER_RECORD
            }
            Record::Path(record) => {
                record.emit(&mut bytes[RECORD..]);
                PATH_RECORD
            }
        };
        put(&mut bytes, ATTRIBUTE, &attribute.to_be_bytes());
        bytes
    }
}

/// A value with its selector, or zero where there is no value.
fn exactly(code: u8) -> u8 {
    if code == 0 { 0 } else { EXACTLY | code }
}

/// Both records pack the flow label and the hop limit into the low 28 bits of a word.
fn parse_route(gid: [u8; 16], traffic_class: u8, word: u32) -> GlobalRoute {
    let (flow_label, hop_limit) = (word >> 8 & 0xf_ffff, word as u8);
    GlobalRoute { gid: Gid::new(gid), traffic_class, flow_label, hop_limit }
}

fn route_word(route: &GlobalRoute) -> u32 {
    (route.flow_label & 0xf_ffff) << 8 | u32::from(route.hop_limit)
}

impl MemberRecord {
    fn parse(bytes: &[u8]) -> Self {
        Self {
            path: Path {
                lid: Lid::new(u16_at(bytes, 36)),
                service_level: bytes[44] >> 4,
                rate: Rate::from_code(bytes[42]),
                route: parse_route(array_at(bytes, 0), bytes[39], u32_at(bytes, 44)),
                is_global: true,
            },
            port_gid: Gid::new(array_at(bytes, 16)),
            qkey: QKey::new(u32_at(bytes, 32)),
            pkey: PKey::new(u16_at(bytes, 40)),
            mtu: Mtu::from_record(bytes[38] & 0x3f),
            join_state: bytes[48] & 0xf,
        }
    }

    fn emit(&self, bytes: &mut [u8]) {
        let Path { lid, service_level, rate, route, .. } = &self.path;
        put(bytes, 0, &route.gid.octets());
        put(bytes, 16, &self.port_gid.octets());
        put(bytes, 32, &self.qkey.get().to_be_bytes());
        put(bytes, 36, &lid.get().to_be_bytes());
        bytes[38] = exactly(self.mtu.map_or(0, Mtu::code));
        bytes[39] = route.traffic_class;
        put(bytes, 40, &self.pkey.get().to_be_bytes());
        bytes[42] = exactly(rate.code());
        put(bytes, 44, &(u32::from(*service_level) << 28 | route_word(route)).to_be_bytes());
        let scope = route.gid.octets()[1] & 0xf;
        bytes[48] = scope << 4 | self.join_state & 0xf;
    }
}

impl PathRecord {
    fn parse(bytes: &[u8]) -> Self {
        let route = parse_route(array_at(bytes, 8), bytes[48], u32_at(bytes, 44));
        Self {
            path: Path {
                lid: Lid::new(u16_at(bytes, 40)),
                service_level: bytes[53] & 0xf,
                rate: Rate::from_code(bytes[55]),
                route,
                is_global: route.hop_limit > 0,
            },
            source_gid: Gid::new(array_at(bytes, 24)),
            source_lid: Lid::new(u16_at(bytes, 42)),
            pkey: PKey::new(u16_at(bytes, 50)),
            mtu: Mtu::from_record(bytes[54] & 0x3f),
        }
    }

    fn emit(&self, bytes: &mut [u8]) {
        const ONE_PATH: u8 = 1;
        let Path { lid, service_level, rate, route, .. } = &self.path;
        put(bytes, 8, &route.gid.octets());
        put(bytes, 24, &self.source_gid.octets());
        put(bytes, 40, &lid.get().to_be_bytes());
        put(bytes, 42, &self.source_lid.get().to_be_bytes());
        put(bytes, 44, &route_word(route).to_be_bytes());
        put(bytes, 48, &[route.traffic_class, ONE_PATH]);
        put(bytes, 50, &self.pkey.get().to_be_bytes());
        bytes[53] = service_level & 0xf;
        put(bytes, 54, &[exactly(self.mtu.map_or(0, Mtu::code)), exactly(rate.code())]);
    }
}
