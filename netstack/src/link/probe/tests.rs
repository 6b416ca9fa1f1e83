//! The probe on a bare transport.

use super::run::{ROUNDS, SAMPLES};
use super::{DmaProbe, Outcome};
use crate::adapter::WorkError;
use crate::link::transport::Context;
use crate::link::transport::tests::Loopback;
use crate::report::Probe;
use crate::{Error, Mtu, PKey};

fn run(probe: &mut DmaProbe, cx: &mut Context<Loopback>, pkey: u16) -> Result<Outcome, Error> {
    probe.start(cx, (0, PKey::new(pkey)), Mtu::BYTES_2048)?;
    loop {
        for done in cx.exchange() {
            probe.finish(cx, done)?;
        }
        cx.now = probe.deadline().expect("a running probe has a deadline");
        if let Some(outcome) = probe.poll(cx)? {
            return Ok(outcome);
        }
    }
}

#[test]
fn a_probe_that_has_passed_leaves_nothing_behind_and_can_run_again() {
    let (mut probe, mut cx) = (DmaProbe::default(), Context::for_test());
    assert_eq!(run(&mut probe, &mut cx, 0xffff), Ok(Outcome::Passed));
    assert_eq!(probe.result(), Some(Probe::Verified(SAMPLES * usize::from(ROUNDS))));
    assert_eq!((cx.adapter().queues.len(), cx.transport.audit(0, 0)), (0, Ok(())));

    cx.adapter().skips_writes = true;
    let error = run(&mut probe, &mut cx, 0xffff).unwrap_err();
    assert!(error.cause().starts_with("the adapter cannot write this memory"), "{error}");
    assert_eq!(probe.result(), None);
}

#[test]
fn a_limited_member_passes_on_its_sends_alone() {
    let (mut probe, mut cx) = (DmaProbe::default(), Context::for_test());
    assert_eq!(run(&mut probe, &mut cx, 0x7fff), Ok(Outcome::Passed));
    assert_eq!(probe.result(), Some(Probe::SendsOnly));
}

#[test]
fn lost_datagrams_are_no_verdict_on_the_memory() {
    let (mut probe, mut cx) = (DmaProbe::default(), Context::for_test());
    cx.adapter().loses_datagrams = true;
    assert_eq!(run(&mut probe, &mut cx, 0xffff), Ok(Outcome::Unanswered));
    assert_eq!((probe.result(), probe.is_running()), (None, false));
}

#[test]
fn a_protection_error_on_a_send_means_unreadable_memory() {
    let (mut probe, mut cx) = (DmaProbe::default(), Context::for_test());
    cx.adapter().send_error = Some(WorkError::Protection);
    let error = run(&mut probe, &mut cx, 0xffff).unwrap_err();
    assert!(error.cause().starts_with("the adapter cannot read this memory"), "{error}");
}
