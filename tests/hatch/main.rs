//! The hand-over between the link's thread and a worker, under loom: in every interleaving, each
//! item has one owner, arrives in order, and wakes a receiver that wants it.

#[path = "../../src/daemon/frontend/crew/hatch.rs"]
mod hatch;

use std::collections::VecDeque;

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use self::hatch::{Hatch, Urgency};

/// An eventfd, with a wait in place of `poll`. Loom reports a wait that nothing ends.
#[derive(Default)]
pub struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait_and_silence(&self) {
        let mut has_rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *has_rung) {
            has_rung = self.1.wait(has_rung).unwrap();
        }
    }
}

fn hatch<T>() -> Arc<Hatch<T>> {
    Arc::new(Hatch::new(4, Doorbell::default()))
}

/// The loop of either thread. It ends once `take` has had `count` items.
fn receive<T>(hatch: &Hatch<T>, least: Urgency, mut count: usize, mut take: impl FnMut(T)) {
    let mut items = VecDeque::new();
    while count > 0 {
        if hatch.arm(least) {
            hatch.bell.wait_and_silence();
        }
        hatch.take_all(&mut items);
        count -= items.drain(..).map(&mut take).count();
    }
}

/// Loom fails the test if two threads' uses of the slot are not ordered.
#[allow(unsafe_code)]
fn add_one(slot: &UnsafeCell<u8>) -> u8 {
    // SAFETY: loom checks just this.
    slot.with_mut(|byte| unsafe { byte.replace(*byte + 1) })
}

#[test]
fn slots_go_to_a_worker_and_back_in_order_with_one_owner() {
    loom::model(|| {
        let slots = Arc::new([UnsafeCell::new(0), UnsafeCell::new(0)]);
        let (orders, reports) = (hatch::<usize>(), hatch());
        let shared = (slots.clone(), orders.clone(), reports.clone());
        let worker = thread::spawn(move || {
            let (slots, orders, reports) = shared;
            receive(&orders, Urgency::Urgent, 2, |index| {
                assert_eq!(add_one(&slots[index]), 1);
                reports.put(index, Urgency::Routine);
            });
        });
        for index in 0..2 {
            add_one(&slots[index]);
            orders.put(index, Urgency::Urgent);
        }
        let mut returned = Vec::new();
        receive(&reports, Urgency::Routine, 2, |index| {
            returned.push((index, add_one(&slots[index])))
        });
        assert_eq!(returned, [(0, 2), (1, 2)]);
        worker.join().unwrap();
    });
}

#[test]
fn routine_items_of_two_workers_arrive_with_their_urgent_ones() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let reports = hatch();
        let workers = [0, 10].map(|first| {
            let reports = reports.clone();
            thread::spawn(move || {
                reports.put(first, Urgency::Routine);
                reports.put(first + 1, Urgency::Urgent);
            })
        });
        let mut arrived = Vec::new();
        receive(&reports, Urgency::Urgent, 4, |item| arrived.push(item));
        arrived.sort_by_key(|item| item / 10);
        assert_eq!(arrived, [0, 1, 10, 11]);
        workers.into_iter().for_each(|worker| worker.join().unwrap());
    });
}

#[test]
fn a_routine_item_wakes_only_a_receiver_that_has_asked_for_those() {
    loom::model(|| {
        let hatch = hatch();
        assert!(hatch.arm(Urgency::Urgent));
        hatch.put((), Urgency::Routine);
        assert!(!*hatch.bell.0.lock().unwrap());
        assert!(!hatch.arm(Urgency::Routine));
    });
}
