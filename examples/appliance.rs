//! An appliance with a status page on TCP port 80.
//!
//! With no arguments it serves the page to a second node on a private software fabric, prints it
//! and exits. With `--device DEV[:PORT]` it gets an address by DHCP and serves until it is stopped.

use std::error::Error;
use std::fmt::Write;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ipoib::smoltcp::iface::{SocketHandle, SocketSet};
use ipoib::smoltcp::socket::{dhcpv4, tcp};
use ipoib::smoltcp::wire::IpCidr;
use ipoib::{DeviceName, Interface};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const HTTP_PORT: u16 = 80;
/// smoltcp has no backlog: each listening socket takes one connection.
const CONNECTIONS: usize = 8;
const BUFFER_LEN: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(20);

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => serve_and_fetch(),
        ["--device", device] => serve_with_dhcp(device),
        _ => {
            eprintln!("usage: appliance [--device DEV[:PORT] | --device soft[:NAME]]");
            return ExitCode::from(2);
        }
    };
    result
        .inspect_err(|error| eprintln!("appliance: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn serve_with_dhcp(device: &str) -> Result<()> {
    let mut appliance = Appliance::new(Interface::open(&device.parse()?)?);
    let dhcp = appliance.sockets.add(dhcpv4::Socket::new());
    let (mut state, mut addresses) = (None, Vec::<IpCidr>::new());
    loop {
        appliance.serve()?;
        let Appliance { interface, sockets, .. } = &mut appliance;
        if let Some(event) = sockets.get_mut::<dhcpv4::Socket>(dhcp).poll() {
            interface.apply_dhcp(&event)?;
        }
        if state.as_ref() != Some(interface.state()) {
            println!("link {}", state.insert(interface.state().clone()));
        }
        if addresses != interface.addresses() {
            let new = interface.addresses().iter().filter(|address| !addresses.contains(address));
            new.for_each(|address| println!("address {address}"));
            addresses = interface.addresses().to_vec();
        }
        interface.wait(sockets, None)?;
    }
}

fn serve_and_fetch() -> Result<()> {
    let (server_ip, client_ip) = (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2));
    let fabric = DeviceName::private_fabric()?;
    let (mut server, mut client) = (Interface::open(&fabric)?, Interface::open(&fabric)?);
    server.add_address(server_ip, 24)?;
    client.add_address(client_ip, 24)?;

    let is_done = AtomicBool::new(false);
    let response = thread::scope(|scope| {
        let serving = scope.spawn(|| -> Result<()> {
            let mut appliance = Appliance::new(server);
            while !is_done.load(Ordering::Relaxed) {
                appliance.serve()?;
                appliance.interface.wait(&appliance.sockets, Some(Duration::from_millis(50)))?;
            }
            Ok(())
        });
        let response = fetch(&mut client, server_ip);
        is_done.store(true, Ordering::Relaxed);
        serving.join().expect("the server does not panic").and(response)
    })?;
    match response.split_once("\r\n\r\n") {
        Some((head, page)) if head.starts_with("HTTP/1.0 200") => {
            print!("{client_ip} fetched http://{server_ip}/\n\n{page}");
            Ok(())
        }
        _ => Err(format!("the server answered {response:?}").into()),
    }
}

struct Appliance {
    interface: Interface,
    sockets: SocketSet<'static>,
    connections: [SocketHandle; CONNECTIONS],
    started: Instant,
}

impl Appliance {
    fn new(interface: Interface) -> Self {
        let mut sockets = SocketSet::new(Vec::new());
        let connections = std::array::from_fn(|_| sockets.add(tcp_socket()));
        Self { interface, sockets, connections, started: Instant::now() }
    }

    /// Polls the interface, and answers each request that is complete.
    fn serve(&mut self) -> Result<()> {
        self.interface.poll(&mut self.sockets)?;
        for handle in self.connections {
            let socket = self.sockets.get_mut::<tcp::Socket>(handle);
            if !socket.is_open() {
                socket.listen(HTTP_PORT)?;
            }
            if !socket.may_send() {
                continue;
            }
            let mut request = [0; BUFFER_LEN];
            let len = socket.peek_slice(&mut request).unwrap_or(0);
            if request[..len].windows(4).any(|end| end == b"\r\n\r\n") {
                let page = status_page(&self.interface, self.started.elapsed())?;
                let head = "HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\nContent-Length";
                socket.send_slice(format!("{head}: {}\r\n\r\n{page}", page.len()).as_bytes())?;
                socket.close();
            } else if len == BUFFER_LEN || socket.state() == tcp::State::CloseWait {
                socket.abort();
            }
        }
        Ok(())
    }
}

fn status_page(interface: &Interface, uptime: Duration) -> Result<String> {
    let mut page = String::from("IPoIB appliance\n");
    writeln!(page, "uptime     {} s", uptime.as_secs())?;
    writeln!(page, "link       {}", interface.state())?;
    writeln!(page, "mtu        {}", interface.mtu())?;
    for address in interface.addresses() {
        writeln!(page, "address    {address}")?;
    }
    if let Some(link) = interface.link() {
        let (port, counters) = (link.port(), link.counters());
        writeln!(page, "port       {}, LID {}, GID {}", link.adapter().name(), port.lid, port.gid)?;
        writeln!(page, "peers      {}", link.peers().count())?;
        writeln!(page, "sent       {} packets", counters.sent_packets)?;
        writeln!(page, "received   {} packets", counters.received_packets)?;
        for (reason, count) in counters.drops().filter(|&(_, count)| count > 0) {
            writeln!(page, "dropped    {count} as {reason}")?;
        }
    }
    Ok(page)
}

fn fetch(interface: &mut Interface, server: Ipv4Addr) -> Result<String> {
    const LOCAL_PORT: u16 = 49152;
    let mut socket = tcp_socket();
    socket.connect(interface.context(), (server, HTTP_PORT), LOCAL_PORT)?;
    let mut sockets = SocketSet::new(Vec::new());
    let handle = sockets.add(socket);

    let (mut request, mut response) = (&b"GET / HTTP/1.0\r\n\r\n"[..], Vec::new());
    let give_up = Instant::now() + PATIENCE;
    while let Some(left) = give_up.checked_duration_since(Instant::now()) {
        interface.poll(&mut sockets)?;
        let socket = sockets.get_mut::<tcp::Socket>(handle);
        if socket.can_send() {
            request = &request[socket.send_slice(request)?..];
        }
        while socket.can_recv() {
            socket.recv(|bytes| (bytes.len(), response.extend_from_slice(bytes)))?;
        }
        if matches!(socket.state(), tcp::State::CloseWait | tcp::State::Closed) {
            return Ok(String::from_utf8(response)?);
        }
        interface.wait(&sockets, Some(left))?;
    }
    Err(format!("{server} did not answer; the link is {}", interface.state()).into())
}

/// A peer that vanishes does not hold it for ever.
fn tcp_socket() -> tcp::Socket<'static> {
    let buffer = || tcp::SocketBuffer::new(vec![0; BUFFER_LEN]);
    let mut socket = tcp::Socket::new(buffer(), buffer());
    socket.set_keep_alive(Some((PATIENCE / 4).into()));
    socket.set_timeout(Some(PATIENCE.into()));
    socket
}
