//! Results, which go to stdout.

use std::io::{ErrorKind, Write};

use anyhow::anyhow;

/// Unlike `print!`, does not panic. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    print_if_read(text).map(drop)
}

/// As [`print()`], and returns whether there is still a reader.
pub fn print_if_read(text: &str) -> anyhow::Result<bool> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).map_err(|error| {
            anyhow!("cannot write to standard output: {error}; make room where it leads")
        }),
    }
}
