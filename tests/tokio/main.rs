//! `ipoib::net`. The expected errors are those that `tokio::net` gives on Linux.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use ipoib::net::{Stack, TcpListener, TcpStream, UdpSocket};
use ipoib::netstack::DropReason;
use ipoib::{DeviceName, Interface};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// The second is the server, at 192.0.2.2 and 2001:db8::2.
fn pair() -> [Stack; 2] {
    let fabric = DeviceName::private_fabric().unwrap();
    [1, 2].map(|host| {
        let mut interface = Interface::open(&fabric).unwrap();
        interface.add_address([192, 0, 2, host], 24).unwrap();
        interface.add_address([0x2001, 0xdb8, 0, 0, 0, 0, 0, u16::from(host)], 64).unwrap();
        Stack::new(interface).unwrap()
    })
}

/// A lost wake-up would otherwise hang the suite.
async fn soon<T>(test: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(60), test).await.expect("it never ended")
}

fn pattern(len: usize, salt: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + salt) % 251) as u8).collect()
}

async fn echo(listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        let (mut reader, mut writer) = tokio::io::split(stream);
        tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn many_clients_at_once_get_their_own_bytes_back() {
    let [client, server] = pair();
    tokio::spawn(echo(TcpListener::bind(&server, "[::]:7").await.unwrap()));
    let talk = |number: usize| {
        let client = client.clone();
        async move {
            let to = ["192.0.2.2:7", "[2001:db8::2]:7"][number % 2];
            let stream = TcpStream::connect(&client, to).await.unwrap();
            assert_eq!(stream.peer_addr().unwrap().to_string(), to);
            let (mut reader, mut writer) = tokio::io::split(stream);
            let (sent, mut received) =
                (pattern([2 << 20, 9000][number.min(1)], number), Vec::new());
            let send = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
            tokio::try_join!(send, reader.read_to_end(&mut received)).unwrap();
            assert!(received == sent);
        }
    };
    soon((0..50).map(talk).collect::<JoinSet<_>>().join_all()).await;
}

#[tokio::test]
async fn a_full_backlog_is_counted_and_the_client_gets_in_later() {
    let [client, server] = pair();
    let listener = TcpListener::bind_with_backlog(&server, "0.0.0.0:7", 2).await.unwrap();
    let connect =
        |stack: Stack| async move { TcpStream::connect(&stack, "192.0.2.2:7").await.unwrap() };
    let clients: JoinSet<_> = (0..3).map(|_| connect(client.clone())).collect();
    let refused =
        |it: &mut Interface| it.link().unwrap().counters().dropped(DropReason::BacklogFull);
    soon(async {
        while server.with_interface(refused) == 0 {
            sleep(Duration::from_millis(10)).await;
        }
        let accepted = [listener.accept().await, listener.accept().await, listener.accept().await];
        let mut peers = accepted.each_ref().map(|it| it.as_ref().unwrap().1).to_vec();
        let mut ends: Vec<_> =
            clients.join_all().await.iter().map(|it| it.local_addr().unwrap()).collect();
        peers.sort();
        ends.sort();
        assert_eq!(peers, ends);
    })
    .await;
}

#[tokio::test]
async fn errors_have_the_usual_kinds() {
    let [client, server] = pair();
    let listener = TcpListener::bind(&server, "192.0.2.2:7").await.unwrap();
    let bind = async |address| TcpListener::bind(&server, address).await.unwrap_err().kind();
    assert_eq!(bind("0.0.0.0:7").await, ErrorKind::AddrInUse);
    assert_eq!(bind("192.0.2.9:8").await, ErrorKind::AddrNotAvailable);
    for [first, second] in [["192.0.2.2:5", "239.1.1.1:5"], ["239.1.1.1:6", "192.0.2.2:6"]] {
        let _first = UdpSocket::bind(&server, first).await.unwrap();
        let refusal = UdpSocket::bind(&server, second).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::AddrInUse);
    }
    let connect = async |to| soon(TcpStream::connect(&client, to)).await;
    assert_eq!(connect("192.0.2.2:8").await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert!(connect("224.0.0.1:8").await.is_err() && connect("0.0.0.0:8").await.is_err());

    let mut stream = connect("192.0.2.2:7").await.unwrap();
    stream.write_all(b"unread").await.unwrap();
    let (mut accepted, _) = listener.accept().await.unwrap();
    soon(accepted.read_u8()).await.unwrap();
    drop(accepted);
    assert_eq!(soon(stream.read_u8()).await.unwrap_err().kind(), ErrorKind::ConnectionReset);

    let mut stream = connect("192.0.2.2:7").await.unwrap();
    stream.shutdown().await.unwrap();
    assert_eq!(stream.write_u8(1).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    drop(listener);
    TcpListener::bind(&server, "0.0.0.0:7").await.unwrap();
}

#[tokio::test]
async fn what_was_written_outlives_the_stream_and_the_stack() {
    let ([client, server], sent) = (pair(), pattern(200_000, 0));
    let listener = TcpListener::bind(&server, "0.0.0.0:0").await.unwrap();
    let to = ("192.0.2.2", listener.local_addr().unwrap().port());
    soon(TcpStream::connect(&client, to)).await.unwrap().write_all(&sent).await.unwrap();
    UdpSocket::bind(&client, "0.0.0.0:0")
        .await
        .unwrap()
        .send_to(b"last", "192.0.2.2:9")
        .await
        .unwrap();
    let (socket, mut received) = (UdpSocket::bind(&server, "0.0.0.0:9").await.unwrap(), Vec::new());
    soon(client.drain()).await;
    drop(client);
    soon(listener.accept().await.unwrap().0.read_to_end(&mut received)).await.unwrap();
    assert!(received == sent);
    assert_eq!(soon(socket.recv(&mut [0; 9])).await.unwrap(), 4);
}

#[tokio::test]
async fn datagrams_of_any_size_reach_tasks_that_share_a_socket() {
    let [client, server] = pair();
    let socket = Arc::new(UdpSocket::bind(&server, "0.0.0.0:7").await.unwrap());
    for socket in [socket.clone(), socket] {
        tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok((len, sender)) = socket.recv_from(&mut buffer).await {
                socket.send_to(&buffer[..len], sender).await.unwrap();
            }
        });
    }
    let (socket, mut buffer) =
        (UdpSocket::bind(&client, "0.0.0.0:0").await.unwrap(), vec![0; 1 << 16]);
    assert_eq!(socket.send(b"").await.unwrap_err().kind(), ErrorKind::NotConnected);
    for to in ["192.0.2.2:7", "[2001:db8::2]:7"] {
        socket.connect(to).await.unwrap();
        for sent in [0, 1, 3000, 65_487].map(|len| pattern(len, len)) {
            socket.send(&sent).await.unwrap();
            let len = soon(socket.recv(&mut buffer)).await.unwrap();
            assert!(buffer[..len] == sent, "{to}: {len} of {}", sent.len());
        }
    }
    assert_eq!(socket.send(&buffer).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn sockets_fail_once_the_stacks_runtime_has_gone() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let socket =
        runtime().block_on(async { UdpSocket::bind(&pair()[0], "0.0.0.0:7").await.unwrap() });
    let error = runtime().block_on(async { soon(socket.recv(&mut [])).await }).unwrap_err();
    assert!(error.to_string().contains("has shut down"), "{error}");
}
