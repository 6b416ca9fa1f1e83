//! A link, the hosts behind it, and the loop and supervisor that a real program would have.

use std::collections::VecDeque;

use ipoib::soft::{Fabric, Faults, LocalPort, PortId, Random};
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::report::Probe;
use ipoib_netstack::{Config, Link, LinkState, MacAddress, SendError};
use smoltcp::time::{Duration, Instant};

use crate::cache::{Cached, Upkeep};
use crate::crew::Crew;
use crate::host::{Host, Note};

const RESTART_DELAY: Duration = Duration::from_millis(500);
/// Frames that wait for the link, as in a TAP's queue.
const BACKLOG: usize = 500;
const MOST_TURNS: usize = 5000;
const VLAN_TYPE: [u8; 2] = [0x81, 0x00];

pub struct Node {
    /// The present adapter, or the last one.
    pub id: PortId,
    /// Declared before the link, and so dropped first.
    crew: Option<Crew>,
    /// For a node with workers, how far they get in each step.
    pace: Option<Random>,
    pub link: Option<Link<Cached<LocalPort>>>,
    pub config: Config,
    pub hosts: Vec<Host>,
    /// Whether the link is told its own addresses, or has to learn them.
    pub knows_addresses: bool,
    /// What the next adapter starts with.
    pub next_faults: Faults,
    /// Whether there is a cache between the CPU and the adapter.
    pub upkeep: Upkeep,
    /// A hook that the next start leaves out, and that the present one has.
    pub omissions: (Option<&'static str>, Option<&'static str>),
    /// Whether this adapter was given a fault that may end its link.
    pub may_fail: bool,
    /// Whether its DMA path has been broken from the start, so that the probe must not pass.
    pub must_fail: bool,
    /// Whether its faults count as the link's protection errors.
    pub blames_link: bool,
    pub starts: u64,
    pub failures: u64,
    restart_at: Instant,
    backlog: VecDeque<Vec<u8>>,
}

impl Node {
    pub fn new(
        id: PortId,
        config: Config,
        hosts: Vec<Host>,
        knows_addresses: bool,
        pace: Option<Random>,
    ) -> Self {
        Self {
            id,
            crew: None,
            pace,
            link: None,
            config,
            hosts,
            knows_addresses,
            next_faults: Faults::default(),
            upkeep: Upkeep::Coherent,
            omissions: (None, None),
            may_fail: false,
            must_fail: false,
            blames_link: false,
            starts: 0,
            failures: 0,
            restart_at: Instant::ZERO,
            backlog: VecDeque::new(),
        }
    }

    pub fn stop(&mut self, fabric: &Fabric) {
        self.crew = None;
        self.link = None;
        self.backlog.clear();
        self.restart_at = fabric.now() + RESTART_DELAY;
        self.check_contract(fabric);
    }

    pub fn check_contract(&self, fabric: &Fabric) {
        let mut counters = fabric.counters(self.id);
        if self.blames_link {
            counters.protection_errors = 0;
        }
        assert!(counters.kept_contract() && counters.registrations <= 1, "{counters:?}");
    }

    fn start(&mut self, fabric: &Fabric) {
        let (port, faults) = (fabric.add_adapter(self.id), std::mem::take(&mut self.next_faults));
        self.id = port.id();
        fabric.set_faults(self.id, |present| *present = faults);
        let harmless = Faults {
            addressing: faults.addressing,
            no_inline: faults.no_inline,
            ..Faults::default()
        };
        self.omissions = (None, self.omissions.0.filter(|_| faults == harmless));
        let is_broken = faults != harmless || self.omissions.1.is_some();
        (self.may_fail, self.must_fail) = (is_broken, is_broken);
        let upkeep = self.omissions.1.map_or(self.upkeep, Upkeep::Without);
        // SAFETY: the fabric, and so the device, runs on this thread.
        #[allow(unsafe_code)]
        let port = unsafe { Cached::new(port, upkeep, self.starts as u32) };
        self.blames_link = faults.truncated_addresses || faults.unmapped_page.is_some();
        self.starts += 1;
        match Link::new(port, self.config.clone(), fabric.now()) {
            Ok(mut link) => {
                if self.knows_addresses {
                    self.hosts[0].addresses().into_iter().for_each(|ip| link.add_address(ip));
                }
                // SAFETY: `stop` is the only place that drops a link, and it drops the crew first.
                #[allow(unsafe_code)]
                let crew = self.pace.is_some().then(|| unsafe { Crew::new(&link) });
                (self.crew, self.link) = (crew, Some(link));
            }
            Err(error) => {
                let is_named = self.omissions.1.is_some_and(|hook| error.remedy().contains(hook));
                assert!(faults.cannot_register || is_named, "{error}");
                self.stop(fabric);
            }
        }
    }

