//! An IP stack on a link's Ethernet side: smoltcp, which resolves neighbours and reports its groups.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipoib::soft::Random;
use ipoib_netstack::MacAddress;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::udp;
use smoltcp::time::Instant;
use smoltcp::wire::IpCidr;

const PORT: u16 = 7000;
/// Fills an IPv6 packet of 2044 bytes.
pub const MAX_PAYLOAD: usize = 2044 - 48;
const NOTE_LEN: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Unicast4,
    Unicast6,
    Multicast4,
    Multicast6,
}

impl Flow {
    pub const ALL: [Self; 4] = [Self::Unicast4, Self::Unicast6, Self::Multicast4, Self::Multicast6];

    /// Every VLAN has the same networks and groups, so that only the partitions keep them apart.
    fn destination(self, host: u8) -> IpAddr {
        match self {
            Self::Unicast4 => Ipv4Addr::new(10, 0, 0, host + 1).into(),
            Self::Unicast6 => Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, u16::from(host) + 1).into(),
            Self::Multicast4 => Ipv4Addr::new(239, 1, 1, host % 3).into(),
            Self::Multicast6 => Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 1, (host % 3).into()).into(),
        }
    }
}

/// What a datagram says. The rest of its payload follows from this.
#[derive(Clone, Copy, Debug)]
pub struct Note {
    pub from: u8,
    pub to: u8,
    pub flow: Flow,
    pub sent: Instant,
    /// Tells the sender's link from earlier ones on its port.
    pub link_start: u64,
}

impl Note {
    fn emit(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![self.from, self.to, self.flow as u8, 0];
        bytes.extend(self.sent.total_micros().to_be_bytes());
        bytes.extend(self.link_start.to_be_bytes());
        let filler = Random::new(self.sent.total_micros() as u64 ^ len as u64).number();
        bytes.extend(filler.to_be_bytes().repeat(len / 8));
        bytes.truncate(len.max(NOTE_LEN));
        bytes
    }

    fn parse(bytes: &[u8]) -> Self {
        let word = |at: usize| u64::from_be_bytes(*bytes[at..].first_chunk().unwrap());
        let (from, to, flow) = (bytes[0], bytes[1], Flow::ALL[usize::from(bytes[2])]);
        let note = Self {
            from,
            to,
            flow,
            sent: Instant::from_micros(word(4) as i64),
            link_start: word(12),
        };
        assert!(note.emit(bytes.len()) == bytes, "{note:?} arrived damaged");
        note
    }
}

/// A host's untagged frames.
#[derive(Default)]
pub struct Cable {
    pub inbound: VecDeque<Vec<u8>>,
    pub outbound: VecDeque<Vec<u8>>,
}

pub struct Arriving(Vec<u8>);
pub struct Leaving<'a>(&'a mut VecDeque<Vec<u8>>);

impl phy::RxToken for Arriving {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Leaving<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut frame = vec![0; len];
        let result = write(&mut frame);
        self.0.push_back(frame);
        result
    }
}

impl phy::Device for Cable {
    type RxToken<'a> = Arriving;
    type TxToken<'a> = Leaving<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Arriving, Leaving<'_>)> {
        Some((Arriving(self.inbound.pop_front()?), Leaving(&mut self.outbound)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Leaving<'_>> {
        Some(Leaving(&mut self.outbound))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ethernet, 2058);
        capabilities
    }
}

pub struct Host {
    pub number: u8,
    pub mac: MacAddress,
    pub vlan: Option<u16>,
    pub cable: Cable,
    interface: Interface,
    sockets: SocketSet<'static>,
    listener: SocketHandle,
    /// One a flow, since a datagram that awaits its neighbour blocks its socket.
    senders: [SocketHandle; 4],
}

impl Host {
    pub fn new(number: u8, mac: MacAddress, vlan: Option<u16>, now: Instant) -> Self {
        let mut cable = Cable::default();
        let mut config = Config::new(mac.into());
        config.random_seed = number.into();
        let mut interface = Interface::new(config, &mut cable, now);
        interface.update_ip_addrs(|addresses| {
            for (flow, prefix) in [(Flow::Unicast4, 24), (Flow::Unicast6, 64)] {
                addresses.push(IpCidr::new(flow.destination(number).into(), prefix)).unwrap();
            }
        });
        for flow in [Flow::Multicast4, Flow::Multicast6] {
            interface.join_multicast_group(flow.destination(number)).unwrap();
        }
        let mut sockets = SocketSet::new(Vec::new());
        let buffer = |count| {
            udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; count], vec![0; count * 2048])
        };
        let mut listener = udp::Socket::new(buffer(64), buffer(1));
        listener.bind(PORT).unwrap();
        let listener = sockets.add(listener);
        let senders = Flow::ALL.map(|_| sockets.add(udp::Socket::new(buffer(1), buffer(32))));
        Self { number, mac, vlan, cable, interface, sockets, listener, senders }
    }

    pub fn addresses(&self) -> [IpAddr; 2] {
        [Flow::Unicast4, Flow::Unicast6].map(|flow| flow.destination(self.number))
    }

    /// Queues datagrams in place of any that still wait on their flow.
    pub fn send(&mut self, note: &Note, len: usize, count: u64) {
        let socket = self.sockets.get_mut::<udp::Socket>(self.senders[note.flow as usize]);
        socket.close();
        socket.bind(PORT + 1 + note.flow as u16).unwrap();
        for _ in 0..count {
            socket.send_slice(&note.emit(len), (note.flow.destination(note.to), PORT)).unwrap();
        }
    }

    pub fn fall_silent(&mut self) {
        self.senders.iter().for_each(|&sender| self.sockets.get_mut::<udp::Socket>(sender).close());
    }

    pub fn poll(&mut self, now: Instant, heard: &mut Vec<(u8, Note)>) {
        self.interface.poll(now, &mut self.cable, &mut self.sockets);
        while let Ok((payload, _)) = self.sockets.get_mut::<udp::Socket>(self.listener).recv() {
            heard.push((self.number, Note::parse(payload)));
        }
    }
}
