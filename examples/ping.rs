//! Two IP stacks on a private software fabric. One pings the other.

use std::time::Duration;

use ipoib::smoltcp::{iface::SocketSet, socket::icmp, wire::IpAddress};
use ipoib::{DeviceName, Interface};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let fabric = DeviceName::private_fabric()?; // or "mlx5_0:1".parse()?
    let (mut ours, mut peer) = (Interface::open(&fabric)?, Interface::open(&fabric)?);
    ours.add_address([192, 0, 2, 1], 24)?;
    peer.add_address([192, 0, 2, 2], 24)?;

    let buffer = || icmp::PacketBuffer::new(vec![icmp::PacketMetadata::EMPTY], vec![0; 64]);
    let mut socket = icmp::Socket::new(buffer(), buffer());
    socket.bind(icmp::Endpoint::Ident(1))?;
    // An echo request with identifier 1. smoltcp fills in the checksum.
    socket.send_slice(&[8, 0, 0, 0, 0, 1, 0, 0], IpAddress::v4(192, 0, 2, 2))?;
    let mut sockets = SocketSet::new(vec![]);
    let handle = sockets.add(socket);

    loop {
        peer.poll(&mut SocketSet::new(vec![]))?; // An interface answers ping by itself.
        ours.poll(&mut sockets)?;
        if let Ok((_, from)) = sockets.get_mut::<icmp::Socket>(handle).recv() {
            println!("reply from {from}; the link is {}, MTU {}", ours.state(), ours.mtu());
            return Ok(());
        }
        // The limit is for the peer's sake, which shares this thread.
        ours.wait(&sockets, Some(Duration::from_millis(1)))?;
    }
}
