//! vhost-user: the virtio-net cards of VMs, as a second front end beside the TAP.

mod berths;
mod card;
mod memory;
mod plain;
mod prefetch;
mod ring;
mod session;
mod shrinkage;
mod socket;
mod switch;
mod table;
#[cfg(test)]
mod tests;

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Receiver;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{LinkExt, SideDoor, Sieve};
use ipoib_netstack::{DropReason, Link};
use rustix::event::{Timespec, epoll};

use self::berths::Berths;
use self::session::{Slot, Swap};
use self::socket::{Socket, find_group};
use self::switch::{Arrivals, Exits, Outbox, Switch};
use self::table::Table;
use super::frontend::{Addressees, GuestPort, Guests, Writer};
use super::process::threads::{Doorbell, spawn};
use super::settings::{MOST_GUEST_SOCKETS, Settings};
use crate::port::Port;

/// Frames of each guest that one turn drops while there is no link.
const DISCARDS: usize = 64;

struct VhostUser {
    switch: Switch,
    outboxes: Vec<Outbox>,
    sieve: Sieve,
    slot: Slot,
    swaps: Receiver<Swap>,
    /// The guest that sends first. It changes, since the last may find the link busy.
    first: usize,
    group: Option<String>,
    /// Whether this turn has looked for the guests' frames.
    is_reading: bool,
}

/// `earlier` are the sockets of the driver that this one takes over from.
pub fn open(settings: &Settings, earlier: &[GuestPort]) -> anyhow::Result<Box<dyn Guests>> {
    let group = settings.vhost_user_group.as_deref().map(find_group).transpose()?;
    let (count, mut sockets) = (settings.vhost_user.len(), Vec::new());
    let mut table = Table::new(count);
    for (number, path) in settings.vhost_user.iter().enumerate() {
        let path = std::path::absolute(path)?;
        let before = earlier.iter().find(|it| it.path == path);
        let socket = Socket::open(&path, number, group, before.is_some())?;
        if let Some(GuestPort { macs, faults, last_fault, .. }) = before {
            let macs = macs.iter().filter_map(|mac| mac.parse().ok());
            macs.for_each(|mac| _ = table.learn(mac, number, Instant::now()));
            let mut record = socket.record();
            (record.faults, record.last_fault) = (*faults, last_fault.clone());
        }
        sockets.push(socket);
    }
    let (berths, bell) = (Berths::new(sockets)?, Arc::new(Doorbell::new()?));
    let events = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(&berths.kicks, &*bell, epoll::EventData::new_u64(0), events)?;
    let (sender, swaps) = crossbeam_channel::bounded(count);
    let largest = settings.ample_link_config().unwrap_or_else(|| settings.link_config());
    Ok(Box::new(VhostUser {
        switch: Switch { berths, table },
        outboxes: (0..count).map(|_| Outbox::new()).collect(),
        sieve: Sieve::new(largest.receive_slots),
        slot: Slot { number: 0, swaps: sender, bell },
        swaps,
        first: 0,
        group: settings.vhost_user_group.clone(),
        is_reading: false,
    }))
}

impl VhostUser {
    fn sockets(&self) -> impl Iterator<Item = &Arc<Socket>> {
        self.switch.berths.all.iter().map(|berth| &berth.socket)
    }

    #[inline]
    fn swap_cards(&mut self) {
        while !self.swaps.is_empty()
            && let Ok(Swap { number, card, answer }) = self.swaps.try_recv()
        {
            self.outboxes[number].unsent = None;
            // The session waits for it.
            let _ = answer.send(self.switch.berths.swap(number, card));
        }
    }
}

impl Guests for VhostUser {
    fn take_paths(&self) -> anyhow::Result<()> {
        let outcomes: Vec<_> = self.sockets().map(|socket| socket.take_path()).collect();
        outcomes.into_iter().collect()
    }

    fn give_up_paths(&self) {
        self.sockets().for_each(|socket| socket.give_up_path());
    }

