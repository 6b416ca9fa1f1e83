//! The one error type: a cause and its remedy.

use alloc::borrow::Cow;
use core::fmt;

/// The part of an [`Error`] that a program can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is not usable.
    InvalidInput,
    /// The device does not exist.
    NotFound,
    /// The process lacks a privilege.
    PermissionDenied,
    /// The pool memory cannot be mapped or registered.
    Memory,
    /// The adapter has run out of queue pairs, address handles or the like.
    Exhausted,
    /// The adapter was removed or has failed for good.
    AdapterGone,
    /// Anything else.
    Other,
    /// The port cannot be used yet, as a virtual function without a GUID. Trying again later may work.
    NotReady,
}

/// What tells some errors of one [`ErrorKind`] apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// The pools' memory cannot be had, or cannot be registered.
    CannotRegister,
    /// The adapter cannot read the send pool.
    CannotRead,
    /// The adapter cannot write the receive pool.
    CannotWrite,
    /// The CPU and the adapter see different bytes.
    NotCoherent,
    /// No real port can be found, because this build lacks the feature `verbs`.
    BuiltWithoutVerbs,
}

/// A failure, with what to do about it.
///
/// With the feature `std`, it converts to an `io::Error`, and keeps the system's own error as its
/// source. Its text includes that of the source, which does not count in a comparison.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    fault: Option<Fault>,
    cause: Cow<'static, str>,
    remedy: Cow<'static, str>,
    #[cfg(feature = "std")]
    source: hosted::Source,
}

impl Error {
    /// Both texts are lower-case clauses with no final stop. Literals do not allocate.
    pub fn new(
        kind: ErrorKind,
        cause: impl Into<Cow<'static, str>>,
        remedy: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self {
            kind,
            fault: None,
            cause: cause.into(),
            remedy: remedy.into(),
            #[cfg(feature = "std")]
            source: Default::default(),
        }
    }

    /// Says which fault it is.
    #[must_use]
    pub fn with_fault(self, fault: Fault) -> Self {
        Self { fault: Some(fault), ..self }
    }

    /// Which fault it is, if one of those.
    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to do about it.
    pub fn remedy(&self) -> &str {
        &self.remedy
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

impl core::error::Error for Error {
    #[cfg(feature = "std")]
    fn source(&self) -> Option<&(dyn core::error::Error + 'static)> {
        Some(&*self.source.0.as_ref()?.0)
    }
}

#[cfg(feature = "std")]
mod hosted {
    use std::boxed::Box;
    use std::io;
    use std::panic::AssertUnwindSafe;
    use std::sync::Arc;

    use super::{Error, ErrorKind, Fault};

    type Any = Box<dyn core::error::Error + Send + Sync>;

    /// It is only ever read, so a panic cannot leave it half changed.
    #[derive(Clone, Debug, Default)]
    pub struct Source(pub Option<Arc<AssertUnwindSafe<Any>>>);

    impl PartialEq for Source {
        fn eq(&self, _: &Self) -> bool {
            true
        }
    }

    impl Eq for Source {}

    impl Error {
        /// Keeps the error that caused this one.
        #[must_use]
        pub fn with_source(self, source: impl Into<Any>) -> Self {
            Self { source: Source(Some(Arc::new(AssertUnwindSafe(source.into())))), ..self }
        }
    }

    /// The `io::Error` holds the whole error, for `downcast`.
    impl From<Error> for io::Error {
        fn from(error: Error) -> Self {
            let kind = match error.kind {
                _ if error.fault == Some(Fault::BuiltWithoutVerbs) => io::ErrorKind::Unsupported,
                ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
                ErrorKind::NotFound => io::ErrorKind::NotFound,
                ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
                ErrorKind::Exhausted => io::ErrorKind::OutOfMemory,
                ErrorKind::AdapterGone | ErrorKind::NotReady => io::ErrorKind::NetworkDown,
                ErrorKind::Memory | ErrorKind::Other => io::ErrorKind::Other,
            };
            Self::new(kind, error)
        }
    }
}
