//! Demo nodes for where there is no TAP: two smoltcp stacks that take turns on one thread.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use smoltcp::iface::SocketSet;
use smoltcp::phy::{Device, Loopback, Medium, RxToken};
use smoltcp::socket::{icmp, tcp};
use smoltcp::wire::IpCidr;

use super::nodes::{CAST, GONE, Identity, Nodes, PATIENCE, Role, Stage, is_arp_request};
use super::ping::Echo;
use crate::interface::Interface;
use crate::port::DeviceName;
use crate::runtime::Runtime;

const TCP_PORT: u16 = 9;
const TCP_BUFFER_LEN: usize = 256 << 10;
/// smoltcp looks for at most one neighbour in this time.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);

struct SmoltcpNodes {
    nodes: [Node; 2],
    arp_frame: Option<Vec<u8>>,
    /// The address that was pinged last, and when it first answered.
    neighbour: Option<(IpAddr, Instant)>,
}

struct Node {
    interface: Interface,
    sockets: SocketSet<'static>,
}

impl Node {
    fn open(role: &Role, fabric: &DeviceName) -> anyhow::Result<Self> {
        let mut interface = Interface::open(fabric)?;
        // Only the stack is told. The link would announce them, and then no ARP request is needed.
        let own = role.addresses().map(|cidr| IpCidr::new(cidr.addr().into(), cidr.prefix_len()));
        interface.parts().1.update_ip_addrs(|addresses| addresses.extend(own));
        Ok(Self { interface, sockets: SocketSet::new(Vec::new()) })
    }
}

pub fn start(fabric: &DeviceName) -> anyhow::Result<Stage> {
    let mut nodes = [Node::open(&CAST[0], fabric)?, Node::open(&CAST[1], fabric)?];
    run_until(&mut nodes, |nodes| {
        Ok(nodes.iter().all(|node| node.interface.state().is_up()).then_some(()))
    })
    .context("the links did not come up")?;
    let [first, second] = nodes.each_mut().map(|node| node.interface.parts().0);
    Ok(Stage {
        kind: "each a smoltcp stack inside this process",
        identities: [Identity::of(first)?, Identity::of(second)?],
        nodes: Box::new(SmoltcpNodes { nodes, arp_frame: None, neighbour: None }),
    })
}

/// Polls both nodes until `step` gives something.
fn run_until<T>(
    nodes: &mut [Node; 2],
    mut step: impl FnMut(&mut [Node; 2]) -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    let give_up = Instant::now() + PATIENCE;
    while Instant::now() < give_up {
        for node in nodes.iter_mut() {
            node.interface.poll(&mut node.sockets)?;
        }
        if let Some(result) = step(nodes)? {
            return Ok(result);
        }
        let deadlines = nodes.iter_mut().filter_map(|node| node.interface.arm(&node.sockets));
        let timeout = deadlines.fold(give_up, Instant::min).duration_since(Instant::now());
        let [first, second] = nodes;
        let second = PollFd::new(&second.interface, PollFlags::IN);
        first.interface.parts().0.sleep([second], Some(timeout))?;
    }
    bail!("it took more than {} s", PATIENCE.as_secs())
}

impl Nodes for SmoltcpNodes {
    fn ping(&mut self, to: IpAddr, payload_len: usize) -> anyhow::Result<Duration> {
        // Sit out smoltcp's pause between neighbours now, so that it is not timed as a round trip.
        if let Some((_, found)) = self.neighbour.take_if(|&mut (known, _)| known != to) {
            std::thread::sleep(DISCOVERY_INTERVAL.saturating_sub(found.elapsed()));
        }
        let echo = Echo::new(to, payload_len);
        let buffer = || {
            icmp::PacketBuffer::new([icmp::PacketMetadata::EMPTY].to_vec(), echo.request.clone())
        };
        let mut socket = icmp::Socket::new(buffer(), buffer());
        socket.bind(icmp::Endpoint::Ident(Echo::ID))?;
        socket.send_slice(&echo.request, to.into())?;
        let Node { interface, sockets } = &mut self.nodes[0];
        let handle = sockets.add(socket);

        let start = Instant::now();
        // The first frames reach the link by way of a queue, where the ARP request can be seen.
        let (runtime, stack) = interface.parts();
        let (now, mut queue) = (runtime.now(), Loopback::new(Medium::Ethernet));
        stack.poll_egress(now, &mut queue, sockets);
        while let Some((token, _)) = queue.receive(now) {
            let frame = token.consume(<[u8]>::to_vec);
            runtime.link_mut().context(GONE)?.send(&frame)?;
            if is_arp_request(&frame) {
                self.arp_frame = Some(frame);
            }
        }
        let time = run_until(&mut self.nodes, |[first, _]| {
            let reply = first.sockets.get_mut::<icmp::Socket>(handle).recv();
            Ok(reply.is_ok_and(|(reply, _)| echo.is_answered_by(reply)).then(|| start.elapsed()))
        })?;
        self.nodes[0].sockets.remove(handle);
        self.neighbour.get_or_insert((to, Instant::now()));
        Ok(time)
    }

    fn arp_frame(&mut self) -> anyhow::Result<Vec<u8>> {
        self.arp_frame.take().context("smoltcp wrote no ARP request")
    }

    fn transfer(&mut self, data: &[u8]) -> anyhow::Result<Vec<u8>> {
        let buffer = || tcp::SocketBuffer::new(vec![0; TCP_BUFFER_LEN]);
        let [mut sender, mut receiver] = [(); 2].map(|()| tcp::Socket::new(buffer(), buffer()));
        let [first, second] = &mut self.nodes;
        receiver.listen(TCP_PORT)?;
        sender.connect(first.interface.context(), (CAST[1].ipv4, TCP_PORT), TCP_PORT)?;
        let (sender, receiver) = (first.sockets.add(sender), second.sockets.add(receiver));

        let (mut rest, mut arrived) = (data, Vec::with_capacity(data.len()));
        while arrived.len() < data.len() {
            run_until(&mut self.nodes, |[first, second]| {
                let sender = first.sockets.get_mut::<tcp::Socket>(sender);
                ensure!(sender.is_open(), "the connection was reset");
                if sender.can_send() {
                    rest = &rest[sender.send_slice(rest)?..];
                }
                let receiver = second.sockets.get_mut::<tcp::Socket>(receiver);
                let taken = receiver.can_recv().then(|| {
                    receiver.recv(|bytes| (bytes.len(), arrived.extend_from_slice(bytes)))
                });
                Ok(taken.transpose()?)
            })?;
        }
        Ok(arrived)
    }

    fn stop(&mut self) -> anyhow::Result<[&mut Runtime; 2]> {
        Ok(self.nodes.each_mut().map(|node| node.interface.parts().0))
    }
}
