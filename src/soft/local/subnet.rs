//! The state behind a [`Fabric`](super::Fabric): ports, adapters and what travels between them.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ipoib_netstack::adapter::{Buffer, Event, MAD_LEN, PortState};
use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::internal::wire::mad::{Mad, Method, PathRecord, Record, Status};
use ipoib_netstack::{Gid, Lid, Qpn};
use smoltcp::time::{Duration, Instant};

use super::administrator::Administrator;
use super::config::{Impairments, PortConfig, PortId, SaRequest, SaState};
use crate::soft::counters::Counters;
use crate::soft::hca::send::Wire;
use crate::soft::hca::{Attributes, Hca, pkeys_match};
use crate::soft::random::{HashMap, Random};
use crate::soft::sa;

/// The most packets or answers that wait for one adapter, and the most delayed in the whole subnet.
const BACKLOG: usize = 1 << 16;
/// The most requests that the log keeps.
const LOG_LEN: usize = 1 << 16;

pub(super) type Tap = Box<dyn FnMut(&Envelope, &[u8]) + Send>;

pub(super) struct PhysicalPort {
    pub(super) attributes: Attributes,
    pub(super) config: PortConfig,
    pub(super) adapters: Vec<PortId>,
    pub(super) last_qpn: Qpn,
}

/// One adapter that is open on a port.
#[derive(Default)]
pub(super) struct Client {
    pub(super) port: usize,
    pub(super) hca: Hca,
    pub(super) send_delay: Duration,
    /// The [`Subnet::age`] at which each posted send may be read.
    pub(super) sends_due: VecDeque<Duration>,
    pub(super) inbox: VecDeque<Packet>,
    /// Requests that are yet to be read, each with what it held when it was posted.
    pub(super) requests: VecDeque<(Lid, Buffer, [u8; MAD_LEN])>,
    pub(super) answers: VecDeque<Mad>,
}

pub(super) struct Packet {
    envelope: Envelope,
    payload: Vec<u8>,
}

/// What can be on its way to an adapter.
enum Cargo {
    Packet(Packet),
    Answer(Mad),
}

/// Takes copies of what one adapter sends.
#[derive(Default)]
struct Outbox {
    packets: VecDeque<Packet>,
    spare: Vec<Vec<u8>>,
}

impl Outbox {
    fn copy(&mut self, envelope: &Envelope, bytes: &[u8]) -> Packet {
        let mut payload = self.spare.pop().unwrap_or_default();
        payload.clear();
        payload.extend_from_slice(bytes);
        Packet { envelope: *envelope, payload }
    }
}

impl Wire for Outbox {
    fn must_wait(&mut self, _: Lid) -> bool {
        false
    }

    fn carry(&mut self, envelope: &Envelope, payload: &[u8], _: &mut Counters) {
        let packet = self.copy(envelope, payload);
        self.packets.push_back(packet);
    }
}

/// A subnet, and the controls for all that is on it. Clones are handles to the same one.
///
/// Equal seeds and equal calls give equal results. Nothing happens between calls.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<Subnet>>);