    /// Lets the hosts speak. The link runs only if something would have woken it, so a wake-up
    /// that it forgot to ask for stalls it here too.
    pub fn step(&mut self, fabric: &Fabric, heard: &mut Vec<(u8, Note)>) {
        let now = fabric.now();
        if self.link.is_none() && now >= self.restart_at {
            self.start(fabric);
        }
        let mut has_frames = false;
        for host in &mut self.hosts {
            host.poll(now, heard);
            for mut frame in host.cable.outbound.drain(..) {
                if let Some(vlan) = host.vlan {
                    frame.splice(12..12, VLAN_TYPE.into_iter().chain(vlan.to_be_bytes()));
                }
                if self.link.is_some() && self.backlog.len() < BACKLOG {
                    self.backlog.push_back(frame);
                    has_frames = true;
                }
            }
        }
        let Some(link) = &mut self.link else { return };
        let is_due = |link: &Link<_>| link.deadline().is_some_and(|deadline| deadline <= now);
        let mut is_woken = has_frames || is_due(link) || fabric.has_work(self.id);
        for rounds_left in (0..=self.pace.as_mut().map_or(0, |pace| pace.below(40))).rev() {
            let sleeps = !is_woken
                || (0..MOST_TURNS).any(|_| {
                    let is_blocked =
                        turn(link, &mut self.crew, now, &mut self.backlog, &mut self.hosts);
                    link.arm(now) && !is_due(link) && (is_blocked || self.backlog.is_empty())
                });
            assert!(sleeps, "the link spins instead of sleeping: {}", link.state());
            let deliver = |frame: &[u8]| switch(frame, &mut self.hosts);
            let crew = self.crew.as_mut().filter(|_| rounds_left > 0);
            is_woken = crew.is_some_and(|crew| crew.work(&mut self.backlog, deliver));
        }
        assert_eq!(link.audit(), Ok(self.crew.iter().flat_map(Crew::lent).sum()));
        let pools = link.pools();
        if let LinkState::Failed(error) = link.state() {
            assert!(self.may_fail, "a healthy adapter's link failed: {error}");
            if let Some(hook) = self.omissions.1.filter(|_| error.remedy().contains("Cache::")) {
                assert!(error.remedy().contains(hook) || self.blames_link, "not {hook}: {error}");
            }
            self.failures += 1;
            return self.stop(fabric);
        }
        let is_verified = matches!(link.probe(), Some(Probe::Verified(_)));
        assert!(!(self.must_fail && is_verified), "the probe passed a broken DMA path");
        if !self.may_fail {
            let held = fabric.resources(self.id);
            assert_eq!((pools.send.posted, pools.receive.posted), (held.sends, held.receives));
        }
    }

    /// With nothing left to send, every slot is free or posted to receive, and nothing else is held.
    pub fn is_at_rest(&self, fabric: &Fabric) -> bool {
        let Some(link) = &self.link else { return false };
        let (pools, held) = (link.pools(), fabric.resources(self.id));
        pools.send.free + self.crew.as_ref().map_or(0, |crew| crew.lent()[0]) == pools.send.slots
            && pools.receive.free + held.receives == pools.receive.slots
            && held.queues == link.stations().filter(|station| station.address.is_some()).count()
            && held.addresses <= link.peers().count() + link.groups().count()
            && held.attachments == link.groups().filter(|group| group.listening).count()
    }
}

/// One turn of the loop that `Link` documents. Returns whether the link was too busy for any frame.
fn turn(
    link: &mut Link<Cached<LocalPort>>,
    crew: &mut Option<Crew>,
    now: Instant,
    backlog: &mut VecDeque<Vec<u8>>,
    hosts: &mut [Host],
) -> bool {
    link.poll(now);
    if crew.as_mut().is_some_and(|crew| crew.keep(link, backlog)) {
        link.flush();
        return true;
    }
    while link.receive(|frame| switch(frame, hosts)).is_some() {}
    let waiting = backlog.len();
    while backlog.front().is_some_and(|frame| link.send(frame) != Err(SendError::Busy)) {
        backlog.pop_front();
    }
    assert_eq!(link.audit(), Ok(0));
    link.flush();
    backlog.len() == waiting
}

/// Hands a frame from the link to the hosts that a switch would.
fn switch(frame: &[u8], hosts: &mut [Host]) {
    let mut frame = frame.to_vec();
    let vlan = (frame[12..14] == VLAN_TYPE).then(|| u16::from_be_bytes([frame[14], frame[15]]));
    if vlan.is_some() {
        frame.drain(12..16);
    }
    let [destination, source] =
        [0, 6].map(|at| MacAddress::new(*frame[at..].first_chunk().unwrap()));
    for host in hosts.iter_mut().filter(|host| host.vlan == vlan) {
        assert_ne!(source, host.mac, "a frame from the fabric claims a local MAC");
        if destination.is_multicast() || destination == host.mac {
            host.cable.inbound.push_back(frame.clone());
        }
    }
}
