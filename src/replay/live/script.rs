//! A capture as a series of Ethernet frames.

use std::io::Read;
use std::mem;

use super::PlayOptions;
use crate::Error;
use crate::capture::Reader;
use crate::replay::engine::{Engine, Goal};
use crate::replay::{Delivered, Options, Summary};

/// The next frame, or with none the end of the capture.
pub(crate) struct Cue {
    pub frame: Option<Delivered>,
    /// Of the records since the last cue. Those that it calls converted have become the frame.
    pub summary: Summary,
}

pub(crate) struct Script<'s>(Engine<'s, 'static>);

impl<'s> Script<'s> {
    pub fn new(capture: impl Read + 's, options: &PlayOptions) -> Result<Self, Error> {
        let PlayOptions { ref vlans, client_id, from, .. } = *options;
        let options = Options { vlans: vlans.clone(), client_id, from, ..Options::default() };
        Engine::new(Reader::new(capture)?, &options, None, Goal::Frames).map(Self)
    }

    /// Not to be called again after the end.
    pub fn next_cue(&mut self) -> Result<Cue, Error> {
        let Self(engine) = self;
        while engine.out.delivered.is_empty() {
            if !engine.step()? {
                engine.conclude()?;
                break;
            }
        }
        let next = Summary::new(engine.out.summary.from);
        let summary = mem::replace(&mut engine.out.summary, next);
        Ok(Cue { frame: engine.out.delivered.pop(), summary })
    }
}
