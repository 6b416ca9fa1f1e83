//! BOOTP and DHCP messages (RFC 2131 §2), with overloaded fields and split options (RFC 3396).

use core::ops::Range;

use smoltcp::wire::{DhcpOpCode, DhcpPacket};

use super::{array_at, put, u16_at};
use crate::{DropReason, MacAddress};

pub const SERVER_PORT: u16 = smoltcp::wire::DHCP_SERVER_PORT;
pub const CLIENT_PORT: u16 = smoltcp::wire::DHCP_CLIENT_PORT;
pub const BROADCAST_FLAG: u16 = 0x8000;

pub const DECLINE: u8 = 4;
pub const RELEASE: u8 = 7;

const XID: usize = 4;
const FLAGS: usize = 10;
const CHADDR: usize = 28;
const SNAME: Range<usize> = 44..108;
const FILE: Range<usize> = 108..236;
const COOKIE: Range<usize> = 236..240;
const MAGIC: [u8; 4] = [99, 130, 83, 99];

mod option {
    pub const PAD: u8 = 0;
    pub const OVERLOAD: u8 = 52;
    pub const MESSAGE_TYPE: u8 = 53;
    pub const CLIENT_ID: u8 = 61;
    pub const RELAY_AGENT: u8 = 82;
    pub const END: u8 = 255;
}

/// Whether a UDP payload has options where DHCP puts them.
pub fn has_cookie(message: &[u8]) -> bool {
    message.get(COOKIE) == Some(&MAGIC)
}

/// `htype`, `hlen` and `chaddr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientHardware {
    kind: u8,
    len: u8,
    address: [u8; 16],
}

impl ClientHardware {
    /// RFC 4390 §2.1: the link address does not fit, so there is none.
    pub const INFINIBAND: Self = Self { kind: 32, len: 0, address: [0; 16] };

    pub fn ethernet(mac: MacAddress) -> Self {
        let mut address = [0; 16];
        put(&mut address, 0, &mac.octets());
        Self { kind: 1, len: 6, address }
    }

    /// The address, if it is an Ethernet one.
    pub fn mac(&self) -> Option<MacAddress> {
        ((self.kind, self.len) == (1, 6)).then(|| MacAddress::new(array_at(&self.address, 0)))
    }

    /// The address of whatever kind, unless it is empty or all zero.
    pub fn address(&self) -> Option<&[u8]> {
        let address = &self.address[..usize::from(self.len).min(self.address.len())];
        address.iter().any(|&byte| byte != 0).then_some(address)
    }
}

/// The fixed fields that translation changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fields {
    pub hardware: ClientHardware,
    pub xid: u32,
    pub flags: u16,
}

impl Fields {
    /// Into a message that [`Header::parse`] accepted.
    pub(crate) fn emit(&self, message: &mut [u8]) {
        put(message, 1, &[self.hardware.kind, self.hardware.len]);
        put(message, XID, &self.xid.to_be_bytes());
        put(message, FLAGS, &self.flags.to_be_bytes());
        put(message, CHADDR, &self.hardware.address);
    }
}

/// What the fixed part of a message says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub is_request: bool,
    pub fields: Fields,
    /// `ciaddr` is set, so the client answers ARP.
    pub has_address: bool,
    /// `giaddr` is set.
    pub has_relay: bool,
}

impl Header {
    pub fn parse(message: &[u8]) -> Result<Self, DropReason> {
        if message.len() < FILE.end {
            return Err(DropReason::MalformedDhcp);
        }
        // Not `new_checked`, which wants a cookie's room as well; BOOTP has none.
        let view = DhcpPacket::new_unchecked(message);
        let is_request = match view.opcode() {
            DhcpOpCode::Request => true,
            DhcpOpCode::Reply => false,
            DhcpOpCode::Unknown(_) => return Err(DropReason::MalformedDhcp),
        };
        let hardware = ClientHardware {
            kind: message[1],
            len: view.hardware_len(),
            address: array_at(message, CHADDR),
        };
        Ok(Self {
            is_request,
            fields: Fields { hardware, xid: view.transaction_id(), flags: u16_at(message, FLAGS) },
            has_address: !view.client_ip().is_unspecified(),
            has_relay: !view.relay_agent_ip().is_unspecified(),
        })
    }
}

