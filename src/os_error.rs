//! Keeps the system's error as the source of ours.

use std::io;

use ipoib_netstack::Error;

pub(crate) trait CausedBy {
    fn caused_by(self, error: &io::Error) -> Self;
}

impl CausedBy for Error {
    /// An `io::Error` cannot be cloned, but its number or its kind and text can.
    fn caused_by(self, error: &io::Error) -> Self {
        let by_text = || io::Error::new(error.kind(), error.to_string());
        self.with_source(error.raw_os_error().map_or_else(by_text, io::Error::from_raw_os_error))
    }
}

/// An error with its causes. The text of one of ours has its source's already.
#[cfg(feature = "cli")]
pub(crate) fn in_full(error: &anyhow::Error) -> String {
    let count = error.chain().position(|it| it.is::<Error>()).map_or(usize::MAX, |it| it + 1);
    error.chain().take(count).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
