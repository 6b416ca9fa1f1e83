//! What a link does with the completions of its traffic.

use super::parts::Parts;
use super::transport::Finished;
use super::{Activity, Health, recheck, rx};
use crate::Error;
use crate::adapter::{Adapter, Management};
use crate::wire::datagram::GRH_LEN;

/// As a function of its own, the compiler knows that nothing else changes the parts.
#[inline(never)]
pub(super) fn finish_batch(
    parts: &mut Parts<impl Adapter + Management>,
    health: &mut Health,
    count: usize,
    activity: &mut Activity,
) -> Result<(), Error> {
    let mut streak = rx::Streak::default();
    for _ in 0..count {
        let Some(done) = parts.cx.transport.finish() else {
            streak.end(parts);
            return Err(parts.cx.transport.impossible());
        };
        finish_traffic(parts, health, done, &mut streak, activity);
    }
    streak.end(parts);
    Ok(())
}

#[inline(always)]
pub(super) fn finish_traffic(
    parts: &mut Parts<impl Adapter + Management>,
    health: &mut Health,
    done: Finished,
    streak: &mut rx::Streak,
    activity: &mut Activity,
) {
    let cx = &mut parts.cx;
    match done {
        Finished::Sent { len, .. } => {
            cx.counters.sent_packets += 1;
            cx.counters.sent_bytes += u64::from(len);
        }
        Finished::Received(slot, received) => {
            cx.counters.received_packets += 1;
            cx.counters.received_bytes += u64::from(received.len) - GRH_LEN as u64;
            let index = slot.index();
            if let Err(reason) = rx::receive(parts, slot, received, streak) {
                activity.dropped = Some(parts.cx.counters.count_drop(reason));
                recheck::weigh_drop(parts, health, reason, index);
            }
        }
        failure => {
            cx.transport.count_failure(&mut cx.counters, &failure);
            health.saw_failure(&failure, cx.counters.received_packets, cx.now);
        }
    }
}