/// Calls `each` with the code and extent of every option in `area`. Returns where the options stop:
/// at the end option, or after the last one if that is missing.
fn walk(
    message: &[u8],
    area: Range<usize>,
    mut each: impl FnMut(u8, Range<usize>),
) -> Result<usize, DropReason> {
    let (mut next, mut stop) = (area.start, area.start);
    loop {
        match message[next..area.end] {
            [] => return Ok(stop),
            [option::END, ..] => return Ok(next),
            [option::PAD, ..] => next += 1,
            [code, len, ref rest @ ..] if rest.len() >= usize::from(len) => {
                stop = next + 2 + usize::from(len);
                each(code, next..stop);
                next = stop;
            }
            _ => return Err(DropReason::MalformedDhcp),
        }
    }
}

/// The options that translation needs.
pub struct Options {
    /// None in plain BOOTP.
    pub message_type: Option<u8>,
    overload: u8,
    /// The parts of option 61, joined. An id tells clients apart well before this is full.
    id: [u8; 255],
    id_len: usize,
}

impl Options {
    /// Checks every option of a message, in all three areas.
    pub fn parse(message: &[u8]) -> Result<Self, DropReason> {
        let mut options = Self { message_type: None, overload: 0, id: [0; 255], id_len: 0 };
        if !has_cookie(message) {
            return Ok(options);
        }
        walk(message, COOKIE.end..message.len(), |code, extent| {
            options.note(code, &message[extent][2..]);
        })?;
        for area in options.overloaded() {
            walk(message, area, |code, extent| {
                if code != option::OVERLOAD {
                    options.note(code, &message[extent][2..]);
                }
            })?;
        }
        Ok(options)
    }

    fn note(&mut self, code: u8, value: &[u8]) {
        match (code, value) {
            (option::MESSAGE_TYPE, &[kind]) => self.message_type = Some(kind),
            (option::OVERLOAD, &[areas]) => self.overload = areas,
            (option::CLIENT_ID, _) => {
                let len = value.len().min(self.id.len() - self.id_len);
                put(&mut self.id, self.id_len, &value[..len]);
                self.id_len += len;
            }
            _ => {}
        }
    }

    /// The fields that hold options, in the order in which they are read.
    fn overloaded(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let overload = self.overload;
        [(1, FILE), (2, SNAME)]
            .into_iter()
            .filter_map(move |(bit, area)| (overload & bit != 0).then_some(area))
    }

    /// Option 61, unless it is absent or too short to name anyone.
    pub fn client_id(&self) -> Option<&[u8]> {
        (self.id_len >= 2).then(|| &self.id[..self.id_len])
    }

    /// Makes `id` the client identifier of the `len`-byte message that these options came from, or
    /// removes it if `id` is empty. Returns the new length. The message grows only once its padding
    /// is used up, and never shrinks.
    pub(crate) fn replace_client_id(
        &self,
        buf: &mut [u8],
        len: usize,
        id: &[u8],
    ) -> Result<usize, DropReason> {
        if !has_cookie(&buf[..len]) {
            return Ok(len);
        }
        for area in self.overloaded() {
            remove_client_id(buf, area)?;
        }
        let (place, stop) = remove_client_id(buf, COOKIE.end..len)?;
        let added = if id.is_empty() { 0 } else { 2 + id.len() };
        let new_len = len.max(stop + added + 1);
        let message = buf.get_mut(..new_len).ok_or(DropReason::TooBig)?;
        message.copy_within(place..stop, place + added);
        if !id.is_empty() {
            put(message, place, &[option::CLIENT_ID, id.len() as u8]);
            put(message, place + 2, id);
        }
        message[stop + added] = option::END;
        Ok(new_len)
    }
}

/// Closes the options of `area` up over each part of option 61. Returns where a new one belongs
/// (in the old one's place, else last but for option 82), and where the options now stop.
fn remove_client_id(message: &mut [u8], area: Range<usize>) -> Result<(usize, usize), DropReason> {
    let old_stop = walk(message, area.clone(), |_, _| {})?;
    let (mut from, mut to, mut place) = (area.start, area.start, None);
    while from < old_stop {
        let code = message[from];
        let len = if code == option::PAD { 1 } else { 2 + usize::from(message[from + 1]) };
        if let option::CLIENT_ID | option::RELAY_AGENT = code {
            place.get_or_insert(to);
        }
        if code != option::CLIENT_ID {
            message.copy_within(from..from + len, to);
            to += len;
        }
        from += len;
    }
    if to != old_stop {
        message[to] = option::END;
        message[to + 1..area.end].fill(option::PAD);
    }
    Ok((place.unwrap_or(to), to))
}
