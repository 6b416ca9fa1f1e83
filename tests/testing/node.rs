//! A program as someone would ship it: an interface that echoes UDP.

use std::net::IpAddr;
use std::time::Duration;

use ipoib::smoltcp::iface::{SocketHandle, SocketSet};
use ipoib::smoltcp::socket::udp;
use ipoib::testing::{Subnet, TestPort};
use ipoib::{Config, Error, Interface, LinkState, PortOptions};

const ECHO: u16 = 7;
const CLIENT: u16 = 5000;

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub struct Node {
    pub port: TestPort,
    pub interface: Interface,
    pub sockets: SocketSet<'static>,
    echo: SocketHandle,
    client: SocketHandle,
}

impl Node {
    pub fn new(subnet: &Subnet, addresses: &[&str]) -> Self {
        Self::on(subnet.add_port(), Config::default(), addresses).unwrap()
    }

    pub fn on(port: TestPort, config: Config, addresses: &[&str]) -> Result<Self, Error> {
        let mut interface = Interface::open_with(&port.device(), PortOptions::default(), config)?;
        for address in addresses.iter().map(|text| ip(text)) {
            interface.add_address(address, if address.is_ipv4() { 24 } else { 64 })?;
        }
        let mut sockets = SocketSet::new(vec![]);
        let [echo, client] = [ECHO, CLIENT].map(|number| {
            let buffer =
                || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; 64], vec![0; 1 << 16]);
            let mut socket = udp::Socket::new(buffer(), buffer());
            socket.bind(number).unwrap();
            sockets.add(socket)
        });
        Ok(Self { port, interface, sockets, echo, client })
    }

    pub fn turn(&mut self) -> Result<(), Error> {
        self.interface.poll(&mut self.sockets)?;
        let socket = self.sockets.get_mut::<udp::Socket>(self.echo);
        while let Ok((data, from)) = socket.recv().map(|(data, from)| (data.to_vec(), from)) {
            socket.send_slice(&data, from).unwrap();
        }
        self.interface.wait(&self.sockets, None)
    }

    pub fn ask(&mut self, to: &str, data: &[u8]) {
        self.sockets.get_mut::<udp::Socket>(self.client).send_slice(data, (ip(to), ECHO)).unwrap();
    }

    pub fn answer(&mut self) -> Option<Vec<u8>> {
        self.sockets.get_mut::<udp::Socket>(self.client).recv().ok().map(|(data, _)| data.to_vec())
    }

    /// "up", "failed", or the name of the reason to be down.
    pub fn state(&self) -> &'static str {
        match self.interface.state() {
            LinkState::Up => "up",
            LinkState::Down(reason) => reason.name(),
            _ => "failed",
        }
    }
}

/// Two nodes that are up, 10.0.0.1 and 10.0.0.2.
pub struct Pair {
    pub subnet: Subnet,
    pub client: Node,
    pub server: Node,
}

impl Pair {
    pub fn on(subnet: Subnet) -> Self {
        let [client, server] = ["10.0.0.1", "10.0.0.2"].map(|ip| Node::new(&subnet, &[ip]));
        let mut pair = Self { subnet, client, server };
        pair.run(seconds(1)).unwrap();
        assert_eq!([pair.client.state(), pair.server.state()], ["up"; 2]);
        pair
    }

    pub fn run(&mut self, time: Duration) -> Result<(), Error> {
        self.subnet.run(time, || self.client.turn().and(self.server.turn()))
    }

    pub fn echoes(&mut self, data: &[u8]) -> bool {
        self.echoes_at("10.0.0.2", data)
    }

    pub fn echoes_at(&mut self, address: &str, data: &[u8]) -> bool {
        self.client.ask(address, data);
        self.run(seconds(3)).unwrap();
        std::iter::from_fn(|| self.client.answer()).any(|answer| answer == data)
    }
}
