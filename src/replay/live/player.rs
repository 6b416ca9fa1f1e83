//! A link of the player's own, and the frames that wait to go through it.

use std::collections::VecDeque;
use std::time::Duration;

use ipoib_netstack::internal::check_config;
use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::{Config, DropReason, Error, ErrorKind, Link, LinkState};

use super::cast::{Cast, STATIONS};
use super::line::Line;
use super::neighbours::visitor_mac;
use super::pace::Pace;
use super::script::Cue;
use super::stage::Stage;
use super::{PlayOptions, Played, answers};
use crate::port::{DeviceName, PortOptions};
use crate::replay::tables::ADDRESSES;
use crate::replay::{Side, Summary};
use crate::runtime::{Clock, Runtime};

/// The frames that are read ahead, so that their addresses are asked for together, and in time.
const MOST_LINES: usize = 4096;
const MOST_BYTES: usize = 8 << 20;
const LAST_ANSWER: Duration = Duration::from_secs(1);
/// How long the link may be down.
const PATIENCE: Duration = Duration::from_secs(20);
/// The drops that come after a frame has counted as sent, or before it could count as an answer.
const OWN_LOSSES: [DropReason; 4] =
    [DropReason::SendError, DropReason::Flushed, DropReason::ReceiveError, DropReason::NoBuffer];

pub(crate) enum Progress {
    /// Poll again when the link has work, or after this long.
    Waits(Option<Duration>),
    Done,
}

pub(crate) struct Player {
    runtime: Runtime,
    stage: Stage,
    down_since: Option<Duration>,
}

impl PlayOptions {
    /// The link's settings, if the options agree with each other.
    pub(crate) fn config(&self) -> Result<Config, Error> {
        if self.speed.is_nan() || self.speed <= 0.0 {
            let cause = format!("{} is not a speed", self.speed);
            return Err(Error::new(ErrorKind::InvalidInput, cause, "expected a factor above 0"));
        }
        let mut config = Config::default();
        (config.pkey, config.client_id) = (self.pkey, self.client_id);
        config.vlans.clone_from(&self.vlans);
        config.max_stations = 1 + STATIONS * (1 + self.vlans.len());
        config.max_addresses = ADDRESSES.limit;
        check_config(&config).map(|()| config)
    }
}

impl Player {
    pub fn open(device: &DeviceName, options: &PlayOptions) -> Result<Self, Error> {
        let (mut config, own) = (options.config()?, visitor_mac(Clock::of(device).seed()));
        config.mac = Some(own);
        let runtime = Runtime::open(device, PortOptions::default(), config)?;
        let played = Played {
            summary: Summary::new(Side::Ethernet),
            answers: Vec::new(),
            answered: answers::KINDS.map(|kind| (kind, 0)).into(),
            live: Default::default(),
            dropped: Default::default(),
        };
        let stage = Stage {
            cast: Cast::new(own),
            pace: Pace::new(options.speed),
            lines: VecDeque::new(),
            bytes: 0,
            has_all: false,
            has_begun: false,
            tags: options.vlans.iter().map(|vlan| vlan.id).collect(),
            flight: None,
            last_sent: None,
            outbox: VecDeque::new(),
            played,
        };
        Ok(Self { runtime, stage, down_since: None })
    }

    #[cfg(feature = "cli")]
    pub fn runtime(&mut self) -> &mut Runtime {
        &mut self.runtime
    }

    /// So far. The caller may take the answers.
    #[cfg(feature = "cli")]
    pub fn played(&mut self) -> &mut Played {
        &mut self.stage.played
    }

    pub fn wants_more(&self) -> bool {
        let Stage { has_all, lines, bytes, .. } = &self.stage;
        !has_all && lines.len() < MOST_LINES && *bytes < MOST_BYTES
    }

