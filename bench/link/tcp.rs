//! One TCP stream from smoltcp to smoltcp in a second process. Each sleeps when it has no work.

use std::time::{Duration, Instant};

use ipoib::Interface;
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::wire::IpAddress;

use crate::{RUN_TIME, spawn_peer};

const PORT: u16 = 5299;
pub const BUFFER_LEN: usize = 1 << 20;
const TURN: Option<Duration> = Some(Duration::from_millis(10));

fn open(fabric: &str, host: u8) -> (Interface, SocketSet<'static>, SocketHandle) {
    let device = fabric.parse().expect("a device name");
    let mut interface = Interface::open(&device).expect("the software fabric");
    interface.add_address([10, 0, 0, host], 24).expect("room for an address");
    let buffer = || SocketBuffer::new(vec![0; BUFFER_LEN]);
    let mut sockets = SocketSet::new(Vec::new());
    let handle = sockets.add(Socket::new(buffer(), buffer()));
    (interface, sockets, handle)
}

pub fn receive(fabric: &str) {
    let (mut interface, mut sockets, handle) = open(fabric, 2);
    sockets.get_mut::<Socket>(handle).listen(PORT).expect("a new socket");
    let mut sender = spawn_peer("tcp-sender", fabric);
    let (mut start, mut bytes) = (None::<Instant>, 0);
    while start.is_none_or(|start| start.elapsed() < RUN_TIME) {
        interface.poll(&mut sockets).expect("a working link");
        let socket = sockets.get_mut::<Socket>(handle);
        while socket.can_recv() {
            start.get_or_insert_with(Instant::now);
            bytes += socket.recv(|data| (data.len(), data.len())).expect("an open socket");
        }
        assert!(
            start.is_some() || sender.try_wait().is_ok_and(|status| status.is_none()),
            "the sender has ended"
        );
        interface.wait(&sockets, TURN).expect("a descriptor to wait on");
    }
    let seconds = start.map_or(f64::NAN, |start| start.elapsed().as_secs_f64());
    println!("tcp_gbps={:.2}", bytes as f64 * 8.0 / seconds / 1e9);
    sender.kill().and_then(|()| sender.wait()).expect("the sender's end");
}

/// Sends the socket's buffer as it is, so that the figure is the stack's and the link's alone.
pub fn send(fabric: &str) {
    let ((mut interface, mut sockets, handle), start) = (open(fabric, 1), Instant::now());
    let receiver = (IpAddress::v4(10, 0, 0, 2), PORT);
    sockets
        .get_mut::<Socket>(handle)
        .connect(interface.context(), receiver, PORT)
        .expect("a new socket");
    while start.elapsed() < 5 * RUN_TIME {
        interface.poll(&mut sockets).expect("a working link");
        let socket = sockets.get_mut::<Socket>(handle);
        while socket.can_send() {
            socket.send(|room| (room.len(), ())).expect("an open socket");
        }
        interface.wait(&sockets, TURN).expect("a descriptor to wait on");
    }
}
