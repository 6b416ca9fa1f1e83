//! A DHCP message inside its UDP and IPv4 headers, and the one place where it is changed.

use core::net::{IpAddr, Ipv4Addr};

use super::client_id::ShortId;
use crate::DropReason;
use crate::translate::checksum;
use crate::wire::dhcp::{
    ACK, BOOT_SERVER_PORT, BROADCAST_FLAG, CLIENT_PORT, DECLINE, Fields, Header, NAK, OFFER,
    Options, RELEASE, SAFE_LEN, SERVER_PORT,
};
use crate::wire::ip::{Layout, MAX_LEN, UDP_CHECKSUM, UDP_HEADER_LEN, UDP_LEN, protocol, v4};
use crate::wire::{put, put_u16, u16_at};

/// What is to be written into a message.
pub(super) struct Edit {
    pub fields: Fields,
    /// None leaves option 61 alone, and an empty one removes it.
    pub client_id: Option<ShortId>,
    /// Readdresses the packet to 255.255.255.255.
    pub broadcast: bool,
}

impl From<Fields> for Edit {
    fn from(fields: Fields) -> Self {
        Self { fields, client_id: None, broadcast: false }
    }
}

pub(super) struct Packet<'a> {
    buf: &'a mut [u8],
    layout: Layout,
    udp_len: usize,
    pub header: Header,
}

impl<'a> Packet<'a> {
    pub fn parse(buf: &'a mut [u8], len: usize) -> Result<Self, DropReason> {
        let layout = Layout::parse_v4(buf.get(..len).ok_or(DropReason::Truncated)?)?;
        let datagram = layout.payload(buf);
        if layout.protocol != protocol::UDP
            || layout.len > MAX_LEN
            || datagram.len() < UDP_HEADER_LEN
        {
            return Err(DropReason::MalformedDhcp);
        }
        let udp_len = usize::from(u16_at(datagram, UDP_LEN));
        let message = datagram.get(UDP_HEADER_LEN..udp_len).ok_or(DropReason::MalformedDhcp)?;
        let mut header = Header::parse(message)?;
        // A client turns to a boot server once it has an address, but not all put that in `ciaddr`,
        // and dnsmasq clears the field in its reply.
        let server_port = u16_at(datagram, if header.is_request { 2 } else { 0 });
        header.has_address |= server_port == BOOT_SERVER_PORT;
        Ok(Self { buf, layout, udp_len, header })
    }

    pub fn len(&self) -> usize {
        self.layout.len
    }

    pub fn is_broadcast(&self) -> bool {
        self.layout.destination == Ipv4Addr::BROADCAST
    }

    /// Whether this passes between a relay agent and a server, and so describes a client on another
    /// link. An agent's reply to its client has `giaddr` too, but goes to the client's port.
    pub fn is_relayed(&self) -> bool {
        if self.header.is_request {
            self.header.has_relay
        } else {
            u16_at(self.datagram(), 2) == SERVER_PORT
        }
    }

    /// Whether this is unicast from a client with an address, and a router has passed it on. A host
    /// starts with a time to live of 255 or a power of two.
    pub fn is_routed(&self) -> bool {
        const TIME_TO_LIVE: usize = 8;
        let left = self.buf[TIME_TO_LIVE];
        self.header.has_address
            && !self.is_broadcast()
            && left != u8::MAX
            && !left.is_power_of_two()
    }

    /// Whether the reply to this request will go to a port at which the link looks for DHCP.
    pub fn is_from_a_client_port(&self) -> bool {
        matches!(u16_at(self.datagram(), 0), CLIENT_PORT | BOOT_SERVER_PORT)
    }

    /// Whether this is a request of a kind that servers answer, sent to a port where they listen.
    pub fn expects_reply(&self, options: &Options) -> bool {
        !matches!(options.message_type, Some(OFFER | DECLINE | ACK | NAK | RELEASE))
            && u16_at(self.datagram(), 2) != CLIENT_PORT
    }

    pub fn has_right_checksums(&self) -> bool {
        let Layout { source, destination, transport, .. } = self.layout;
        let pseudo_header =
            checksum::pseudo_header(source, destination, protocol::UDP, self.udp_len);
        let udp_total = checksum::add(pseudo_header, checksum::sum(self.datagram()));
        checksum::sum(&self.buf[..transport]) == checksum::VALID
            && (udp_total == checksum::VALID || u16_at(self.datagram(), UDP_CHECKSUM) == 0)
    }

    /// The flags, asking for a broadcast reply if the client has no address to be reached at.
    pub fn reachable_flags(&self, options: &Options) -> u16 {
        let is_answered = !matches!(options.message_type, Some(DECLINE | RELEASE));
        let Header { fields, has_address, .. } = self.header;
        fields.flags | if is_answered && !has_address { BROADCAST_FLAG } else { 0 }
    }

    pub fn options(&self) -> Result<Options, DropReason> {
        Options::parse(&self.datagram()[UDP_HEADER_LEN..])
    }

    fn datagram(&self) -> &[u8] {
        &self.buf[self.layout.transport..][..self.udp_len]
    }

    /// Returns the packet's new length.
    pub fn apply(self, options: &Options, edit: &Edit) -> Result<usize, DropReason> {
        let Layout { source, mut destination, transport, .. } = self.layout;
        let pseudo_header =
            |destination, len| checksum::pseudo_header(source, destination, protocol::UDP, len);
        let udp_total =
            checksum::add(pseudo_header(destination, self.udp_len), checksum::sum(self.datagram()));
        let room = self.buf.len().min(MAX_LEN);
        let (ip_header, datagram) = self.buf[..room].split_at_mut(transport);
        let ip_total = checksum::sum(ip_header);

        let message = &mut datagram[UDP_HEADER_LEN..];
        let mut message_len = self.udp_len - UDP_HEADER_LEN;
        if let Some(id) = &edit.client_id {
            let (old_len, safe_len) = (message_len, SAFE_LEN - transport - UDP_HEADER_LEN);
            // With the option's code and length, and an end option that may be missing.
            let may_overrun = old_len + id.bytes().len() + 3 > message.len();
            let id = if may_overrun && !self.header.is_request { &[] } else { id.bytes() };
            message_len = options.replace_client_id(message, old_len, id)?;
            if !self.header.is_request && message_len > old_len.max(safe_len) {
                // A client needs no echo of its identifier, but may have no room for a longer reply.
                options.replace_client_id(message, message_len, &[])?;
                message_len = old_len;
            } else if old_len <= safe_len && message_len > safe_len {
                message_len = options.overload(message, message_len, safe_len)?;
            }
        }
        edit.fields.emit(message);
        if edit.broadcast {
            destination = IpAddr::V4(Ipv4Addr::BROADCAST);
            put(ip_header, v4::DESTINATION, &Ipv4Addr::BROADCAST.octets());
        }

        let udp_len = UDP_HEADER_LEN + message_len;
        let datagram = &mut datagram[..udp_len];
        put_u16(datagram, UDP_LEN, udp_len as u16);
        if u16_at(datagram, UDP_CHECKSUM) != 0 {
            let pseudo_header = pseudo_header(destination, udp_len);
            let value = checksum::set(datagram, UDP_CHECKSUM, pseudo_header, udp_total);
            put_u16(datagram, UDP_CHECKSUM, checksum::for_udp(value));
        }
        put_u16(ip_header, v4::TOTAL_LEN, (transport + udp_len) as u16);
        checksum::set(ip_header, v4::CHECKSUM, 0, ip_total);
        Ok(transport + udp_len)
    }
}
