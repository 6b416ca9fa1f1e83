//! The firmware of two boards: a link, smoltcp and one UDP socket each. One echoes the other.

use core::net::Ipv4Addr;

use ipoib_netstack::smoltcp::iface::{self, Interface, SocketHandle, SocketSet, SocketStorage};
use ipoib_netstack::smoltcp::socket::udp;
use ipoib_netstack::smoltcp::time::{Duration, Instant};
use ipoib_netstack::smoltcp::wire::IpCidr;
use ipoib_netstack::{Config, Counters, Error, ErrorKind, Link, LinkState};

use super::cache::{Cached, Upkeep};
use super::memory::DmaMemory;
use super::nic::Nic;
use super::subnet::Subnet;

pub const ECHOES: usize = 1000;
const ECHO_PORT: u16 = 7;
/// Fills the MTU, with the headers of IP and UDP.
const PAYLOAD_LEN: usize = 2044 - 28;
const TICK: Duration = Duration::from_millis(1);
const GIVE_UP: Instant = Instant::from_millis_const(60_000);

/// Both pools of `Config::smallest`.
const POOL_BYTES: usize = (16 + 24) * (2048 + 128);
static DMA: [DmaMemory<POOL_BYTES>; 2] = [const { DmaMemory::new() }; 2];

/// All that smoltcp needs, since it has no allocator here.
struct Storage<'a> {
    sockets: [SocketStorage<'a>; 1],
    buffers: [([udp::PacketMetadata; 1], [u8; PAYLOAD_LEN]); 2],
}

impl Storage<'_> {
    const EMPTY: Self = Self {
        sockets: [SocketStorage::EMPTY],
        buffers: [([udp::PacketMetadata::EMPTY], [0; _]); _],
    };
}

struct Board<'a> {
    link: Link<Cached<Nic<'a>>>,
    interface: Interface,
    sockets: SocketSet<'a>,
    socket: SocketHandle,
}

fn address_of(port: usize) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, 1 + port as u8)
}

#[allow(unsafe_code)]
pub fn behind_cache(nic: Nic<'_>, upkeep: Upkeep) -> Cached<Nic<'_>> {
    // SAFETY: this device is a model, which runs inside the adapter's calls.
    unsafe { Cached::new(nic, upkeep, 1) }
}

impl<'a> Board<'a> {
    fn boot(
        subnet: &'a Subnet,
        (port, upkeep): (usize, Upkeep),
        storage: &'a mut Storage<'a>,
        now: &mut Instant,
    ) -> Result<Self, Error> {
        let nic = behind_cache(Nic::new(DMA[port].take()?, subnet, port), upkeep);
        let mut link = Link::new(nic, Config::smallest(), *now)?;
        // smoltcp reads the MTU once, and the join decides it.
        while !link.state().is_up() {
            let time = tick(now, &link)?;
            link.poll(time);
        }
        let mut interface = Interface::new(iface::Config::new(link.mac().into()), &mut link, *now);
        let address = address_of(port);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 24)]));
        link.add_address(address.into());

        let [receive, send] = (storage.buffers.each_mut())
            .map(|(metadata, bytes)| udp::PacketBuffer::new(&mut metadata[..], &mut bytes[..]));
        let mut socket = udp::Socket::new(receive, send);
        socket.bind(ECHO_PORT).expect("a new socket binds");
        let mut sockets = SocketSet::new(&mut storage.sockets[..]);
        let socket = sockets.add(socket);
        Ok(Self { link, interface, sockets, socket })
    }

    fn poll(&mut self, now: Instant) -> &mut udp::Socket<'a> {
        self.interface.poll(now, &mut self.link, &mut self.sockets);
        self.link.flush();
        self.sockets.get_mut(self.socket)
    }
}

/// Stands in for a hardware timer.
fn tick(now: &mut Instant, link: &Link<Cached<Nic<'_>>>) -> Result<Instant, Error> {
    *now += TICK;
    if let LinkState::Failed(error) = link.state() {
        return Err(error.clone());
    }
    if *now > GIVE_UP {
        let cause = alloc::format!("time ran out; the link is {}", link.state());
        return Err(Error::new(ErrorKind::Other, cause, "run the conformance suite"));
    }
    Ok(*now)
}

/// Boots both boards, calls `booted`, and has [`ECHOES`] datagrams echoed. Gives the client's counters.
pub fn run(upkeep: Upkeep, booted: impl FnOnce()) -> Result<Counters, Error> {
    let (subnet, mut now) = (Subnet::new(), Instant::ZERO);
    let [mut first, mut second] = [Storage::EMPTY; 2];
    let mut client = Board::boot(&subnet, (0, upkeep), &mut first, &mut now)?;
    let mut server = Board::boot(&subnet, (1, upkeep), &mut second, &mut now)?;
    booted();

    let mut scratch = [0; PAYLOAD_LEN];
    for round in 0..ECHOES {
        let payload = [round as u8; PAYLOAD_LEN];
        let sent = client.poll(now).send_slice(&payload, (address_of(1), ECHO_PORT));
        sent.expect("the last datagram has left");
        while !client.poll(now).recv().is_ok_and(|(echo, _)| echo == payload) {
            let socket = server.poll(tick(&mut now, &client.link)?);
            if let Ok((len, sender)) = socket.recv_slice(&mut scratch) {
                socket.send_slice(&scratch[..len], sender).expect("the last echo has left");
            }
        }
    }
    Ok(client.link.counters().clone())
}
