//! BOOTP and DHCP messages (RFC 2131 §2), with overloaded fields and split options (RFC 3396).

use core::iter;
use core::ops::Range;

use smoltcp::wire::{DhcpOpCode, DhcpPacket};

use super::ip::UDP_HEADER_LEN;
use super::{array_at, put, u16_at};
use crate::{DropReason, Guid, MacAddress};

pub const SERVER_PORT: u16 = smoltcp::wire::DHCP_SERVER_PORT;
pub const CLIENT_PORT: u16 = smoltcp::wire::DHCP_CLIENT_PORT;
/// Where PXE's proxy and boot servers listen. Some firmware also sends from it.
pub const BOOT_SERVER_PORT: u16 = 4011;
pub const BROADCAST_FLAG: u16 = 0x8000;
/// The longest IP packet that every client, server and relay agent must take (RFC 2131 §2).
pub const SAFE_LEN: usize = 576;

pub const OFFER: u8 = 2;
pub const DECLINE: u8 = 4;
pub const ACK: u8 = 5;
pub const NAK: u8 = 6;
pub const RELEASE: u8 = 7;

const XID: usize = 4;
const FLAGS: usize = 10;
const CHADDR: usize = 28;
const SNAME: Range<usize> = 44..108;
const FILE: Range<usize> = 108..236;
const COOKIE: Range<usize> = 236..240;
const MAGIC: [u8; 4] = [99, 130, 83, 99];
/// The fields that can hold options, in the order in which they are read, with their bits in option 52.
const SPARE_FIELDS: [(u8, Range<usize>); 2] = [(1, FILE), (2, SNAME)];

mod option {
    pub const PAD: u8 = 0;
    pub const REQUESTED_ADDRESS: u8 = 50;
    pub const OVERLOAD: u8 = 52;
    pub const MESSAGE_TYPE: u8 = 53;
    pub const SERVER_ID: u8 = 54;
    pub const CLIENT_ID: u8 = 61;
    pub const RELAY_AGENT: u8 = 82;
    pub const END: u8 = 255;
}

/// Whether a UDP datagram to this port needs a look by [`is_dhcp`].
#[inline(always)]
pub fn is_dhcp_port(port: u16) -> bool {
    matches!(port, SERVER_PORT | CLIENT_PORT | BOOT_SERVER_PORT)
}

/// Whether a UDP datagram is BOOTP, DHCP or PXE. Unless both ports are BOOTP's it takes the cookie
/// as well, so that a traceroute to port 67 is left alone.
#[inline]
pub fn is_dhcp(datagram: &[u8]) -> bool {
    let Some((header, message)) = datagram.split_at_checked(UDP_HEADER_LEN) else { return false };
    match (u16_at(header, 0), u16_at(header, 2)) {
        (SERVER_PORT | CLIENT_PORT, SERVER_PORT | CLIENT_PORT) => true,
        (_, SERVER_PORT | CLIENT_PORT) => has_cookie(message),
        // A reply to any other port would cross unchanged, so its request must too.
        (source, BOOT_SERVER_PORT) => is_dhcp_port(source) && has_cookie(message),
        _ => false,
    }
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

    /// The port's GUID, by which UEFI firmware names itself.
    pub fn guid(&self) -> Option<Guid> {
        let guid = self.address().filter(|_| self.kind == Self::INFINIBAND.kind)?;
        Some(Guid::new(u64::from_be_bytes(guid.try_into().ok()?)))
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
        SPARE_FIELDS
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
            remove(buf, area, |code| code == option::CLIENT_ID)?;
        }
        let area = COOKIE.end..len;
        let (mut old, mut relay_agent) = (None, None);
        let mut stop = walk(buf, area.clone(), |code, extent| match code {
            option::CLIENT_ID => old = old.or(Some(extent.start)),
            option::RELAY_AGENT => relay_agent = relay_agent.or(Some(extent.start)),
            _ => {}
        })?;
        // In the old one's place, else last but for option 82 (RFC 3046 §2.1).
        let place = old.into_iter().chain(relay_agent).fold(stop, usize::min);
        stop = remove(buf, area, |code| code == option::CLIENT_ID)?;
        if !id.is_empty() {
            stop = insert(buf, place..stop, option::CLIENT_ID, id)?;
        }
        if stop >= len {
            stop = remove(buf, COOKIE.end..stop, |code| code == option::PAD)?;
        }
        end(buf, stop, len)
    }

    /// Shortens a `len`-byte message to `limit` bytes, if it can, by moving options to a field that
    /// is empty or holds options already (RFC 2131 §4.1). Returns the new length.
    pub(crate) fn overload(
        &self,
        buf: &mut [u8],
        len: usize,
        limit: usize,
    ) -> Result<usize, DropReason> {
        // The parts of a split option are joined in the order of the fields (RFC 3396 §5), so it stays.
        let mut parts = [0_u8; 256];
        for area in self.overloaded().chain(iter::once(COOKIE.end..len)) {
            walk(buf, area, |code, _| {
                parts[usize::from(code)] = parts[usize::from(code)].saturating_add(1)
            })?;
        }
        let overload_len = if parts[usize::from(option::OVERLOAD)] == 0 { 3 } else { 0 };
        let excess = len + overload_len - limit;
        for (bit, field) in SPARE_FIELDS {
            let mut to = match self.overload & bit {
                0 if buf[field.clone()].iter().all(|&byte| byte == 0) => field.start,
                0 => continue,
                _ => walk(buf, field.clone(), |_, _| {})?,
            };
            let room = (field.end - 1).saturating_sub(to);
            let Some(chosen) = choose(&buf[..len], &parts, excess..room + 1)? else { continue };
            let (fields, options) = buf[..len].split_at_mut(COOKIE.end);
            walk(options, 0..options.len(), |code, extent| {
                if chosen[usize::from(code)] {
                    put(fields, to, &options[extent.clone()]);
                    to += extent.len();
                }
            })?;
            fields[to] = option::END;
            let leaves = |code| chosen[usize::from(code)] || code == option::OVERLOAD;
            let stop = remove(buf, COOKIE.end..len, leaves)?;
            // Second, since some readers look for the message type in the first place only.
            let first_len =
                if buf[COOKIE.end..].starts_with(&[option::MESSAGE_TYPE, 1]) { 3 } else { 0 };
            let rest = COOKIE.end + first_len..stop;
            let stop = insert(buf, rest, option::OVERLOAD, &[self.overload | bit])?;
            return end(buf, stop, limit);
        }
        Ok(len)
    }
}

