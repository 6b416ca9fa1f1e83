//! The thread that waits for the kernel: it sets the interface's appearance, and tells the event
//! loop what the host has done.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

use super::control::mailbox::{Command, Mailbox};
use super::frontend::{Appearance, Controls, Refusal};
use super::host::{HostView, Watch};
use super::process::threads::{Doorbell, spawn};

/// A burst of changes is read once.
const SHORTEST_REST: Duration = Duration::from_millis(10);
/// The rest after a reading, as a multiple of its CPU time. A busy host gets a twentieth of a core.
const REST_FACTOR: u32 = 20;
const LOSS: &str = "status, announcements and groups lag behind the host";

/// The event loop's end.
pub enum Monitor {
    /// The caller waits for the kernel itself: during the start, or for want of a thread.
    Inline(Controls),
    Thread(Arc<Orders>),
}

pub struct Orders {
    /// Held only to copy it.
    appearance: Mutex<Option<Appearance>>,
    doorbell: Doorbell,
    refusal: Option<Refusal>,
    is_dismissed: AtomicBool,
}

impl Monitor {
    pub fn new(controls: Controls) -> Self {
        Self::Inline(controls)
    }

    pub fn show(&mut self, appearance: Appearance) {
        match self {
            Self::Inline(controls) => controls.show(appearance),
            Self::Thread(orders) => {
                orders.exchange(Some(appearance));
                orders.doorbell.ring();
            }
        }
    }

    /// Only before [`Monitor::start`].
    pub fn leave_refusals_to_a_reload(&mut self) {
        if let Self::Inline(controls) = self {
            controls.leave_refusals_to_a_reload();
        }
    }

    /// Whether a change of the interface has been left to a reload. The mailbox rings when that
    /// becomes so.
    pub fn needs_privilege(&self) -> bool {
        is_set(match self {
            Self::Inline(controls) => controls.refusal(),
            Self::Thread(orders) => orders.refusal.as_ref(),
        })
    }

    /// The present view in place of `assumed`, with no thread to keep it up to date.
    pub fn look(&self, assumed: Arc<HostView>) -> Option<Arc<HostView>> {
        self.first_reading(assumed).map(|worker| worker.view)
    }

    fn first_reading(&self, assumed: Arc<HostView>) -> Option<Worker> {
        let Self::Inline(controls) = self else { return None };
        let mut worker = Worker::new(controls.clone(), assumed).inspect_err(warn).ok()?;
        worker.read();
        Some(worker)
    }

    /// Returns the present view in place of `assumed`, if later ones will follow in `mailbox`.
    pub fn start(
        &mut self,
        assumed: Arc<HostView>,
        mailbox: &'static Mailbox,
    ) -> Option<Arc<HostView>> {
        let worker = self.first_reading(assumed)?;
        let (view, orders) = (worker.view.clone(), worker.orders.clone());
        spawn("monitor", LOSS, move || worker.run(mailbox)).then(|| {
            *self = Self::Thread(orders);
            view
        })
    }
}

/// The thread ends too, without being waited for.
impl Drop for Monitor {
    fn drop(&mut self) {
        if let Self::Thread(orders) = self {
            orders.is_dismissed.store(true, Ordering::Release);
            orders.doorbell.ring();
        }
    }
}

impl Orders {
    fn exchange(&self, new: Option<Appearance>) -> Option<Appearance> {
        mem::replace(&mut self.appearance.lock().unwrap_or_else(PoisonError::into_inner), new)
    }
}

struct Worker {
    controls: Controls,
    watch: Watch,
    orders: Arc<Orders>,
    view: Arc<HostView>,
    is_failing: bool,
}

impl Worker {
    fn new(controls: Controls, view: Arc<HostView>) -> io::Result<Self> {
        let orders = Arc::new(Orders {
            appearance: Mutex::default(),
            doorbell: Doorbell::new()?,
            refusal: controls.refusal().cloned(),
            is_dismissed: AtomicBool::new(false),
        });
        let watch = Watch::new(controls.interface())?;
        Ok(Self { controls, watch, orders, view, is_failing: false })
    }

    fn run(mut self, mailbox: &Mailbox) {
        let mut has_told_need = false;
        loop {
            self.orders.doorbell.silence();
            if self.orders.is_dismissed.load(Ordering::Acquire) {
                return;
            }
            if let Some(appearance) = self.orders.exchange(None) {
                self.controls.show(appearance);
                self.watch.doubt_interfaces();
            }
            let before = cpu_time();
            let has_changed = self.read();
            self.controls.keep_link_local(&self.view.addresses);
            let has_need = is_set(self.controls.refusal());
            if mem::replace(&mut has_told_need, has_need) != has_need || has_changed {
                mailbox.send(Command::HostChanged(self.view.clone()));
            }
            let rest = SHORTEST_REST.max(cpu_time().saturating_sub(before) * REST_FACTOR);
            // An order ends both waits.
            let doorbell = PollFd::new(&self.orders.doorbell, PollFlags::IN);
            wait(&mut [doorbell.clone()], rest);
            let changes = PollFd::new(&self.watch, PollFlags::IN);
            wait(&mut [doorbell, changes], self.watch.deadline() - Instant::now());
        }
    }

    /// Returns whether the view has changed. After a failure it stays, and the next call tries again.
    fn read(&mut self) -> bool {
        let result = self.watch.view(&self.view, || self.controls.is_up());
        let was_failing = mem::replace(&mut self.is_failing, result.is_err());
        match result {
            Ok(Some(view)) if view != *self.view => {
                log_change(&self.view, &view);
                self.view = view.into();
                return true;
            }
            Err(error) if !was_failing => warn(&error),
            _ => {}
        }
        false
    }
}

fn is_set(refusal: Option<&Refusal>) -> bool {
    refusal.is_some_and(|refusal| refusal.load(Ordering::Relaxed))
}

fn log_change(old: &HostView, new: &HostView) {
    let name = &new.name;
    if new.is_elsewhere && !old.is_elsewhere {
        log::warn!(
            "{name} has left this network namespace, so {LOSS}; start the driver in the \
             namespace where the interface is to live"
        );
    }
    if old.name != *name {
        log::info!("{} is now called {name}", old.name);
    }
    // The link logs why it has no carrier.
    let [before, now] =
        [old, new].map(|view| view.obstacle.as_ref().filter(|it| it.is_the_hosts()));
    match now {
        Some(obstacle) if before != now => log::info!("{name} is down: {obstacle}"),
        None if before.is_some() => log::info!("{name} is no longer held down by the host"),
        _ => {}
    }
}

fn warn(error: &io::Error) {
    log::warn!(
        "cannot watch the interface: {error}, so {LOSS}; check the limits of open files \
         (ulimit -n) and memory"
    );
}

/// An interruption or any other failure only shortens the wait.
fn wait(watched: &mut [PollFd<'_>], limit: Duration) {
    let _ = poll(watched, Timespec::try_from(limit).ok().as_ref());
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
