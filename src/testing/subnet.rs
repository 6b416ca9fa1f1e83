//! A test's subnet: its ports, its manager and its clock.

use std::io::Read;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, mem};

use ipoib_netstack::adapter::PortState;
use ipoib_netstack::{Error, Mtu, PKey};
use smoltcp::time::Instant;

use super::packets::{Log, Packet};
use super::port::TestPort;
use crate::replay::live::{PlayOptions, Played, Player, Progress, Script};
use crate::soft::{Fabric, Impairments, PartitionConfig, PortConfig, PortId, Random, SaState};

/// The clock's step after a packet. It doubles with each quiet turn, up to the longest.
const SHORTEST_STEP: Duration = Duration::from_micros(50);
const LONGEST_STEP: Duration = Duration::from_millis(50);

/// A subnet as OpenSM sets one up, with a clock that only the test moves.
///
/// Clones are handles to the same one. A program gets its turns from [`run`](Self::run),
/// [`run_until`](Self::run_until) or [`play`](Self::play). Between two turns the clock moves by 50 µs
/// while packets flow, and by up to 50 ms while none do, so a timer may fire that much late.
///
/// [`Interface::wait`](crate::Interface::wait) never sleeps here. Within a turn it returns at once,
/// and elsewhere it moves the clock by one step.
#[derive(Clone)]
pub struct Subnet {
    fabric: Fabric,
    log: Arc<Mutex<Log>>,
    state: Arc<Mutex<State>>,
}

struct State {
    random: Random,
    step: Duration,
    /// Whether a loop of the test's is giving turns.
    is_running: bool,
    has_manager: bool,
    ports: Vec<PortId>,
    /// The table that a new port gets.
    pkeys: Vec<PKey>,
}

/// A test that has panicked must not take the destructors with it.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Default for Subnet {
    fn default() -> Self {
        Self::new()
    }
}

impl Subnet {
    /// With a subnet manager, and the default partition at MTU 2048.
    pub fn new() -> Self {
        Self::with_seed(0)
    }

    /// The seed decides which packets are lost, and all else that is random, TCP's numbers included.
    pub fn with_seed(seed: u64) -> Self {
        let (fabric, log) = (Fabric::new(seed), Arc::<Mutex<Log>>::default());
        let tapped = log.clone();
        fabric.set_tap(move |envelope, payload| lock(&tapped).add(envelope, payload));
        let state = State {
            random: Random::new(!seed),
            step: SHORTEST_STEP,
            is_running: false,
            has_manager: true,
            ports: Vec::new(),
            pkeys: vec![PKey::DEFAULT],
        };
        Self { fabric, log, state: Arc::new(Mutex::new(state)) }
    }

    /// Plugs in a port, which is a full member of every partition that there is now.
    ///
    /// # Panics
    ///
    /// Past 49,150 ports, which is all the LIDs that a subnet has.
    pub fn add_port(&self) -> TestPort {
        let pkeys = lock(&self.state).pkeys.clone();
        let id = self.fabric.add_port(PortConfig { pkeys, ..PortConfig::default() }).id();
        lock(&self.state).ports.push(id);
        self.train(id);
        TestPort::new(self.clone(), id)
    }

    /// Gives a partition a broadcast group with this MTU, in place of any that it had. As with
    /// OpenSM, the ports then join their groups again.
    pub fn add_partition(&self, pkey: PKey, mtu: Mtu) {
        let mut state = lock(&self.state);
        if !state.pkeys.contains(&pkey.as_full_member()) {
            state.pkeys.push(pkey.as_full_member());
        }
        self.fabric.add_partition(PartitionConfig { mtu, ..PartitionConfig::new(pkey) });
        if state.has_manager {
            self.fabric.restart_sm();
        }
    }

    /// Ends the subnet manager. Known paths still work, but no port becomes active, joins a group
    /// or finds a new path.
    pub fn stop_manager(&self) {
        lock(&self.state).has_manager = false;
        self.fabric.set_sa_state(SaState::Silent);
    }

    /// Starts a new subnet manager, in place of any that runs. It knows of no memberships, and asks
    /// the ports to join again.
    pub fn start_manager(&self) {
        let mut state = lock(&self.state);
        state.has_manager = true;
        self.fabric.restart_sm();
        for &id in &state.ports {
            if self.fabric.port_info(id).state == PortState::Initializing {
                self.fabric.set_port_state(id, PortState::Active);
            }
        }
    }

