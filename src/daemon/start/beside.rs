//! A start beside a running driver, which carries the traffic until this one is ready for all of it.
//!
//! Until the farewell this one only adds to the interface, so that it harms nothing by failing at
//! any moment. That takes root until then.

use std::sync::Arc;

use anyhow::ensure;

use super::{Privileges, open_guests};
use crate::daemon::capture::PendingCapture;
use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::control::sockets::Sockets;
use crate::daemon::event_loop::EventLoop;
use crate::daemon::frontend::Tap;
use crate::daemon::handover::{Descriptor, Takeover};
use crate::daemon::hints::Notebook;
use crate::daemon::process::systemd::Supervisor;
use crate::daemon::{Launch, port};

/// Returns a driver that is on duty. After an error the predecessor still is.
pub fn beside(
    takeover: &Takeover,
    mut launch: Launch,
    mailbox: &'static Mailbox,
) -> anyhow::Result<EventLoop> {
    let (is_reload, privileges) = (takeover.is_reload(), Privileges::new(&launch)?);
    let (offer, tap, mut descriptors) = takeover.offer()?;
    if launch.file.is_none() {
        let settings = &mut launch.settings;
        offer.setup.fill_gaps(settings);
        if settings.vhost_user.is_empty() {
            settings.vhost_user = offer.guests.iter().map(|it| it.path.clone()).collect();
        }
        let group = || offer.guests.first()?.group.clone();
        settings.vhost_user_group = settings.vhost_user_group.take().or_else(group);
    }
    let settings = &launch.settings;
    ensure!(
        !is_reload || settings.name().as_str() == offer.interface,
        "a reload cannot change the interface from {} to {}; stop the driver and start it again",
        offer.interface,
        settings.name()
    );
    let supervisor =
        if is_reload { Supervisor::as_successor() } else { Supervisor::from_environment() };
    let is_patient = supervisor.is_present();
    let queues = std::iter::from_fn(|| descriptors.take(Descriptor::Queue)).collect();
    let tap = Tap::adopt(tap, queues, &offer.setup)?;
    let guests = open_guests(settings, &offer.guests)?;
    let notebook = Notebook::open(&settings.name());
    let runtime = port::open_beside(settings, &offer.port)?;
    let mut driver = EventLoop::new(settings, tap, runtime, mailbox, supervisor);
    let theirs = descriptors.take(Descriptor::Capture);
    let create = |path| PendingCapture::create(path, theirs, driver.runtime());
    let capture = settings.capture.clone().map(create).transpose()?;

    let (wanted, additions) = driver.prepare(settings, &offer)?;
    let relieve = || {
        let sockets =
            Sockets::inherit(&mut descriptors, offer.metrics, settings.metrics, is_patient)?;
        privileges.check()?;
        let (capture, scribe) = capture.map(PendingCapture::make_room).transpose()?.unzip();
        // Multicast that arrives after this poll is ours to deliver.
        driver.runtime().poll();
        let heritage = takeover.relieve()?;
        capture.into_iter().for_each(|capture| driver.record(capture));
        driver.take_duty(heritage.as_deref());
        let parting = takeover.carry(|| driver.serve_on_probation())?;
        anyhow::Ok((Arc::new(sockets), scribe, parting))
    };
    let (sockets, scribe, mut parting) = relieve().inspect_err(|_| {
        driver.runtime().stand_by();
        additions.undo();
    })?;

    let outcome = driver.succeed(settings, wanted, &parting.farewell).and(driver.welcome(guests));
    privileges.give_up(&mut driver)?;
    parting.hold_lifeline(mailbox);
    scribe.into_iter().for_each(|scribe| scribe.start(parting.farewell.is_capture_whole));
    if !is_reload {
        driver.deposit_interface();
    }
    driver.keep_hints(notebook, None);
    privileges.open_doors(sockets, offer.renewals, mailbox);
    driver.log_arrival();
    parting.answer_client(outcome);
    Ok(driver)
}
