//! One run of the DMA probe: its rounds, and what their completions mean.

use smoltcp::time::{Duration, Instant};

use super::pattern;
use crate::adapter::{Adapter, GlobalRoute, Path, Received, WorkError};
use crate::dma::engine::{GRH, PAYLOAD, incoherent};
use crate::link::time::Timer;
use crate::link::transport::{Context, Finished, HandleId, QueueId, Restart};
use crate::report::Probe;
use crate::{Error, Mtu, PKey, Qpn};

/// Slots tried in each pool: the first, the last, and others evenly between.
pub const SAMPLES: usize = 16;
/// The same slots carry this many patterns, which is what shows a stale cache.
pub const ROUNDS: u8 = 3;
/// Rounds without a single datagram back before the link says so.
const PATIENCE: u8 = 3;
const SEND_TIMEOUT: Duration = Duration::from_secs(20);
/// How long after its send a datagram may take to come back.
const LOOP_TIMEOUT: Duration = Duration::from_millis(250);
pub const INLINE_LEN: usize = 32;

/// How a run ended, if it found no fault.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed,
    /// Sends complete, but nothing comes back. Starting again may help.
    Unanswered,
}

pub struct Run {
    queue: QueueId,
    /// Whether the queue pair is that of a station with carrier, whose multicast comes back too.
    hears_echoes: bool,
    /// `None` in a run before carrier, which has the adapter to itself.
    recheck: Option<Recheck>,
    handle: HandleId,
    /// Two limited members cannot talk, and so one cannot hear itself.
    can_loop: bool,
    longest: usize,
    /// Whether the adapter has hooks for the cache, of which wrong data then points to one.
    has_cache: bool,
    step: Step,
    end_of_round: Timer,
    good_rounds: u8,
    empty_rounds: u8,
    /// This round's sends that are still out, that succeeded, and that came back.
    sending: usize,
    sent: usize,
    heard: usize,
    verified: usize,
}

/// What a run beside the traffic has to remember.
struct Recheck {
    /// A send slot that has failed, which is tried beside the samples.
    suspect: Option<usize>,
    /// Told at the end of the round, so that the rest of the round is not taken for traffic.
    fault: Option<Error>,
    /// The last error of a receive, and whether any receive has succeeded.
    receive_error: Option<WorkError>,
    has_received: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Looping,
    /// A send could not be read. Whether the adapter can write is still to be found out.
    Unreadable,
    InlineSent,
}

fn samples(slots: usize) -> impl Iterator<Item = usize> {
    let count = SAMPLES.min(slots);
    (0..count).map(move |sample| sample * (slots - 1) / (count - 1))
}

impl Run {
    /// Takes over the caller's hold on the queue pair.
    pub fn new(
        cx: &mut Context<impl Adapter>,
        (queue, pkey): (QueueId, PKey),
        max_mtu: Mtu,
    ) -> Result<Self, Error> {
        let (port, transport) = (*cx.transport.port(), &mut cx.transport);
        let route = GlobalRoute { gid: port.gid, ..GlobalRoute::default() };
        let handle = transport.create_handle(&Path { lid: port.lid, route, ..Path::default() });
        Ok(Self {
            queue,
            hears_echoes: false,
            recheck: None,
            handle: handle.inspect_err(|_| transport.release_queue(queue))?,
            can_loop: pkey.is_full_member(),
            longest: port.mtu.min(max_mtu).min(Mtu::BYTES_4096).bytes(),
            has_cache: transport.has_cache(),
            step: Step::Looping,
            end_of_round: Timer::default(),
            good_rounds: 0,
            empty_rounds: 0,
            sending: 0,
            sent: 0,
            heard: 0,
            verified: 0,
        })
    }

    pub fn beside_traffic(self, hears_echoes: bool, suspect: Option<usize>) -> Self {
        let recheck = Recheck { suspect, fault: None, receive_error: None, has_received: false };
        Self { hears_echoes, recheck: Some(recheck), ..self }
    }

    pub fn end(self, cx: &mut Context<impl Adapter>) {
        cx.transport.disown_handle(self.handle);
        cx.transport.release_queue(self.queue);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.end_of_round.due()
    }

    /// What it has shown, if it has passed.
    pub fn result(&self) -> Probe {
        if self.can_loop { Probe::Verified(self.verified) } else { Probe::SendsOnly }
    }