    pub fn offer(&mut self, Cue { frame, summary }: Cue, is_last: bool) {
        let stage = &mut self.stage;
        stage.has_all = is_last;
        let total = &mut stage.played.summary;
        total.from = summary.from;
        for (reason, records) in summary.skipped {
            total.read += records;
            *total.skipped.entry(reason).or_default() += records;
        }
        total.is_cut_off |= summary.is_cut_off;
        total.damage = total.damage.take().or(summary.damage);
        total.full_tables.extend(summary.full_tables);

        let Some(frame) = frame else {
            // Further passes would give nothing either.
            stage.has_all |= !std::mem::take(&mut stage.has_begun);
            return;
        };
        match Line::new(frame, summary.converted) {
            Ok(Line { header: EthernetHeader { vlan: Some(tag), .. }, records, .. })
                if !stage.tags.contains(&tag) =>
            {
                total.unmapped_vlans.insert(tag);
                stage.skip(DropReason::UnmappedVlan.into(), records);
            }
            Ok(mut line) => {
                line.begins_pass = !std::mem::replace(&mut stage.has_begun, true);
                stage.cast.expect(&line);
                stage.bytes += line.bytes.len();
                stage.lines.push_back(line);
            }
            Err(reason) => stage.skip(reason.into(), summary.converted),
        }
    }

    /// Nothing more will be offered.
    #[cfg(feature = "cli")]
    pub fn end_script(&mut self) {
        self.stage.has_all = true;
    }

    /// Does all that is due. It fails if the link has, or has been down too long.
    pub fn poll(&mut self) -> Result<Progress, Error> {
        self.runtime.poll();
        let now = Duration::from_micros(self.runtime.now().total_micros() as u64);
        let stage = &mut self.stage;
        if let Some(link) = self.runtime.link_mut() {
            stage.listen(link, now);
        }
        if let Some((error, is_final)) = trouble(&self.runtime) {
            stage.cast.ask_afresh();
            stage.pace.hold();
            let left = (*self.down_since.get_or_insert(now) + PATIENCE).saturating_sub(now);
            return if is_final || left.is_zero() {
                Err(error)
            } else {
                Ok(Progress::Waits(Some(left)))
            };
        }
        self.down_since = None;
        let Some(link) = self.runtime.link_mut() else { return Ok(Progress::Waits(None)) };
        let mut due = stage.speak(link, now);
        link.flush();
        if stage.has_all && stage.lines.is_empty() && stage.flight.is_none() {
            let end = stage.last_sent.map_or(now, |last| last + LAST_ANSWER);
            if now >= end {
                return Ok(Progress::Done);
            }
            due = Some(due.map_or(end, |due| due.min(end)));
        }
        Ok(Progress::Waits(due.map(|due| due.saturating_sub(now))))
    }

    /// Frames whose turn has not come count as not read.
    pub fn finish(self) -> Played {
        let Stage { cast, mut played, .. } = self.stage;
        played.summary.full_tables.extend(cast.is_full().then_some(ADDRESSES.name));
        let counts =
            OWN_LOSSES.map(|reason| (reason.name(), self.runtime.counters().dropped(reason)));
        let dropped = counts.into_iter().filter(|&(_, count)| count > 0).collect();
        Played { live: cast.live, dropped, ..played }
    }
}

/// Why a partition carries no traffic, and whether that is for good. On one that is down, every
/// address would seem free.
fn trouble(runtime: &Runtime) -> Option<(Error, bool)> {
    let partitions = runtime.link().into_iter().flat_map(Link::partitions).map(|it| it.state);
    match [runtime.state()].into_iter().chain(partitions).find(|state| !state.is_up())? {
        LinkState::Down(why) => {
            let cause = format!("the link stays down: {}", why.cause());
            Some((Error::new(ErrorKind::NotReady, cause, why.remedy().to_owned()), false))
        }
        LinkState::Failed(error) => Some((error.clone(), error.kind() != ErrorKind::AdapterGone)),
        _ => None,
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;
    use crate::replay::live::Script;
    use crate::testing::{DmaFault, Subnet};

    #[test]
    fn what_its_own_adapter_fails_to_send_is_reported() {
        let (subnet, options) = (Subnet::new(), PlayOptions::default());
        let port = subnet.add_port();
        let mut player = Player::open(&port.device(), &options).unwrap();
        let run =
            |player: &mut Player| subnet.run(Duration::from_secs(1), || player.poll().map(drop));
        run(&mut player).unwrap();
        port.set_dma_fault(Some(DmaFault::CannotRead));
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/pcaps/tap/ipv4.pcap");
        let mut script = Script::new(std::fs::File::open(file).unwrap(), &options).unwrap();
        (0..4).for_each(|_| player.offer(script.next_cue().unwrap(), false));
        run(&mut player).unwrap();
        assert!(player.finish().dropped["send_error"] > 0);
    }
}
