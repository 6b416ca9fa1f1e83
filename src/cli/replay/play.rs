//! `ipoib replay --device`: plays a capture onto a fabric.
//!
//! A thread reads the capture, so that a silent pipe keeps the stations from nothing.

use std::fs::File;
use std::io::{Seek, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ipoib_netstack::Error;
use pcap_file::pcap::PcapTsResolution;
use rustix::event::{PollFd, PollFlags};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::{Arguments, summary};
use crate::capture::{LinkType, Writer};
use crate::daemon::process::threads::Doorbell;
use crate::port::DeviceName;
use crate::replay::convert::unwritable;
use crate::replay::live::{Cue, PlayOptions, Played, Player, Progress, Script};
use crate::usage::UsageError;

/// Frames between the reading thread and the player.
const BACKLOG: usize = 32;
/// How often the progress is drawn, and a signal looked for.
const TICK: Duration = Duration::from_millis(100);

/// A cue, and whether it is the last of the last pass.
type Reading = Result<(Cue, bool), Error>;

pub fn speed(text: &str) -> Result<f64, String> {
    let factor = match text.trim() {
        "max" => Some(f64::INFINITY),
        factor => factor.parse().ok().filter(|&factor: &f64| factor > 0.0),
    };
    factor.ok_or_else(|| {
        format!("`{text}` is not a speed; expected a factor above 0, such as 0.5 or 10, or max")
    })
}

pub fn run(arguments: &Arguments, device: &DeviceName) -> anyhow::Result<()> {
    let Arguments { ref vlans, client_id, from, pkey, speed, passes, .. } = *arguments;
    let (speed, passes) = (speed.unwrap_or(1.0), passes.unwrap_or(1));
    let options = PlayOptions { speed, pkey, vlans: vlans.clone(), client_id, from };
    options.config().map_err(|error| UsageError(error.to_string()))?;
    if device.is_vague() {
        return Err(UsageError(format!(
            "`{device}` does not name one port, and replay chooses none; give --device as DEV:PORT \
             or a port's GUID, which `ipoib doctor` lists, or as soft"
        ))
        .into());
    }
    let input = arguments.open_input()?;
    if passes != 1 && !input.metadata()?.is_file() {
        let message = "a pipe cannot be read again; give --loop a file";
        return Err(UsageError(message.into()).into());
    }

    let ((played, is_stopped, outcome), is_stdout) = arguments.write_output(&input, |output| {
        let mut prompter = Prompter::start(input.try_clone()?, options.clone(), passes)?;
        // A file that is no capture is refused before anything happens on the fabric.
        let first = prompter.first().transpose().map_err(|error| arguments.blame_input(error))?;
        let mut player = Player::open(device, &options)?;
        first.into_iter().for_each(|(cue, is_last)| player.offer(cue, is_last));
        let outcome = perform(&mut player, &prompter, output, arguments);
        let runtime = player.runtime();
        runtime.set_leaves_groups(!runtime.device().is_shared());
        let played = player.finish();
        // What was answered before a failure is worth keeping.
        match outcome {
            Err(error) if played.summary.converted == 0 => Err(error),
            outcome => Ok((played, prompter.is_stopped(), outcome)),
        }
    })?;
    let text = match arguments.json {
        true => summary::json_of_play(&played, is_stopped),
        false => summary::text_of_play(&played, device, is_stopped),
    };
    let concluded = arguments.conclude(&played.summary, &text, is_stdout);
    outcome.and(concluded)
}

fn perform(
    player: &mut Player,
    prompter: &Prompter,
    output: &mut dyn Write,
    arguments: &Arguments,
) -> anyhow::Result<()> {
    let mut answers = Writer::new(output, PcapTsResolution::MicroSecond);
    answers.add_file_header(LinkType::ETHERNET);
    let since_start = Duration::from_micros(player.runtime().now().total_micros() as u64);
    let epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(since_start);
    let style = ProgressStyle::with_template("{spinner} {elapsed}: {msg}")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let (mut next_drawing, mut outcome) = (Duration::ZERO, Ok(()));
    loop {
        prompter.doorbell.silence();
        // Skipped frames take no room, so there is a limit to how many are taken at once.
        for _ in 0..BACKLOG {
            let reading = player.wants_more().then(|| prompter.cues.try_recv().ok()).flatten();
            match reading {
                Some(Ok((cue, is_last))) => player.offer(cue, is_last),
                Some(Err(error)) => {
                    outcome = Err(arguments.blame_input(error));
                    player.end_script();
                }
                None => break,
            }
        }
        let progress = player.poll()?;
        for answer in player.played().answers.drain(..) {
            answers.add_ethernet(epoch + answer.time, &answer.bytes);
        }
        answers.flush().map_err(unwritable)?;
        let wait = match progress {
            Progress::Waits(wait) if !prompter.is_stopped() => wait,
            _ => return outcome,
        };
        if bar.elapsed() >= next_drawing {
            next_drawing = bar.elapsed() + TICK;
            bar.set_message(counts(player.played()));
        }
        if !player.wants_more() || prompter.cues.is_empty() {
            let runtime = player.runtime();
            let timeout = wait.into_iter().chain(runtime.arm()).fold(TICK, Duration::min);
            runtime.sleep([PollFd::new(&*prompter.doorbell, PollFlags::IN)], Some(timeout))?;
        }
    }
}

fn counts(Played { summary, answered, .. }: &Played) -> String {
    let (sent, answers) = (summary.converted, answered.values().sum::<u64>());
    format!("{sent} sent, {} skipped, {answers} answered", summary.read - sent)
}

/// The player's end of the reading thread, and of Ctrl-C.
struct Prompter {
    cues: Receiver<Reading>,
    /// Rung when a cue follows none.
    doorbell: Arc<Doorbell>,
    stop: Arc<AtomicBool>,
}

impl Prompter {
    fn start(input: File, options: PlayOptions, passes: u64) -> anyhow::Result<Self> {
        let stop = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM] {
            // A second signal ends the process, which may be stuck on its output.
            signal_hook::flag::register_conditional_default(signal, stop.clone())?;
            signal_hook::flag::register(signal, stop.clone())?;
        }
        let ((sender, cues), doorbell) =
            (crossbeam_channel::bounded(BACKLOG), Arc::new(Doorbell::new()?));
        let bell = doorbell.clone();
        let read = move || {
            if let Err(error) = read(&input, &options, passes, (&sender, &bell)) {
                // Nobody is left to tell if the player has gone.
                let _ = sender.send(Err(error));
                bell.ring();
            }
        };
        (thread::Builder::new().name("reader".into()).spawn(read))
            .context("cannot start the thread that reads the capture; raise the limit of tasks")?;
        Ok(Self { cues, doorbell, stop })
    }

    fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// `None` after Ctrl-C.
    fn first(&mut self) -> Option<Reading> {
        loop {
            match self.cues.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) if !self.is_stopped() => {}
                reading => return reading.ok(),
            }
        }
    }
}

/// With 0 `passes`, it goes on until the player has gone.
fn read(
    mut input: &File,
    options: &PlayOptions,
    passes: u64,
    (sender, doorbell): (&Sender<Reading>, &Doorbell),
) -> Result<(), Error> {
    let start = input.stream_position().unwrap_or_default();
    for pass in 1.. {
        let mut script = Script::new(input, options)?;
        loop {
            let cue = script.next_cue()?;
            let is_end = cue.frame.is_none();
            let is_last = is_end && pass == passes;
            if sender.send(Ok((cue, is_last))).is_err() {
                return Ok(());
            }
            if sender.len() <= 1 {
                doorbell.ring();
            }
            match (is_end, is_last) {
                (_, true) => return Ok(()),
                (true, _) => break,
                _ => {}
            }
        }
        input.seek(std::io::SeekFrom::Start(start)).map_err(crate::capture::unreadable)?;
    }
    Ok(())
}