/// Picks options whose lengths add up to a value in `total`. Not every server reads overloaded
/// fields, so those that say what is asked of whom stay, and the identifier is the last to go.
fn choose(
    message: &[u8],
    parts: &[u8; 256],
    total: Range<usize>,
) -> Result<Option<[bool; 256]>, DropReason> {
    use option::{CLIENT_ID, MESSAGE_TYPE, OVERLOAD, RELAY_AGENT, REQUESTED_ADDRESS, SERVER_ID};
    let (mut chosen, mut sum) = ([false; 256], 0);
    for takes_id in [false, true] {
        walk(message, COOKIE.end..message.len(), |code, extent| {
            let may_go = match code {
                MESSAGE_TYPE | OVERLOAD | REQUESTED_ADDRESS | SERVER_ID | RELAY_AGENT => false,
                _ => (code == CLIENT_ID) == takes_id && parts[usize::from(code)] == 1,
            };
            if may_go && sum < total.start && sum + extent.len() < total.end {
                chosen[usize::from(code)] = true;
                sum += extent.len();
            }
        })?;
    }
    Ok(total.contains(&sum).then_some(chosen))
}

/// Closes the options of `area` up over those that are `unwanted`. Returns where they now stop.
fn remove(
    message: &mut [u8],
    area: Range<usize>,
    unwanted: impl Fn(u8) -> bool,
) -> Result<usize, DropReason> {
    let old_stop = walk(message, area.clone(), |_, _| {})?;
    let (mut from, mut to) = (area.start, area.start);
    while from < old_stop {
        let code = message[from];
        let len = if code == option::PAD { 1 } else { 2 + usize::from(message[from + 1]) };
        if !unwanted(code) {
            message.copy_within(from..from + len, to);
            to += len;
        }
        from += len;
    }
    if to != old_stop {
        message[to] = option::END;
        message[to + 1..area.end].fill(option::PAD);
    }
    Ok(to)
}

/// Puts an option before the options in `rest`. Returns where they now stop.
fn insert(buf: &mut [u8], rest: Range<usize>, code: u8, value: &[u8]) -> Result<usize, DropReason> {
    let added = 2 + value.len();
    let message = buf.get_mut(..rest.end + added).ok_or(DropReason::TooBig)?;
    message.copy_within(rest.clone(), rest.start + added);
    put(message, rest.start, &[code, value.len() as u8]);
    put(message, rest.start + 2, value);
    Ok(message.len())
}

/// Ends the options at `stop`. Returns the message's length, which is at least `least`.
fn end(buf: &mut [u8], stop: usize, least: usize) -> Result<usize, DropReason> {
    *buf.get_mut(stop).ok_or(DropReason::TooBig)? = option::END;
    Ok(least.max(stop + 1))
}