    fn serve(&self) {
        for (number, socket) in self.sockets().cloned().enumerate() {
            let slot = Slot { number, ..self.slot.clone() };
            spawn("vhost-user", "a guest has no network", move || session::serve(&socket, &slot));
        }
    }

    fn report(&self) -> Vec<GuestPort> {
        let describe = |(number, socket): (usize, &Arc<Socket>)| {
            let record = socket.record();
            let state = match &record.connection {
                None => "waiting",
                Some(_) if self.switch.berths.is_running(number) => "running",
                Some(_) => "connected",
            };
            GuestPort {
                path: socket.path.clone(),
                state: state.into(),
                group: self.group.clone(),
                macs: self.switch.table.macs(number).map(|mac| mac.to_string()).collect(),
                faults: record.faults,
                last_fault: record.last_fault.clone(),
            }
        };
        self.sockets().enumerate().map(describe).collect()
    }

    fn addressees(&self) -> Arc<Addressees> {
        self.switch.table.addressees.clone()
    }

    fn deliver(&mut self, link: &mut Link<Port>) -> bool {
        self.swap_cards();
        self.is_reading = false;
        let mut arrivals = Arrivals::new(&mut self.switch, link);
        let has_moved = link.sift(&mut self.sieve, &mut arrivals);
        if has_moved {
            self.switch.berths.publish();
        }
        has_moved
    }

    fn send(&mut self, link: &mut Link<Port>, host: &mut Writer) -> bool {
        let (exits, count, mut has_moved) = (&mut Exits { link, host }, self.outboxes.len(), false);
        self.is_reading = true;
        for number in (self.first..count).chain(0..self.first) {
            match self.switch.send(number, &mut self.outboxes[number], exits) {
                Ok(true) if !has_moved => (has_moved, self.first) = (true, number + 1),
                Ok(_) => {}
                Err(breach) => self.switch.berths.cut_off(number, breach),
            }
        }
        has_moved
    }

    fn end_turn(&mut self, link: &mut Link<Port>) {
        let berths = &mut self.switch.berths;
        berths.publish();
        if std::mem::take(&mut berths.has_drops) {
            for (&reason, count) in DropReason::ALL.iter().zip(&mut berths.drops) {
                (0..std::mem::take(count)).for_each(|_| link.count_drop(reason));
            }
        }
    }

    fn discard(&mut self) -> usize {
        self.swap_cards();
        self.is_reading = true;
        let (berths, mut count) = (&mut self.switch.berths, 0);
        for (number, outbox) in self.outboxes.iter_mut().enumerate() {
            outbox.unsent = None;
            for _ in 0..DISCARDS {
                let Some(card) = &mut berths.all[number].card else { break };
                match card.glimpse(&mut [0; _]) {
                    Ok(Some(frame)) => {
                        card.finish(&frame);
                        count += 1;
                    }
                    Ok(None) => break,
                    Err(breach) => berths.cut_off(number, breach),
                }
            }
        }
        berths.publish();
        count
    }

    fn take_from_host(&mut self, link: &mut Link<Port>, frame: &[u8], offload: &Offload) -> bool {
        self.switch.take_from_host(link, frame, offload)
    }

    fn arm(&mut self) -> bool {
        // A guest whose frame waits for the link is looked at when the link wakes us.
        let idle = self.switch.berths.all.iter_mut().zip(&self.outboxes);
        let mut cards =
            idle.filter_map(|(it, outbox)| it.card.as_mut().filter(|_| outbox.unsent.is_none()));
        self.swaps.is_empty() && (!self.is_reading || cards.all(|card| card.arm()))
    }

    fn bell(&self) -> BorrowedFd<'_> {
        self.switch.berths.kicks.as_fd()
    }

    fn silence(&self) {
        let mut events = [MaybeUninit::uninit(); MOST_GUEST_SOCKETS + 1];
        // After a failure it is still readable.
        let _ = epoll::wait(self.bell(), &mut events, Some(&Timespec::default()));
    }
}
