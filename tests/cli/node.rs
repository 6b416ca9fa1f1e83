//! A network namespace with `ipoib up` in it, on the sandbox's software fabric.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::process::Command;

use rustix::process::Signal;
use rustix::thread::move_into_link_name_space;
use serde_json::Value;

use crate::process::{Background, command, run, succeeds, wait_until};

#[derive(Clone, Copy)]
pub struct Host(u8);

impl Host {
    pub fn new(number: u8) -> Self {
        run(&format!("ip netns add host{number}"));
        run(&format!("ip -n host{number} link set lo up"));
        Self(number)
    }

    pub fn number(self) -> u8 {
        self.0
    }

    pub fn ipv4(self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, self.0)
    }

    pub fn ipv6(self) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, self.0.into())
    }

    pub fn addresses(self) -> [IpAddr; 2] {
        [self.ipv4().into(), self.ipv6().into()]
    }

    /// The command line that runs `line` here.
    pub fn here(self, line: &str) -> String {
        format!("ip netns exec host{} {line}", self.0)
    }

    #[track_caller]
    pub fn run(self, line: &str) -> String {
        run(&self.here(line))
    }

    pub fn command(self, line: &str) -> Command {
        command(&self.here(line))
    }

    /// Sockets that `work` opens belong to this host for good.
    pub fn within<T: Send>(self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/run/netns/host{}", self.0)).unwrap();
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                move_into_link_name_space(namespace.as_fd(), None).unwrap();
                work()
            });
            thread.join().unwrap()
        })
    }

    /// Starts the driver with this host's two addresses, and waits for carrier.
    #[track_caller]
    pub fn up(self, options: &str) -> Background {
        self.up_bare(&format!(
            "--address {}/24 --address {}/64 {options}",
            self.ipv4(),
            self.ipv6()
        ))
    }

    #[track_caller]
    pub fn up_bare(self, options: &str) -> Background {
        let guid = format!("0x0002c903000000{:02x}", self.0);
        let device = if options.contains("--device") { "" } else { "--device soft" };
        let line = format!("ipoib up {device} --guid {guid} {options}");
        let mut driver = Background::start(self.command(&line));
        wait_until("the link is up", || {
            assert!(!driver.has_ended(), "the driver has ended");
            succeeds(&self.here("ipoib status")) && self.link()["operstate"] == "UP"
        });
        driver
    }

    #[track_caller]
    pub fn status(self) -> Value {
        serde_json::from_str(&self.run("ipoib status --json")).unwrap()
    }

    #[track_caller]
    pub fn dropped(self, reason: &str) -> u64 {
        self.status()["drops"][reason].as_u64().unwrap()
    }

    /// What the kernel says of ib0.
    #[track_caller]
    pub fn link(self) -> Value {
        serde_json::from_str::<Value>(&self.run("ip -json -details -stats link show ib0")).unwrap()
            [0]
        .take()
    }

    /// One echo request, which must be answered.
    #[track_caller]
    pub fn ping(self, to: impl Into<IpAddr>, options: &str) {
        self.run(&format!("ping -n -c 1 -W 20 {options} {}", to.into()));
    }

    #[track_caller]
    pub fn wait_to_reach(self, to: impl Into<IpAddr>) {
        let line = self.here(&format!("ping -n -c 1 -W 0.3 {}", to.into()));
        wait_until(&line, || succeeds(&line));
    }

    /// A wrong neighbour entry then stays wrong, unless a driver mends it.
    pub fn never_doubt_neighbours(self, interface: &str) {
        for family in ["ipv4", "ipv6"] {
            let path = format!("/proc/sys/net/{family}/neigh/{interface}/delay_first_probe_time");
            self.within(|| std::fs::write(path, "600").unwrap());
        }
    }

    pub fn add_bridge(self) {
        self.run(&format!("ip link add br0 up address 02:00:00:00:00:{:02x} type bridge", self.0));
    }

    /// Gives `guest` an eth0 on this host's bridge, with its two addresses.
    pub fn plug_in(self, guest: Self) {
        let Self(number) = guest;
        self.run(&format!(
            "ip link add port{number} up master br0 type veth peer name eth0 netns host{number} \
             address 52:54:00:00:00:{number:02x}"
        ));
        guest.run("ip link set eth0 up");
        guest.run(&format!("ip address add {}/24 dev eth0", guest.ipv4()));
        guest.run(&format!("ip address add {}/64 dev eth0 nodad", guest.ipv6()));
    }
}

/// Ends a driver as a service manager would.
#[track_caller]
pub fn stop(mut driver: Background) -> String {
    driver.signal(Signal::TERM);
    assert_eq!(driver.wait().code(), Some(0));
    driver.log()
}
