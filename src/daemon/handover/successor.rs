//! The handover as the new process goes through it.

use std::os::fd::OwnedFd;
use std::process;
use std::time::{Duration, Instant};

use ipoib_netstack::internal::Heritage;

use super::channel::{Broken, Channel, Descriptors};
use super::message::{Descriptor, Farewell, Message, Offer};
use super::{anchor, request, starter};
use crate::daemon::control::drivers::{self, PATIENCE, Unreachable};
use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::host::InterfaceName;
use crate::os_error::in_full;

const WHO: &str = "the running driver";
/// More than the predecessor takes for any step, the delivery of stragglers included.
const STEP_LIMIT: Duration = Duration::from_secs(15);
/// For the rest of a message that has begun to arrive.
const WORD_LIMIT: Duration = Duration::from_millis(500);

pub struct Takeover {
    channel: Channel,
    is_reload: bool,
}

/// What a predecessor leaves behind.
#[derive(Default)]
pub struct Parting {
    pub farewell: Farewell,
    descriptors: Descriptors,
}

impl Takeover {
    /// If a reload has launched this process: also the text to use instead of the file's, if any.
    pub fn launched() -> anyhow::Result<Option<(Self, Option<String>)>> {
        Ok(starter::launched()?.map(|(channel, file)| (Self { channel, is_reload: true }, file)))
    }

    /// `None` if the interface has no driver.
    pub fn of(interface: &InterfaceName) -> anyhow::Result<Option<Self>> {
        match drivers::find(Some(interface), Instant::now() + PATIENCE) {
            Err(Unreachable::NoInterface(_) | Unreachable::NoDriver(_)) => Ok(None),
            found => Ok(Some(Self { channel: request::call(found?)?, is_reload: false })),
        }
    }

    pub fn is_reload(&self) -> bool {
        self.is_reload
    }

    /// The predecessor's state, its TAP, and its other descriptors.
    pub fn offer(&self) -> anyhow::Result<(Box<Offer>, OwnedFd, Descriptors)> {
        let receive = || match request::request(&self.channel, &Message::TakeOver {})? {
            (Message::Offer(offer), mut others) => {
                Ok((offer, others.require(Descriptor::Tap)?, others))
            }
            _ => Err(Broken::out_of_turn()),
        };
        receive().map_err(|broken| broken.blame(WHO))
    }

    /// Has the predecessor stop carrying traffic. Returns its last state, unless it has ended.
    pub fn relieve(&self) -> anyhow::Result<Option<Box<Heritage>>> {
        // After a failure to send, what is left to read says more.
        let _ = self.channel.send(&Message::Ready { pid: process::id() });
        let duty = || match self.channel.receive(STEP_LIMIT)? {
            // If this process was held up, the predecessor has withdrawn the duty since.
            Message::Duty(heritage) => {
                self.channel.expect_silence(Duration::ZERO).map(|()| heritage)
            }
            _ => Err(Broken::out_of_turn()),
        };
        self.unless_orphaned(duty())
    }

    /// Calls `serve`, which must return soon, until the predecessor has gone for good. After an
    /// error that one carries on, or was told to stop, and this process must end.
    pub fn carry(&self, mut serve: impl FnMut() -> anyhow::Result<()>) -> anyhow::Result<Parting> {
        let start = Instant::now();
        let last_word = loop {
            // A failure shows in what is left to read.
            let _ = self.channel.send(&Message::Carrying {});
            while !self.channel.has_news(Duration::ZERO) && start.elapsed() < STEP_LIMIT {
                serve()?;
            }
            match self.channel.receive_with(Some(WORD_LIMIT)) {
                Ok((Message::Parting {}, _)) => {}
                Ok((Message::Farewell(farewell), descriptors)) => {
                    break Ok(Parting { farewell: *farewell, descriptors });
                }
                Ok(_) => break Err(Broken::out_of_turn()),
                // It hangs, and will depart if it ever goes on.
                Err(Broken::Silent) => break Ok(Parting::default()),
                Err(broken) => break Err(broken),
            }
        };
        Ok(self.unless_orphaned(last_word)?.unwrap_or_default())
    }

    /// Tells the predecessor why this process gives up. Returns whether it is still there.
    pub fn give_up(&self, error: &anyhow::Error) -> bool {
        self.channel.refuse(in_full(error))
    }

    /// A takeover goes on without a predecessor that has ended. A reload is part of the same
    /// service, and ends with it.
    fn unless_orphaned<T>(&self, result: Result<T, Broken>) -> anyhow::Result<Option<T>> {
        match result {
            Err(Broken::Gone) if !self.is_reload => Ok(None),
            result => result.map(Some).map_err(|broken| broken.blame(WHO)),
        }
    }
}

impl Parting {
    /// Starts a thread, if there is a first process to be tied to.
    pub fn hold_lifeline(&mut self, mailbox: &'static Mailbox) {
        if let Some(lifeline) = self.descriptors.take(Descriptor::Lifeline) {
            anchor::hold(lifeline, mailbox);
        }
    }

    /// Tells the `ipoib reload` that waits, if one does, whether the interface has the new settings.
    pub fn answer_client(mut self, outcome: anyhow::Result<()>) {
        let client = self.descriptors.take(Descriptor::Client).map(Channel::new);
        if let Err(error) = &outcome {
            log::warn!("{}", in_full(error));
        }
        // One that has gone needs no answer.
        let _ = client.map(|client| match outcome {
            Ok(()) => client.send(&Message::Reloaded {}).is_ok(),
            Err(error) => client.refuse(in_full(&error)),
        });
    }
}
