//! The process that keeps root for a reload, while the driver gives it up.
//!
//! It learns its one command line while the driver still has root. After that the driver can only
//! ask it to run that command, or to end what it ran.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{env, io, path};

use super::channel::{Broken, Channel};
use super::message::{Descriptor, Message};

/// The starter's `argv[0]`, by which the binary knows that it is one.
const NAME: &str = "ipoib-starter";
/// Set for a successor, whose standard input is then a channel from the starter.
const LAUNCHED: &str = "IPOIB_RELOADING";

/// The driver's end. The starter exits when it is closed.
pub struct Starter {
    channel: Channel,
    process: Child,
}

impl Starter {
    /// `file` is the text of the configuration in use.
    pub fn spawn(file: String) -> anyhow::Result<Self> {
        // The path as it was typed, since an upgrade may replace the file or a link to it.
        let program = path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()))?;
        let (channel, far) = Channel::pair()?;
        let process = Command::new(&program).arg0(NAME).stdin(far).spawn()?;
        let arguments = env::args_os().skip(1).collect();
        let recipe = Message::Recipe { program: program.into(), arguments, file };
        channel.send(&recipe).map_err(|broken| broken.blame(NAME))?;
        Ok(Self { channel, process })
    }

    /// Returns a channel to a new successor.
    pub(super) fn start(&self, rereads: bool) -> anyhow::Result<Channel> {
        let (channel, far) = Channel::pair()?;
        let descriptors = [(Descriptor::Channel, far.as_fd())];
        self.channel.send_with(&Message::Start { rereads }, &descriptors).map_err(|_| {
            anyhow::anyhow!(
                "the process {NAME}, which reloads the driver, has ended; use `ipoib up \
                 --takeover`, or restart the driver"
            )
        })?;
        Ok(channel)
    }

    pub(super) fn abandon(&self) {
        // A starter that has gone is reported at the next reload.
        let _ = self.channel.send(&Message::Abandon {});
    }

    /// Waits for it to exit, which makes the successor a child of the service manager.
    pub(super) fn dismiss(self) {
        let Self { channel, mut process } = self;
        drop(channel);
        drop(process.wait());
    }
}

pub fn is_this_process() -> bool {
    env::args_os().next().is_some_and(|name| name == NAME)
}

/// The whole of the starter process. It ends with the driver.
pub fn run() {
    // Else `ps` shows it under the driver's name.
    let _ = rustix::thread::set_name(c"ipoib-starter");
    let Ok(driver) = standard_input() else { return };
    let Ok((Message::Recipe { program, arguments, file }, _)) = driver.receive_with(None) else {
        return;
    };
    let mut successor = None::<Child>;
    while let Ok((message, mut descriptors)) = driver.receive_with(None) {
        if let Some(mut failed) = successor.take() {
            drop(failed.kill().and_then(|()| failed.wait()));
        }
        let (Message::Start { rereads }, Some(far)) =
            (message, descriptors.take(Descriptor::Channel))
        else {
            continue;
        };
        let mut command = Command::new(&program);
        match launch(command.args(&arguments), (!rereads).then(|| file.clone()), &far) {
            Ok(child) => successor = Some(child),
            Err(error) => {
                Channel::new(far).refuse(format_args!(
                    "cannot run {}: {error}; put the program back there, and reload again",
                    program.display()
                ));
            }
        }
    }
}

fn launch(command: &mut Command, file: Option<String>, far: &OwnedFd) -> io::Result<Child> {
    let (channel, input) = Channel::pair()?;
    let child = command.env(LAUNCHED, "1").stdin(input).spawn()?;
    // If the child does not get it, the driver finds its channel closed.
    let _ = channel.send_with(&Message::Launch { file }, &[(Descriptor::Channel, far.as_fd())]);
    Ok(child)
}

/// In a successor that a starter has launched: the channel to the predecessor, and the text to use
/// instead of the file's.
pub(super) fn launched() -> anyhow::Result<Option<(Channel, Option<String>)>> {
    let receive = || match standard_input()?.receive_with(None)? {
        (Message::Launch { file }, mut descriptors) => {
            Ok((Channel::new(descriptors.require(Descriptor::Channel)?), file))
        }
        _ => Err(Broken::out_of_turn()),
    };
    env::var_os(LAUNCHED).map(|_| receive().map_err(|broken| broken.blame(NAME))).transpose()
}

fn standard_input() -> io::Result<Channel> {
    io::stdin().as_fd().try_clone_to_owned().map(Channel::new)
}
