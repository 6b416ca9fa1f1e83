//! A replay from one capture file into another.

use std::io::{Read, Write};

use super::engine;
use super::options::Options;
use super::outcome::Summary;
pub use super::output::Format;
#[cfg(feature = "cli")]
pub use super::output::unwritable;
use crate::Error;
use crate::capture::{Reader, Writer};

/// Streams `input` through a link into `output`. `format` applies only to Ethernet input.
pub fn convert(
    input: impl Read,
    mut output: impl Write,
    format: Format,
    options: &Options,
) -> Result<Summary, Error> {
    let reader = Reader::new(input)?;
    let writer = Writer::new(&mut output as &mut dyn Write, reader.precision());
    Ok(engine::run(reader, options, Some((writer, format)))?.summary)
}