    pub fn start_round(&mut self, cx: &mut Context<impl Adapter>) {
        let len = self.longest - usize::from(self.good_rounds + self.empty_rounds);
        if self.recheck.is_none() {
            post_receives(cx);
        }
        // A limited member sends to a QPN that nobody has, which causes no P_Key violation.
        let nobody = Qpn::new(Qpn::MULTICAST.get() - 1);
        let to = if self.can_loop { cx.transport.qpn(self.queue) } else { nobody };
        (self.sending, self.sent, self.heard) = (0, 0, 0);
        let suspect = self.recheck.as_ref().and_then(|recheck| recheck.suspect);
        for index in suspect.into_iter().chain(samples(cx.transport.send_pool().slots())) {
            let pool = cx.transport.send_pool_mut();
            // Traffic may have the sample, and then any other slot will do.
            let slot =
                pool.take_at(index).or_else(|| self.recheck.as_ref().and_then(|_| pool.take()));
            let Some(slot) = slot else { continue };
            pattern::write(&mut pool.bytes_mut(&slot)[PAYLOAD..][..len], self.sending as u8);
            cx.transport.stage(slot, PAYLOAD..PAYLOAD + len, (self.queue, self.handle, to));
            self.sending += 1;
        }
        let timeout = if self.sending > 0 { SEND_TIMEOUT } else { LOOP_TIMEOUT };
        self.end_of_round.no_later_than(cx.now + timeout);
    }

    /// Ends a round that is complete or out of time. `None` if the run goes on.
    pub fn poll(&mut self, cx: &mut Context<impl Adapter>) -> Result<Option<Outcome>, Error> {
        if !self.end_of_round.fire(cx.now) {
            return Ok(None);
        }
        if let Some(fault) = self.recheck.as_mut().and_then(|recheck| recheck.fault.take()) {
            return Err(fault);
        }
        match self.step {
            // Behind traffic they may only be slow. The transport's watchdog judges that.
            Step::Looping if self.sending > 0 && self.recheck.is_some() => {
                return Ok(Some(Outcome::Unanswered));
            }
            Step::Looping if self.sending > 0 => {
                let seconds = SEND_TIMEOUT.secs();
                return Err(incoherent(format_args!(
                    "no completion for the probe's sends appeared in {seconds} s"
                )));
            }
            Step::Looping if self.heard > 0 || (!self.can_loop && self.sent > 0) => {
                self.good_rounds += 1;
            }
            Step::Looping => self.empty_rounds += 1,
            Step::Unreadable if self.sending == 0 && self.can_loop && self.recheck.is_none() => {
                return self.send_inline(cx).map(|()| None);
            }
            Step::Unreadable | Step::InlineSent => return Err(pattern::cannot_read(None)),
        }
        if self.good_rounds == ROUNDS {
            return Ok(Some(Outcome::Passed));
        }
        if self.empty_rounds < PATIENCE {
            self.start_round(cx);
            return Ok(None);
        }
        match self.recheck {
            Some(Recheck { receive_error: Some(error), has_received: false, .. }) => {
                Err(pattern::failed("receive", error))
            }
            _ => Ok(Some(Outcome::Unanswered)),
        }
    }

    /// Whether the completion is that of one of the run's sends, or holds one of its datagrams.
    pub fn owns(&self, cx: &Context<impl Adapter>, done: &Finished) -> bool {
        match *done {
            Finished::Sent { handle, .. } | Finished::SendFailed { handle, .. } => {
                handle == self.handle
            }
            // A queue pair of another port can have the same number, and so can one just closed.
            Finished::Received(_, Received { queue, source_lid, source_qpn, has_grh, .. }) => {
                let (lid, qpn) = (cx.transport.port().lid, cx.transport.qpn(self.queue));
                (queue, source_lid, source_qpn) == (qpn, lid, qpn)
                    && !(self.hears_echoes && has_grh)
            }
            Finished::ReceiveFailed { .. } => false,
        }
    }