    /// Loses this share of what passes between ports, and to and from the subnet manager. From 100
    /// on, that is all.
    pub fn set_loss(&self, percent: u8) {
        let impairments = Impairments { loss: percent, mad_loss: percent, ..Default::default() };
        self.fabric.set_impairments(impairments);
    }

    /// The time, from zero. It is what a [`Link`](crate::Link) is to be polled with.
    pub fn now(&self) -> Instant {
        self.fabric.now()
    }

    /// Gives `turn` its turns until this much time has passed.
    ///
    /// # Errors
    ///
    /// The first of `turn`.
    pub fn run<E>(&self, time: Duration, mut turn: impl FnMut() -> Result<(), E>) -> Result<(), E> {
        self.run_until(time, || turn().map(|()| false)).map(drop)
    }

    /// Gives `turn` its turns until it returns true. The result is false if `limit` passed first.
    ///
    /// # Errors
    ///
    /// The first of `turn`.
    pub fn run_until<E>(
        &self,
        limit: Duration,
        mut turn: impl FnMut() -> Result<bool, E>,
    ) -> Result<bool, E> {
        let end = lock(&self.log).now.saturating_add(limit);
        while !self.give(&mut turn)? {
            let left = end.saturating_sub(lock(&self.log).now);
            if left.is_zero() {
                return Ok(false);
            }
            self.step(Some(left));
        }
        Ok(true)
    }

    /// Plays a capture from a port of its own, as `ipoib replay --device` does, and gives `turn`
    /// its turns meanwhile. It ends a second after the last packet, with all answers in memory.
    ///
    /// # Errors
    ///
    /// The first of `turn`; if the capture cannot be read or the options contradict each other; and
    /// if the player's link stays down for 20 s. A packet that cannot be played is only counted.
    pub fn play<E: From<Error>>(
        &self,
        capture: impl Read,
        options: &PlayOptions,
        mut turn: impl FnMut() -> Result<(), E>,
    ) -> Result<Played, E> {
        let mut script = Script::new(capture, options)?;
        let mut player = Player::open(&self.add_port().device(), options)?;
        loop {
            self.give(&mut turn)?;
            while player.wants_more() {
                let cue = script.next_cue()?;
                let is_last = cue.frame.is_none();
                player.offer(cue, is_last);
            }
            match player.poll()? {
                Progress::Done => return Ok(player.finish()),
                Progress::Waits(_) if player.wants_more() => self.step(Some(SHORTEST_STEP)),
                Progress::Waits(time) => self.step(time),
            }
        }
    }

    /// Takes what the ports have sent since the last call, in order. The latest 65,536 are kept.
    pub fn take_packets(&self) -> Vec<Packet> {
        mem::take(&mut lock(&self.log).packets).into()
    }

    fn give<T>(&self, turn: impl FnOnce() -> T) -> T {
        let was_running = mem::replace(&mut lock(&self.state).is_running, true);
        let result = turn();
        lock(&self.state).is_running = was_running;
        result
    }

    /// Moves the clock on by one step, or by `limit` if that is less.
    pub(crate) fn step(&self, limit: Option<Duration>) {
        let has_asked = !self.fabric.take_sa_requests().is_empty();
        let is_busy = mem::take(&mut lock(&self.log).is_busy) || has_asked;
        let mut state = lock(&self.state);
        state.step = if is_busy { SHORTEST_STEP } else { LONGEST_STEP.min(2 * state.step) };
        let step = limit.unwrap_or(state.step).clamp(Duration::from_micros(1), state.step);
        let now = self.fabric.advance(step.into());
        lock(&self.log).now = (now - Instant::ZERO).into();
    }

    pub(crate) fn is_running(&self) -> bool {
        lock(&self.state).is_running
    }

    pub(crate) fn draw(&self) -> u64 {
        lock(&self.state).random.number()
    }

    pub(super) fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// A port has got its physical link.
    pub(super) fn train(&self, id: PortId) {
        let has_manager = lock(&self.state).has_manager;
        let state = if has_manager { PortState::Active } else { PortState::Initializing };
        self.fabric.set_port_state(id, state);
    }
}

impl fmt::Debug for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subnet").field("now", &self.now()).finish_non_exhaustive()
    }
}
