//! Passes things to one thread, in order, and wakes it if it sleeps.
//!
//! `tests/hatch` checks this file under loom, with loom's own mutex and doorbell.

use std::collections::VecDeque;
use std::mem;
use std::sync::PoisonError;

use super::{Doorbell, Mutex};

/// How soon the receiver is to know of something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// An empty tray, of which it may have enough.
    Routine,
    Urgent,
}

pub struct Hatch<T> {
    /// It is held only to move a few items, never over a system call.
    state: Mutex<State<T>>,
    pub bell: Doorbell,
}

struct State<T> {
    items: VecDeque<T>,
    most_urgent: Option<Urgency>,
    /// The least for which the receiver, which may be asleep, wants the bell.
    rings_for: Option<Urgency>,
}

impl<T> Hatch<T> {
    /// It allocates no more while at most `capacity` items wait.
    pub fn new(capacity: usize, bell: Doorbell) -> Self {
        let items = VecDeque::with_capacity(capacity);
        Self { state: Mutex::new(State { items, most_urgent: None, rings_for: None }), bell }
    }

    pub fn put(&self, item: T, urgency: Urgency) {
        let rings = self.with(|state| {
            state.items.push_back(item);
            state.most_urgent = state.most_urgent.max(Some(urgency));
            state.rings_for.take_if(|least| *least <= urgency).is_some()
        });
        if rings {
            self.bell.ring();
        }
    }

    /// Exchanges what waits for `empty`, which has the hatch's capacity.
    pub fn take_all(&self, empty: &mut VecDeque<T>) {
        self.with(|state| {
            (state.most_urgent, state.rings_for) = (None, None);
            mem::swap(&mut state.items, empty);
        });
    }

    /// Returns whether the receiver may sleep until the bell rings, which it does for the first
    /// item that is `least` urgent or more.
    pub fn arm(&self, least: Urgency) -> bool {
        self.with(|state| {
            state.rings_for = (state.most_urgent < Some(least)).then_some(least);
            state.rings_for.is_some()
        })
    }

    fn with<R>(&self, access: impl FnOnce(&mut State<T>) -> R) -> R {
        access(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
