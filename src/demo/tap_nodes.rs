//! Demo nodes that are real TAP interfaces, each with the kernel's stack in a namespace of its own.
//!
//! A network namespace belongs to a thread, so one process can hold both.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, ensure};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, eth};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;

use super::nodes::{CAST, Identity, Nodes, PATIENCE, Role, Stage, is_arp_request};
use super::ping;
use crate::daemon::Tap;
use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::event_loop::EventLoop;
use crate::daemon::process::systemd::Supervisor;
use crate::daemon::settings::Settings;
use crate::port::DeviceName;
use crate::runtime::Runtime;

struct TapNodes {
    nodes: [Node; 2],
    /// In the second node's namespace. The calling thread is in the first's.
    listener: TcpListener,
    /// Hears the first node's frames.
    sniffer: OwnedFd,
}

struct Node {
    mailbox: &'static Mailbox,
    /// The driver is in this thread while it runs, and in `stopped` afterwards.
    thread: Option<JoinHandle<anyhow::Result<EventLoop>>>,
    stopped: Option<EventLoop>,
}

/// Must be called while the process has one thread, which it moves to a new network namespace.
pub fn start(fabric: &DeviceName) -> anyhow::Result<Stage> {
    let tun = fs::File::options().read(true).write(true).open("/dev/net/tun");
    tun.context("cannot open /dev/net/tun")?;
    enter_network_namespace()
        .or_else(|_| enter_user_namespace().and_then(|()| enter_network_namespace()))
        .context("cannot create a user namespace with a network of its own")?;
    let (second, second_identity) = Node::start(&CAST[1], fabric)?;
    let listener = TcpListener::bind((CAST[1].ipv4, 0))?;

    enter_network_namespace()?;
    let (first, first_identity) = Node::start(&CAST[0], fabric)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let sniffer = net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, Some(eth::ALL))
        .context("cannot open a packet socket")?;
    Ok(Stage {
        kind: "each a TAP interface with Linux's own stack, in a private network namespace",
        identities: [first_identity, second_identity],
        nodes: Box::new(TapNodes { nodes: [first, second], listener, sniffer }),
    })
}

fn enter_network_namespace() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?)
}

/// We stay the same user, but have every capability over namespaces made from now on.
fn enter_user_namespace() -> io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

impl Node {
    /// Runs what `ipoib up` runs, on a thread in the caller's namespace.
    fn start(role: &Role, fabric: &DeviceName) -> anyhow::Result<(Self, Identity)> {
        let address = role.addresses().into();
        let settings = Settings { address, ..Settings::default() };
        let mailbox = Mailbox::create()?;
        let runtime = Runtime::open(fabric, settings.port_options(), settings.link_config())?;
        let tap = Tap::create(&settings, runtime.mac(), runtime.mtu(), None, None, None)?;
        let interface = tap.interface();
        let mut driver = EventLoop::new(&settings, tap, runtime, mailbox, Supervisor::default());
        driver.wait_for_joins()?;

        let identity = Identity::of(driver.runtime())?;
        let thread = thread::Builder::new().spawn(move || driver.run().map(|_| driver))?;
        let node = Self { mailbox, thread: Some(thread), stopped: None };
        // Until the kernel has seen the carrier, it would drop the ARP request that the story shows.
        let deadline = Instant::now() + PATIENCE;
        while !interface.describe()?.is_some_and(|it| it.is_running) {
            ensure!(Instant::now() < deadline, "the driver did not start");
            thread::sleep(Duration::from_millis(1));
        }
        Ok((node, identity))
    }

    fn stop(&mut self) -> anyhow::Result<&mut Runtime> {
        self.mailbox.stop();
        let ended = self.thread.take().and_then(|thread| thread.join().ok());
        Ok(self.stopped.insert(ended.context("a node's thread panicked")??).runtime())
    }
}

/// A thread that ran on after a failure would keep the fabric's directory from being removed.
impl Drop for Node {
    fn drop(&mut self) {
        drop(self.stop());
    }
}

impl Nodes for TapNodes {
    fn ping(&mut self, to: IpAddr, payload_len: usize) -> anyhow::Result<Duration> {
        ping::ping(to, payload_len, PATIENCE)
    }

    fn arp_frame(&mut self) -> anyhow::Result<Vec<u8>> {
        let mut buffer = [0; 128];
        loop {
            let (len, _) = net::recv(&self.sniffer, &mut buffer, RecvFlags::empty())
                .context("the interface saw no ARP request")?;
            if is_arp_request(&buffer[..len]) {
                return Ok(buffer[..len].into());
            }
        }
    }

    fn transfer(&mut self, data: &[u8]) -> anyhow::Result<Vec<u8>> {
        let mut sender = TcpStream::connect_timeout(&self.listener.local_addr()?, PATIENCE)?;
        let (mut receiver, _) = self.listener.accept()?;
        sender.set_write_timeout(Some(PATIENCE))?;
        receiver.set_read_timeout(Some(PATIENCE))?;
        thread::scope(|scope| {
            // If sending fails, the receiver runs out of patience and says so.
            scope.spawn(|| sender.write_all(data).and_then(|()| sender.shutdown(Shutdown::Write)));
            let mut arrived = Vec::with_capacity(data.len() + 1);
            receiver.read_to_end(&mut arrived)?;
            Ok(arrived)
        })
    }

    fn stop(&mut self) -> anyhow::Result<[&mut Runtime; 2]> {
        let [first, second] = self.nodes.each_mut().map(Node::stop);
        Ok([first?, second?])
    }
}