impl Fabric {
    /// A subnet with no ports or groups.
    pub(super) fn empty(seed: u64) -> Self {
        let (random, lid) = (Random::new(seed), sa::SM_LID);
        let subnet = Subnet { random, last_lid: lid, sm_lid: lid, ..Subnet::default() };
        Self(Arc::new(Mutex::new(subnet)))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Subnet> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Also returns the index of the port that the adapter `id` is on.
    pub(super) fn lock_port(&self, id: PortId) -> (MutexGuard<'_, Subnet>, usize) {
        let subnet = self.lock();
        let port = subnet.clients[id.0].port;
        (subnet, port)
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}

#[derive(Default)]
pub(super) struct Subnet {
    /// How far the clock has been moved.
    pub(super) age: Duration,
    pub(super) random: Random,
    pub(super) ports: Vec<PhysicalPort>,
    pub(super) clients: Vec<Client>,
    pub(super) by_lid: HashMap<Lid, usize>,
    pub(super) by_gid: HashMap<Gid, usize>,
    pub(super) last_lid: Lid,
    pub(super) sm_lid: Lid,
    pub(super) sa: Administrator,
    pub(super) sa_state: SaState,
    pub(super) sa_log: VecDeque<SaRequest>,
    pub(super) impairments: Impairments,
    pub(super) tap: Option<Tap>,
    /// Whether what is sent stays in the outbox.
    pub(super) holds_sends: bool,
    /// What is held back, by when it arrives and a number that keeps the keys apart.
    delayed: BTreeMap<(Duration, u64), (PortId, Cargo)>,
    outbox: Outbox,
}

impl Subnet {
    pub(super) fn now(&self) -> Instant {
        Instant::ZERO + self.age
    }

    pub(super) fn client(&mut self, id: PortId) -> &mut Client {
        &mut self.clients[id.0]
    }

    pub(super) fn adapter(&mut self, id: PortId) -> (&mut Hca, &Attributes) {
        let client = &mut self.clients[id.0];
        (&mut client.hca, &self.ports[client.port].attributes)
    }

    /// The next LID in turn that nobody has.
    pub(super) fn unused_lid(&mut self) -> Lid {
        let lids = (self.last_lid.get() + 1..sa::FIRST_MLID).chain(1..=self.last_lid.get());
        let is_free = |lid: &Lid| *lid != self.sm_lid && !self.by_lid.contains_key(lid);
        self.last_lid = lids.map(Lid::new).find(is_free).expect("a subnet holds 49,150 ports");
        self.last_lid
    }

    pub(super) fn raise(&mut self, port: usize, event: Event) {
        for id in &self.ports[port].adapters {
            self.clients[id.0].hca.raise(event);
        }
    }

    pub(super) fn raise_everywhere(&mut self, event: Event) {
        for port in 0..self.ports.len() {
            if self.is_active(port) {
                self.raise(port, event);
            }
        }
    }

    /// Takes an adapter off its port, with whatever was on its way in or out.
    pub(super) fn unplug(&mut self, id: PortId) {
        let client = &mut self.clients[id.0];
        (client.sends_due, client.inbox, client.requests, client.answers) = Default::default();
        client.hca.remove();
        self.ports[client.port].adapters.retain(|&other| other != id);
    }

    pub(super) fn is_active(&self, port: usize) -> bool {
        self.ports[port].attributes.info.state == PortState::Active
    }

    pub(super) fn advance(&mut self, by: Duration) {
        self.age += by;
        while let Some(first) = self.delayed.first_entry().filter(|due| due.key().0 <= self.age) {
            let (to, cargo) = first.remove();
            self.arrive(to, cargo);
        }
    }

    /// Reads the sends that are due, and fills posted receives.
    pub(super) fn run_adapter(&mut self, id: PortId) {
        self.read_requests(id);
        let client = &mut self.clients[id.0];
        let due = client.sends_due.iter().take_while(|&&due| due <= self.age).count();
        client.sends_due.drain(..due);
        client.hca.transmit(&self.ports[client.port].attributes, due, &mut self.outbox);
        while !self.holds_sends
            && let Some(packet) = self.outbox.packets.pop_front()
        {
            if let Some(tap) = &mut self.tap {
                tap(&packet.envelope, &packet.payload);
            }
            self.forward(id, &packet);
            self.outbox.spare.push(packet.payload);
        }

        let Client { hca, inbox, port, .. } = &mut self.clients[id.0];
        while let Some(Packet { envelope, payload }) = inbox.front() {
            let copy = |buffer: &mut [u8]| buffer.copy_from_slice(payload);
            if !hca.deliver(&self.ports[*port].attributes, envelope, payload.len(), copy) {
                if !self.impairments.receivers_overrun {
                    break;
                }
                hca.counters.drop_no_recv += 1;
            }
            self.outbox.spare.extend(inbox.pop_front().map(|packet| packet.payload));
        }
    }

    pub(super) fn take_held_sends(&mut self, mut each: impl FnMut(&Envelope, &[u8])) {
        while let Some(packet) = self.outbox.packets.pop_front() {
            each(&packet.envelope, &packet.payload);
            self.outbox.spare.push(packet.payload);
        }
    }

    fn forward(&mut self, from: PortId, packet: &Packet) {
        let (home, destination) = (self.client(from).port, packet.envelope.destination_lid);
        if destination.is_multicast() {
            self.carry(from, home, packet);
            for port in self.sa.listeners(destination).into_iter().filter(|&port| port != home) {
                self.carry(from, port, packet);
            }
        } else if let Some(&port) = self.by_lid.get(&destination) {
            self.carry(from, port, packet);
        } else if !self.sa.is_permissive {
            self.client(from).hca.counters.drop_bad_dlid += 1;
        }
    }

    fn carry(&mut self, from: PortId, port: usize, Packet { envelope, payload }: &Packet) {
        // Loopback never reaches a cable.
        let Impairments { loss, duplication, reordering, .. } =
            if port == self.client(from).port { Impairments::default() } else { self.impairments };
        if !self.is_active(port) {
            self.client(from).hca.counters.drop_port_down += 1;
        } else if self.random.chance(loss) {
            self.client(from).hca.counters.drop_injected += 1;
        } else {
            for _ in 0..=u8::from(self.random.chance(duplication)) {
                let is_late = self.random.chance(reordering);
                if !self.hand_to_port(port, envelope, payload, is_late) {
                    self.client(from).hca.counters.drop_no_qp += 1;
                }
            }
        }
    }

    /// Multicast goes to all of a port's adapters; unicast to the one with the queue pair, or else
    /// to the first, which counts it. Returns whether the port has an adapter.
    pub(super) fn hand_to_port(
        &mut self,
        port: usize,
        envelope: &Envelope,
        payload: &[u8],
        is_late: bool,
    ) -> bool {
        let adapters = &self.ports[port].adapters;
        let count = adapters.len();
        let owns = |id: &PortId| self.clients[id.0].hca.has_queue(envelope.destination_qpn);
        let chosen = if envelope.destination_lid.is_multicast() {
            0..count
        } else {
            let owner = adapters.iter().position(owns).unwrap_or(0);
            owner..count.min(owner + 1)
        };
        for index in chosen {
            let cargo = Cargo::Packet(self.outbox.copy(envelope, payload));
            self.dispatch(self.ports[port].adapters[index], cargo, is_late);
        }
        count > 0
    }

    fn dispatch(&mut self, to: PortId, cargo: Cargo, is_late: bool) {
        if is_late && self.delayed.len() < BACKLOG {
            let delay = 1 + self.random.below(self.impairments.max_delay.total_micros());
            let key = (self.age + Duration::from_micros(delay), self.random.number());
            self.delayed.insert(key, (to, cargo));
        } else {
            self.arrive(to, cargo);
        }
    }

    fn arrive(&mut self, to: PortId, cargo: Cargo) {
        let client = self.client(to);
        match cargo {
            _ if client.hca.is_gone() => client.hca.counters.drop_port_down += 1,
            Cargo::Packet(packet) if client.inbox.len() < BACKLOG => client.inbox.push_back(packet),
            Cargo::Answer(mad) if client.answers.len() < BACKLOG => client.answers.push_back(mad),
            _ => client.hca.counters.drop_no_recv += 1,
        }
    }

    /// Reads the posted requests, which must not have changed meanwhile.
    pub(super) fn read_requests(&mut self, id: PortId) {
        while let Some((to, buffer, posted)) = self.client(id).requests.pop_front() {
            let hca = &mut self.client(id).hca;
            if hca.read_mad(&buffer) == Some(&posted) {
                self.send_mad(id, to, &posted);
            } else {
                hca.counters.contract_violations += 1;
            }
        }
    }

    pub(super) fn send_mad(&mut self, from: PortId, to: Lid, bytes: &[u8; MAD_LEN]) {
        let Some(mad) = Mad::parse(bytes).filter(|mad| !mad.method.is_response()) else {
            self.client(from).hca.counters.contract_violations += 1;
            return;
        };
        let port = self.client(from).port;
        let Impairments { mad_loss, duplication, reordering, .. } = self.impairments;
        let arrives = self.is_active(port)
            && !self.client(from).hca.is_gone()
            && to == self.sm_lid
            && !self.random.chance(mad_loss);
        let result = match self.sa_state {
            SaState::Serving if arrives => Some(self.serve(port, &mad)),
            SaState::Dead if arrives => Some(Err(Status::UNSUPPORTED)),
            _ => None,
        };
        let answer = result.map(|result| sa::answer(&mad, result));
        if self.sa_log.len() == LOG_LEN {
            self.sa_log.pop_front();
        }
        let status = answer.map(|answer| answer.status);
        self.sa_log.push_back(SaRequest { time: self.now(), from, mad, status });
        let Some(answer) = answer.filter(|_| !self.random.chance(mad_loss)) else { return };
        for _ in 0..=u8::from(self.random.chance(duplication)) {
            let is_late = self.random.chance(reordering);
            self.dispatch(from, Cargo::Answer(answer), is_late);
        }
    }

    fn serve(&mut self, port: usize, mad: &Mad) -> Result<Record, Status> {
        match &mad.record {
            Record::Member(record) => {
                let attributes = &self.ports[port].attributes;
                self.sa.serve(port, attributes, mad.method, mad.mask, record).map(Record::Member)
            }
            Record::Path(query) if mad.method == Method::Get => self.find_path(port, query),
            Record::Path(_) => Err(Status::UNSUPPORTED),
        }
    }

    fn find_path(&self, port: usize, query: &PathRecord) -> Result<Record, Status> {
        let (source, gid) = (&self.ports[port].attributes, query.path.route.gid);
        let found = self.by_gid.get(&gid).filter(|&&port| self.is_active(port));
        let destination = found.map(|&port| &self.ports[port].attributes);
        if self.sa.is_permissive {
            let lid = destination.map_or_else(|| sa::lid_for(gid.guid()), |port| port.info.lid);
            return Ok(sa::path_record(query, &source.info, lid, source.info.mtu));
        }
        let destination = destination.ok_or(Status::NO_RECORDS)?;
        let keys = source.membership(query.pkey).zip(destination.membership(query.pkey));
        if query.source_gid != source.info.gid || !keys.is_some_and(|(a, b)| pkeys_match(a, b)) {
            return Err(Status::NO_RECORDS);
        }
        Ok(sa::path_record(query, &source.info, destination.info.lid, destination.info.mtu))
    }
}
