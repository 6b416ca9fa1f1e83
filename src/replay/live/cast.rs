//! Who is who: which recorded addresses are live, and which the player stands in for.
//!
//! Each address is asked for before it is used. The player takes only those that nobody answers for,
//! and gives one up as soon as a live node claims it.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::can_be_owned;

use super::line::{Audience, Line};
use super::neighbours::Speaker;
use crate::capture::Skip;
use crate::replay::recent::{Recent, is_full, recent};

/// Each is a queue pair, and this many fit the usual limit on locked memory. Further MACs share them.
pub(super) const STATIONS: usize = 64;
/// Locally administered, and spells "play". The last octet numbers the stations.
const STATION_PREFIX: [u8; 5] = [2, b'p', b'l', b'a', b'y'];
const QUESTIONS: u8 = 4;
const INTERVAL: Duration = Duration::from_millis(250);
/// Addresses that are asked for at once, which bounds the broadcasts to 2,048 a second.
const MOST_ASKED: usize = 512;
/// An address that nobody answered for is asked for again this often, while packets name it.
const RETRY: Duration = Duration::from_secs(2);
/// Of each recorded MAC. A further one takes the place of the last.
const MOST_CLAIMS: usize = 8;
const MOST_LIVE_NAMED: usize = 1024;

/// An address, and its partition's tag.
type Key = (Option<u16>, IpAddr);

#[derive(Clone, Copy)]
enum Standing {
    /// With the recorded MAC that sends from it, if one does.
    Asked(Option<MacAddress>),
    /// At this peer.
    Live(MacAddress),
    /// When it was last asked for.
    Missing(Duration),
    /// By this station, and when it was last asked for.
    Played(MacAddress, Duration),
}

impl Standing {
    fn is_live(&self) -> bool {
        matches!(self, Self::Live(_))
    }
}

#[derive(Clone, Copy)]
struct Inquiry {
    key: Key,
    /// For a receiver, the address that sends to it. If that is live, the answer is not needed.
    on_behalf_of: Option<IpAddr>,
    questions_left: u8,
    due: Duration,
}

pub(super) enum Casting {
    /// The live source and destination.
    Ready(MacAddress, MacAddress),
    Skipped(Skip),
    Undecided,
}

pub(super) struct Cast {
    /// The link's own, from which the questions come.
    own: MacAddress,
    addresses: Recent<Key, Standing>,
    /// The station for each recorded MAC.
    stations: Recent<MacAddress, MacAddress>,
    next_station: usize,
    /// What each recorded MAC has claimed in ARP and ND.
    claims: Recent<Speaker, Vec<IpAddr>>,
    waiting: VecDeque<Inquiry>,
    /// In the order in which they are due.
    under_way: VecDeque<Inquiry>,
    /// Addresses to ask for once more. Nothing waits for the answer.
    retries: VecDeque<Key>,
    pub live: BTreeSet<IpAddr>,
}

pub(super) fn is_station(mac: MacAddress) -> bool {
    mac.octets().starts_with(&STATION_PREFIX)
}

impl Cast {
    pub fn new(own: MacAddress) -> Self {
        Self {
            own,
            addresses: recent(),
            stations: recent(),
            next_station: 0,
            claims: recent(),
            waiting: VecDeque::new(),
            under_way: VecDeque::new(),
            retries: VecDeque::new(),
            live: BTreeSet::new(),
        }
    }

    pub fn is_full(&self) -> bool {
        is_full(&self.addresses) || is_full(&self.stations) || is_full(&self.claims)
    }

    pub fn is_recorded(&self, mac: MacAddress) -> bool {
        self.stations.contains(&mac)
    }

    /// The station that answers for an address.
    pub fn holder(&self, key: Key) -> Option<MacAddress> {
        match self.addresses.peek(&key)? {
            &Standing::Played(station, _) => Some(station),
            _ => None,
        }
    }

    /// Starts to look for the addresses of a line that is still to come.
    pub fn expect(&mut self, line: &Line) {
        let sender = Speaker { vlan: line.header.vlan, mac: line.header.source };
        if let Some(ip) = line.claim {
            let claims = self.claims.get_or_insert_mut(sender, Vec::new);
            if claims.len() == MOST_CLAIMS && !claims.contains(&ip) {
                claims.pop();
            }
            claims.extend(Some(ip).filter(|ip| !claims.contains(ip)));
        }
        self.look_for(line);
    }

    fn look_for(&mut self, line: &Line) {
        let (vlan, mac) = (line.header.vlan, line.header.source);
        if self.is_live(Speaker { vlan, mac }) {
            return;
        }
        for key in line.speakers().map(|ip| (vlan, ip)) {
            match self.addresses.get_mut(&key) {
                Some(Standing::Asked(sender)) => *sender = sender.or(Some(mac)),
                // What was missing a while ago may be there now.
                Some(Standing::Missing(_)) | None => self.ask(key, Some(mac), None),
                Some(_) => {}
            }
        }
        if let Audience::One(ip) = line.audience
            && can_be_owned(ip)
            && !self.has_live(vlan, line.source)
            && self.addresses.get(&(vlan, ip)).is_none()
        {
            self.ask((vlan, ip), None, line.source);
        }
    }

    fn ask(&mut self, key: Key, sender: Option<MacAddress>, on_behalf_of: Option<IpAddr>) {
        self.addresses.put(key, Standing::Asked(sender));
        self.waiting.push_back(Inquiry {
            key,
            on_behalf_of,
            questions_left: QUESTIONS,
            due: Duration::ZERO,
        });
    }

