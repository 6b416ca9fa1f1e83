//! Packets and files, laid out by hand from their specifications.

use etherparse::PacketBuilder;

pub const IPV4: [u8; 2] = [0x08, 0x00];
pub const ARP: [u8; 2] = [0x08, 0x06];
pub const BROADCAST: [u8; 6] = [0xff; 6];

pub fn mac(host: u32) -> [u8; 6] {
    let [a, b, c, d] = host.to_be_bytes();
    [2, 0, a, b, c, d]
}

pub fn ip(host: u8) -> [u8; 4] {
    [10, 0, 0, host]
}

/// An IPv4 packet of `len` bytes that may not be fragmented.
pub fn udp(from: [u8; 4], to: [u8; 4], len: usize) -> Vec<u8> {
    let payload: Vec<u8> = (0..len - 28).map(|index| (index % 251) as u8).collect();
    let mut packet = vec![0; len];
    let builder = PacketBuilder::ipv4(from, to, 64).udp(5001, 5002);
    builder.write_to_slice(&mut packet, &payload).unwrap();
    packet
}

pub fn frame(to: [u8; 6], from: [u8; 6], packet: &[u8]) -> Vec<u8> {
    [&to[..], &from, &IPV4, packet].concat()
}

pub fn some_frame() -> Vec<u8> {
    frame(mac(2), mac(1), &udp(ip(1), ip(2), 101))
}

pub fn encapsulated(ether_type: [u8; 2], packet: &[u8]) -> Vec<u8> {
    [&ether_type[..], &[0, 0], packet].concat()
}

/// Host N has LID N, QPN 0x4N and a GUID that ends in N, and offers connected mode.
pub fn link_address(host: u8) -> [u8; 20] {
    [0x80, 0, 0, 0x40 + host, 0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 2, 0xc9, 3, 0, 0, 0, host]
}

pub fn infiniband_arp_reply(from: u8, to: u8) -> Vec<u8> {
    let fixed = [0, 32, 8, 0, 20, 4, 0, 2];
    [&fixed[..], &link_address(from), &ip(from), &link_address(to), &ip(to)].concat()
}

/// A packet without GRH or CRCs between two hosts. `rest` follows the BTH.
pub fn transport(opcode: u8, from: u8, to: u8, qpn: u8, sequence: u32, rest: &[u8]) -> Vec<u8> {
    let padding = rest.len().next_multiple_of(4) - rest.len();
    let [high, low] = (((8 + 12 + rest.len() + padding + 4) / 4) as u16).to_be_bytes();
    let lrh = [0, 2, 0, to, high, low, 0, from];
    let bth = [opcode, (padding as u8) << 4, 0xff, 0xff, 0, 0, 0, qpn];
    [&lrh[..], &bth, &(sequence & 0xff_ffff).to_be_bytes(), rest, &vec![0; padding]].concat()
}

pub fn datagram(from: u8, to: u8, payload: &[u8]) -> Vec<u8> {
    let deth = [0, 0, 0x0b, 0x1b, 0, 0, 0, 0x40 + from];
    transport(0x64, from, to, 0x40 + to, 0, &[&deth[..], payload].concat())
}

/// The packets of one RC send at MTU 2048.
pub fn message(from: u8, to: u8, first_sequence: u32, payload: &[u8]) -> Vec<Vec<u8>> {
    let last = (payload.len() - 1) / 2048;
    let packet = |(index, part): (usize, &[u8])| {
        let opcode = match (index == 0, index == last) {
            (true, false) => 0,
            (false, false) => 1,
            (false, true) => 2,
            (true, true) => 4,
        };
        transport(opcode, from, to, 0x90, first_sequence + index as u32, part)
    };
    payload.chunks(2048).enumerate().map(packet).collect()
}

/// Linux cooked v1.
pub fn cooked(hardware: u16, source: &[u8], ether_type: [u8; 2], packet: &[u8]) -> Vec<u8> {
    let mut address = [0; 8];
    address[..source.len()].copy_from_slice(source);
    let fields = [0, hardware, source.len() as u16].map(u16::to_be_bytes);
    [fields.as_flattened(), &address, &ether_type, packet].concat()
}

/// An ERF record with no time, padded to eight bytes. Ethernet's types have two bytes before the frame.
pub fn erf(kind: u8, packet: &[u8]) -> Vec<u8> {
    let gap = if [22, 23].contains(&kind) { 0 } else { 2 };
    let len = (16 + gap + packet.len()).next_multiple_of(8);
    let lengths = [len as u16, 0, packet.len() as u16].map(u16::to_be_bytes);
    let mut record =
        [&[0; 8][..], &[kind, 4], lengths.as_flattened(), &[0; 2][..gap], packet].concat();
    record.resize(len, 0xee);
    record
}

/// Little-endian, in microseconds. Record N is at second N.
pub fn pcap(link_type: u32, records: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut file = Order::Little.words(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, 0, link_type]);
    for (second, record) in records.iter().map(AsRef::as_ref).enumerate() {
        let len = record.len() as u32;
        file.extend(Order::Little.words(&[second as u32, 0, len, len]));
        file.extend(record);
    }
    file
}

#[derive(Clone, Copy)]
pub enum Order {
    Little,
    Big,
}

impl Order {
    pub fn words(self, words: &[u32]) -> Vec<u8> {
        let bytes = match self {
            Self::Little => u32::to_le_bytes,
            Self::Big => u32::to_be_bytes,
        };
        words.iter().copied().flat_map(bytes).collect()
    }

    /// Two 16-bit fields, as the word that `words` writes them from.
    pub fn pair(self, first: u16, second: u16) -> u32 {
        match self {
            Self::Little => u32::from(second) << 16 | u32::from(first),
            Self::Big => u32::from(first) << 16 | u32::from(second),
        }
    }

    pub fn block(self, kind: u32, fields: &[u32], data: &[u8]) -> Vec<u8> {
        let mut body = [&self.words(fields), data].concat();
        body.resize(body.len().next_multiple_of(4), 0);
        let len = body.len() as u32 + 12;
        [self.words(&[kind, len]), body, self.words(&[len])].concat()
    }

    pub fn section(self) -> Vec<u8> {
        self.block(0x0a0d_0d0a, &[0x1a2b_3c4d, self.pair(1, 0), u32::MAX, u32::MAX], &[])
    }

    pub fn interface(self, link_type: u16, options: &[(u16, &[u8])]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &(code, value) in options {
            bytes.extend(self.words(&[self.pair(code, value.len() as u16)]));
            bytes.extend(value);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
        }
        self.block(1, &[self.pair(link_type, 0), 0], &bytes)
    }

    pub fn packet(self, interface: u32, ticks: u64, data: &[u8]) -> Vec<u8> {
        let len = data.len() as u32;
        self.block(6, &[interface, (ticks >> 32) as u32, ticks as u32, len, len], data)
    }
}