    /// Beside the traffic this returns no error, but keeps the first for the end of the round.
    pub fn finish(&mut self, cx: &Context<impl Adapter>, done: &Finished) -> Result<(), Error> {
        let is_own = self.owns(cx, done);
        if let Some(recheck) = &mut self.recheck {
            match *done {
                Finished::Received(..) => recheck.has_received = true,
                // A datagram that is too long is a peer's doing.
                Finished::ReceiveFailed {
                    error: WorkError::Flushed | WorkError::Length, ..
                } => {}
                Finished::ReceiveFailed { error, .. } => recheck.receive_error = Some(error),
                _ => {}
            }
        }
        let result = match *done {
            Finished::Sent { .. } if is_own => self.count_send(Ok(())),
            Finished::SendFailed { error, .. } if is_own => self.count_send(Err(error)),
            Finished::Received(ref slot, received) if is_own => {
                let bytes = cx.transport.receive_pool().bytes(slot);
                let payload = &bytes[PAYLOAD..GRH + received.len as usize];
                if self.step == Step::InlineSent && payload.len() != INLINE_LEN {
                    return Ok(());
                }
                let checked = pattern::check(payload);
                // Beside the traffic, receive slots are not filled beforehand.
                let can_tell = self.has_cache && self.recheck.is_none();
                self.count_receive(checked.map_err(|how| match can_tell {
                    true => pattern::hook_to_blame(payload, &how),
                    false => pattern::damaged(slot.index(), &how),
                }))
            }
            Finished::ReceiveFailed { slot, error: error @ WorkError::Protection } => {
                let evidence = format_args!("a receive into slot {slot} failed with a {error}");
                self.count_receive(Err(pattern::cannot_write(evidence)))
            }
            // Beside the traffic it is a verdict only if nothing is received at all.
            Finished::ReceiveFailed { error, .. }
                if error != WorkError::Flushed && self.recheck.is_none() =>
            {
                self.count_receive(Err(pattern::failed("receive", error)))
            }
            _ => return Ok(()),
        };
        match (result, &mut self.recheck) {
            (Err(error), Some(recheck)) => _ = recheck.fault.get_or_insert(error),
            (result, _) => result?,
        }
        if self.sending == 0 {
            let is_complete = match self.step {
                Step::Looping => self.sent > 0 && (self.heard >= self.sent || !self.can_loop),
                Step::Unreadable => true,
                Step::InlineSent => false,
            };
            // A lost datagram is no DMA fault, so the round waits only a moment for missing ones.
            let wait = if is_complete { Duration::ZERO } else { LOOP_TIMEOUT };
            self.end_of_round.no_later_than(cx.now + wait);
        }
        Ok(())
    }

    fn count_send(&mut self, result: Result<(), WorkError>) -> Result<(), Error> {
        self.sending -= 1;
        match result {
            Ok(()) => self.sent += 1,
            Err(WorkError::Flushed) => {}
            Err(_) if self.step == Step::InlineSent => {}
            Err(WorkError::Protection) => self.step = Step::Unreadable,
            Err(error) => return Err(pattern::failed("send", error)),
        }
        Ok(())
    }

    fn count_receive(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        if self.step == Step::InlineSent {
            return Err(pattern::cannot_read(Some(result.is_ok())));
        }
        result?;
        self.heard += 1;
        self.verified += 1;
        Ok(())
    }

    /// The CPU copies this one to the adapter, so it arrives even if the adapter cannot read the pool.
    fn send_inline(&mut self, cx: &mut Context<impl Adapter>) -> Result<(), Error> {
        (self.step, self.sending) = (Step::InlineSent, 1);
        let is_ready = matches!(cx.transport.restart_queues(&mut cx.counters)?, Restart::Done);
        let pool = cx.transport.send_pool_mut();
        let slot = is_ready.then(|| pool.take()).flatten();
        let slot = slot.ok_or_else(|| pattern::cannot_read(None))?;
        let bytes = PAYLOAD..PAYLOAD + INLINE_LEN;
        pattern::write(&mut pool.bytes_mut(&slot)[bytes.clone()], 0);
        post_receives(cx);
        self.end_of_round.no_later_than(cx.now + SEND_TIMEOUT);
        let refused = cx.transport.post_inline(slot, bytes, (self.queue, self.handle));
        refused.map_or(Ok(()), |failure| self.finish(cx, &failure))
    }
}

fn post_receives(cx: &mut Context<impl Adapter>) {
    let slots = samples(cx.transport.receive_pool().slots());
    cx.transport.post_filled_receives(slots, pattern::POISON);
}