    /// Whether a recorded MAC has called an address its own that a live node has. It is then that
    /// node, whatever else it sends from, as a router does.
    fn is_live(&self, recorded: Speaker) -> bool {
        self.has_live(recorded.vlan, self.claims.peek(&recorded).into_iter().flatten().copied())
    }

    fn has_live(&self, vlan: Option<u16>, addresses: impl IntoIterator<Item = IpAddr>) -> bool {
        addresses
            .into_iter()
            .any(|ip| self.addresses.peek(&(vlan, ip)).is_some_and(Standing::is_live))
    }

    /// A node may have come that announces nothing.
    fn retry(&mut self, key: Key, now: Duration) {
        if let Some(Standing::Missing(asked) | Standing::Played(_, asked)) =
            self.addresses.get_mut(&key)
            && now >= *asked + RETRY
            && self.retries.len() < MOST_ASKED
        {
            *asked = now;
            self.retries.push_back(key);
        }
    }

    fn station_for(&mut self, recorded: MacAddress) -> MacAddress {
        *self.stations.get_or_insert(recorded, || {
            let [a, b, c, d, e] = STATION_PREFIX;
            self.next_station = self.next_station % STATIONS + 1;
            MacAddress::new([a, b, c, d, e, self.next_station as u8])
        })
    }

    /// What is to become of the line whose turn it is.
    pub fn decide(&mut self, line: &Line, now: Duration) -> Casting {
        self.look_for(line);
        let (vlan, recorded) = (line.header.vlan, line.header.source);
        if self.is_live(Speaker { vlan, mac: recorded }) {
            return Casting::Skipped(Skip::LiveSender);
        }
        for ip in line.speakers() {
            match self.addresses.peek(&(vlan, ip)) {
                Some(Standing::Played(..)) => self.retry((vlan, ip), now),
                Some(Standing::Live(_)) => return Casting::Skipped(Skip::LiveSender),
                _ => return Casting::Undecided,
            }
        }
        let source = self.station_for(recorded);
        let receiver = match line.audience {
            Audience::Many(destination) => return Casting::Ready(source, destination),
            Audience::One(ip) => ip,
        };
        // A packet for another network went to a router, whose own address the capture may show.
        let claimed = self.claims.peek(&Speaker { vlan, mac: line.header.destination });
        let routers = claimed.into_iter().flatten().filter(|it| it.is_ipv6() == receiver.is_ipv6());
        let candidates: Vec<_> =
            [&receiver].into_iter().chain(routers).map(|&ip| (vlan, ip)).collect();
        for key in candidates {
            match self.addresses.get(&key) {
                Some(&Standing::Live(peer)) => return Casting::Ready(source, peer),
                Some(Standing::Asked(_)) => return Casting::Undecided,
                _ => self.retry(key, now),
            }
        }
        Casting::Skipped(Skip::NoReceiver)
    }

    /// A live node has claimed an address.
    pub fn hear(&mut self, key: Key, peer: MacAddress) {
        if let Some(standing) = self.addresses.peek_mut(&key) {
            *standing = Standing::Live(peer);
            if self.live.len() < MOST_LIVE_NAMED {
                self.live.insert(key.1);
            }
        }
    }

    /// The link has been down, so silence has meant nothing.
    pub fn ask_afresh(&mut self) {
        self.under_way.iter_mut().for_each(|inquiry| inquiry.questions_left = QUESTIONS);
    }

    pub fn deadline(&self) -> Option<Duration> {
        let can_begin = !self.waiting.is_empty() && self.under_way.len() < MOST_ASKED;
        if can_begin || !self.retries.is_empty() {
            Some(Duration::ZERO)
        } else {
            self.under_way.front().map(|it| it.due)
        }
    }

    /// The next question or announcement that is due.
    pub fn poll(&mut self, now: Duration) -> Option<Vec<u8>> {
        if let Some((vlan, ip)) = self.retries.pop_front() {
            return Some(Speaker { vlan, mac: self.own }.question(ip, None));
        }
        loop {
            let is_due = self.under_way.front().is_some_and(|inquiry| inquiry.due <= now);
            let inquiry @ Inquiry { key: key @ (vlan, ip), questions_left, on_behalf_of, .. } =
                match is_due {
                    true => self.under_way.pop_front()?,
                    false if self.under_way.len() < MOST_ASKED => self.waiting.pop_front()?,
                    false => return None,
                };
            match (self.addresses.peek(&key), questions_left.checked_sub(1)) {
                (Some(Standing::Asked(None)), _) if self.has_live(vlan, on_behalf_of) => {
                    self.addresses.pop(&key);
                }
                (Some(Standing::Asked(_)), Some(questions_left)) => {
                    self.under_way.push_back(Inquiry {
                        questions_left,
                        due: now + INTERVAL,
                        ..inquiry
                    });
                    let asker = Speaker { vlan, mac: self.own };
                    // A proxy takes up to 0.8 s to answer, so its question comes first.
                    let is_named = questions_left % 2 == 1;
                    return Some(if is_named {
                        asker.named_question(ip)
                    } else {
                        asker.question(ip, None)
                    });
                }
                (Some(&Standing::Asked(Some(mac))), None)
                    if !self.is_live(Speaker { vlan, mac }) =>
                {
                    let mac = self.station_for(mac);
                    self.addresses.put(key, Standing::Played(mac, now));
                    return Some(Speaker { vlan, mac }.announcement(ip));
                }
                (Some(Standing::Asked(_)), None) => {
                    _ = self.addresses.put(key, Standing::Missing(now))
                }
                _ => {}
            }
        }
    }
}
