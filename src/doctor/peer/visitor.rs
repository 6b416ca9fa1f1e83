//! A link of the doctor's own, which asks questions and claims none of the host's addresses.

use std::net::IpAddr;
use std::time::Duration;

use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::report::{Peer, Resolution};
use ipoib_netstack::{Config, Error, Link, LinkAddress, MacAddress, PKey, SendError, Vlan};

use crate::doctor::settle;
use crate::interface::link_local;
use crate::port::{DeviceName, PortOptions};
use crate::replay::live::neighbours::{self, Question, Speaker, visitor_mac};
use crate::runtime::{Clock, Runtime};

const ROUNDS: usize = 4;
const INTERVAL: Duration = Duration::from_millis(400);
/// Long enough for the subnet administrator to miss two requests.
const PATH_PATIENCE: Duration = Duration::from_secs(5);
const MOST_HOLDERS: usize = 256;

pub struct Visitor {
    runtime: Runtime,
}

/// An interface that has answered for an address.
#[derive(Clone, Copy)]
pub struct Holder {
    pub ip: IpAddr,
    pub pkey: PKey,
    pub peer: Peer,
}

impl Visitor {
    /// On the partition `first`, and on those `others` that can be joined.
    pub fn open(device: &DeviceName, first: PKey, others: &[PKey]) -> Result<Self, Error> {
        let mut config = Config::default();
        (config.pkey, config.mac) = (Some(first), Some(visitor_mac(Clock::of(device).seed())));
        let vlans = (1..).zip(others).map(|(tag, &pkey)| Vlan::new(tag, pkey));
        config.vlans = vlans.collect::<Result<_, _>>()?;
        let mut runtime = Runtime::open(device, PortOptions::default(), config)?;
        settle(&mut runtime).map(|()| Self { runtime })
    }

    pub fn speaker(&self, vlan: Option<u16>) -> Speaker {
        Speaker { vlan, mac: self.runtime.mac() }
    }

    fn partitions(&self) -> impl Iterator<Item = ipoib_netstack::report::Partition<'_>> {
        self.runtime.link().into_iter().flat_map(Link::partitions).filter(|it| it.state.is_up())
    }

    /// The IP MTU of a partition that is up.
    pub fn mtu(&self, vlan: Option<u16>) -> Option<usize> {
        Some(
            self.partitions().find(|it| it.vlan == vlan)?.broadcast?.mtu.bytes()
                - ENCAPSULATION_LEN,
        )
    }

    fn peer(&self, vlan: Option<u16>, mac: MacAddress) -> Option<Peer> {
        self.runtime.link()?.peers().find(|peer| (peer.vlan, peer.mac) == (vlan, mac))
    }

    /// Sends the frames a few times, and shows `hear` what arrives until it has heard enough.
    pub fn exchange(
        &mut self,
        frames: &[Vec<u8>],
        mut hear: impl FnMut(&EthernetHeader, &[u8]) -> bool,
    ) -> Result<(), Error> {
        for _ in 0..ROUNDS {
            // One that is dropped gets no answer, and the next round tries again.
            for frame in frames {
                let is_taken = |runtime: &mut Runtime| {
                    let result = runtime.link_mut().map(|link| link.send(frame));
                    Ok::<_, Error>(result != Some(Err(SendError::Busy)))
                };
                // There may be more than the send pool holds.
                if !self.runtime.run_until([], INTERVAL, is_taken)? {
                    break;
                }
            }
            let listen = |runtime: &mut Runtime| Ok::<_, Error>(listen(runtime, &mut hear));
            if self.runtime.run_until([], INTERVAL, listen)? {
                break;
            }
        }
        Ok(())
    }

    /// Every interface that answers for one of the addresses, in any partition that is up.
    pub fn holders(&mut self, addresses: &[IpAddr]) -> Result<Vec<Holder>, Error> {
        let speakers = self.partitions().map(|partition| self.speaker(partition.vlan));
        let questions = speakers.flat_map(|it| {
            addresses.iter().flat_map(move |&ip| [it.question(ip, None), it.named_question(ip)])
        });
        let mut claims = Vec::new();
        self.exchange(&questions.collect::<Vec<_>>(), |header, packet| {
            let claim = neighbours::claim(header, packet).map(|(ip, mac)| (ip, header.vlan, mac));
            let claim = claim.filter(|it| addresses.contains(&it.0) && !claims.contains(it));
            claims.extend(claim);
            claims.len() >= MOST_HOLDERS
        })?;
        let holder = |(ip, vlan, mac)| {
            let pkey = self.partitions().find(|partition| partition.vlan == vlan)?.pkey;
            Some(Holder { ip, pkey, peer: self.peer(vlan, mac)? })
        };
        Ok(claims.into_iter().filter_map(holder).collect())
    }

    /// Takes note of an interface that has not spoken, in one of the partitions that are up.
    pub fn assume(&mut self, ip: IpAddr, pkey: PKey, address: LinkAddress) -> Option<Holder> {
        let partition = self.partitions().find(|it| it.pkey.same_partition(pkey))?;
        let (vlan, pkey) = (partition.vlan, partition.pkey);
        let mac = self.runtime.link_mut()?.mac_of_address(vlan, address).ok()?;
        Some(Holder { ip, pkey, peer: self.peer(vlan, mac)? })
    }

    /// Has the subnet administrator asked for the path, by sending a packet along it.
    pub fn find_path(&mut self, &Holder { ip, peer, .. }: &Holder) -> Result<Peer, Error> {
        let question = self.speaker(peer.vlan).question(ip, Some(peer.mac));
        // A drop shows as the path's state.
        let _ = self.runtime.link_mut().map(|link| link.send(&question));
        self.runtime.run_until([], PATH_PATIENCE, |runtime| {
            listen(runtime, &mut |_, _| false);
            let mut peers = runtime.link().into_iter().flat_map(Link::peers);
            Ok::<_, Error>(!peers.any(|it| it.mac == peer.mac && it.path == Resolution::Pending))
        })?;
        Ok(self.peer(peer.vlan, peer.mac).unwrap_or(peer))
    }
}

/// Answers for the visitor's own link-local address, and returns whether `hear` has heard enough.
fn listen(runtime: &mut Runtime, hear: &mut dyn FnMut(&EthernetHeader, &[u8]) -> bool) -> bool {
    let mac = runtime.mac();
    let Some(link) = runtime.link_mut() else { return false };
    while let Some(frame) = link.receive(<[u8]>::to_vec) {
        let Ok((header, len)) = EthernetHeader::parse(&frame) else { continue };
        let question = Question::parse(&header, &frame[len..]);
        if let Some(question) = question.filter(|it| it.sought == link_local(mac)) {
            // The asker repeats a question whose answer is dropped.
            let _ = link.send(&Speaker { vlan: header.vlan, mac }.answer(&question));
        }
        if hear(&header, &frame[len..]) {
            return true;
        }
    }
    false
}
