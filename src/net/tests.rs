//! What takes minutes, on the test bench's clock. The test does the task's work.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use smoltcp::iface::SocketSet;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Shared, Stack, State, TcpListener, TcpStream, UdpSocket, User};
use crate::Interface;
use crate::testing::{Subnet, TestPort};

struct Bench {
    subnet: Subnet,
    port: TestPort,
    client: Stack,
    server: Stack,
}

impl Bench {
    fn new() -> Self {
        let subnet = Subnet::new();
        let node = |host| {
            let port = subnet.add_port();
            let mut interface = Interface::open(&port.device()).unwrap();
            interface.add_address([192, 0, 2, host], 24).unwrap();
            (port, Stack(Arc::new(User(Shared(Arc::new(Mutex::new(State::new(interface, 0))))))))
        };
        let ((port, client), (_, server)) = (node(1), node(2));
        Self { subnet, port, client, server }
    }

    /// The future's result, unless it takes longer.
    fn within<T>(&self, seconds: u64, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, mut context) = (pin!(future), Context::from_waker(Waker::noop()));
        let turn = || {
            self.client.lock().turn();
            self.server.lock().turn();
            match future.as_mut().poll(&mut context) {
                Poll::Ready(result) => Err(result),
                Poll::Pending => Ok(()),
            }
        };
        self.subnet.run(Duration::from_secs(seconds), turn).err()
    }

    fn idle(&self, seconds: u64) {
        self.within(seconds, std::future::pending::<()>());
    }

    fn connect(&self) -> (TcpStream, TcpStream) {
        let both = async {
            let listener = TcpListener::bind(&self.server, "0.0.0.0:7").await.unwrap();
            let stream = TcpStream::connect(&self.client, "192.0.2.2:7").await.unwrap();
            (stream, listener.accept().await.unwrap().0)
        };
        self.within(5, both).unwrap()
    }
}

#[test]
fn a_slow_reader_gets_all_that_came_before_the_end() {
    let (bench, mut received) = (Bench::new(), Vec::new());
    let (mut near, mut far) = bench.connect();
    bench.within(1, near.shutdown()).unwrap().unwrap();
    bench.idle(1);
    bench.within(1, far.write_all(&[7; 9000])).unwrap().unwrap();
    drop(far);
    bench.idle(15);
    bench.within(1, near.read_to_end(&mut received)).unwrap().unwrap();
    assert_eq!(received, [7; 9000]);
}

#[test]
fn nothing_waits_for_ever_without_carrier() {
    let bench = Bench::new();
    let (near, _far) = bench.connect();
    bench.port.pull_cable();
    bench.idle(1);
    drop(near);
    let connect = || TcpStream::connect(&bench.client, "192.0.2.2:7");
    let (one, other) = bench.within(121, async { tokio::join!(connect(), connect()) }).unwrap();
    assert_eq!([one, other].map(|it| it.unwrap_err().kind()), [ErrorKind::TimedOut; 2]);
    assert!(bench.within(1, bench.client.drain()).is_some());
}

#[test]
fn a_peer_that_never_reads_does_not_keep_a_dropped_stream() {
    let bench = Bench::new();
    bench.server.set_buffer_size(4096);
    let (mut near, _far) = bench.connect();
    bench.within(1, near.write_all(&[7; 9000])).unwrap().unwrap();
    drop(near);
    assert!(bench.within(110, bench.client.drain()).is_none());
    assert!(bench.within(15, bench.client.drain()).is_some());
}

#[test]
fn an_empty_datagram_outlives_its_socket() {
    let bench = Bench::new();
    bench.idle(1);
    let exchange = async {
        let receiver = UdpSocket::bind(&bench.server, "0.0.0.0:9").await?;
        UdpSocket::bind(&bench.client, "0.0.0.0:0").await?.send_to(b"", "192.0.2.2:9").await?;
        receiver.recv(&mut [0; 1]).await
    };
    assert_eq!(bench.within(5, exchange).unwrap().unwrap(), 0);
}

#[test]
fn a_new_socket_hears_the_port_of_one_that_is_still_sending() {
    for address in ["0.0.0.0:9", "192.0.2.2:9"] {
        let bench = Bench::new();
        bench.idle(1);
        let exchange = async {
            let client = UdpSocket::bind(&bench.client, "0.0.0.0:8").await?;
            UdpSocket::bind(&bench.server, "0.0.0.0:9").await?.send_to(b"", "192.0.2.1:8").await?;
            let new = UdpSocket::bind(&bench.server, address).await?;
            client.send_to(b"new", "192.0.2.2:9").await?;
            tokio::try_join!(client.recv(&mut []), async { new.recv(&mut [0; 9]).await })
        };
        assert_eq!(bench.within(3, exchange).unwrap().unwrap(), (0, 3));
    }
}

#[test]
fn a_drain_waits_a_while_for_a_datagram_that_the_link_holds() {
    let bench = Bench::new();
    bench.idle(1);
    bench.subnet.stop_manager();
    let send = async {
        UdpSocket::bind(&bench.client, "0.0.0.0:0").await?.send_to(b"x", "239.1.1.1:9").await
    };
    bench.within(1, send).unwrap().unwrap();
    assert!(bench.within(2, bench.client.drain()).is_none());
    assert!(bench.within(4, bench.client.drain()).is_some());
}

#[test]
fn a_request_waits_in_the_backlog_after_its_sender_has_forgotten_it() {
    let (bench, mut received) = (Bench::new(), Vec::new());
    let listener = bench.within(1, TcpListener::bind(&bench.server, "0.0.0.0:7")).unwrap().unwrap();
    let mut near =
        bench.within(5, TcpStream::connect(&bench.client, "192.0.2.2:7")).unwrap().unwrap();
    bench.within(1, near.write_all(b"late")).unwrap().unwrap();
    bench.idle(1);
    drop(near);
    bench.idle(1);
    bench.client.lock().remains = Default::default();
    bench.client.lock().sockets = SocketSet::new(Vec::new());
    bench.idle(200);
    let (mut stream, _) = bench.within(1, listener.accept()).unwrap().unwrap();
    bench.idle(1);
    bench.within(1, stream.read_to_end(&mut received)).unwrap().unwrap();
    assert_eq!(received, b"late");
}

#[test]
fn the_last_segment_is_acknowledged_before_its_stream_goes() {
    let (bench, mut received) = (Bench::new(), Vec::new());
    let (mut near, mut far) = bench.connect();
    bench.within(1, near.shutdown()).unwrap().unwrap();
    bench.idle(1);
    let exchange = async {
        far.write_all(b"answer").await.unwrap();
        drop(far);
        near.read_to_end(&mut received).await.unwrap();
        drop(near);
        bench.client.drain().await;
    };
    bench.within(1, exchange).unwrap();
    bench.port.pull_cable();
    assert!(bench.within(1, bench.server.drain()).is_some());
}

#[test]
fn a_datagram_is_refused_while_there_is_no_address_to_send_it_from() {
    let bench = Bench::new();
    bench.client.with_interface(|it| it.remove_address([192, 0, 2, 1]));
    let send = async {
        UdpSocket::bind(&bench.client, "0.0.0.0:0").await?.send_to(b"x", "192.0.2.2:9").await
    };
    assert_eq!(bench.within(1, send).unwrap().unwrap_err().kind(), ErrorKind::AddrNotAvailable);
}
