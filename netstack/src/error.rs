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

/// A failure, with what to do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    cause: Cow<'static, str>,
    remedy: Cow<'static, str>,
}

impl Error {
    /// Both texts are lower-case clauses with no final stop. Literals do not allocate.
    pub fn new(
        kind: ErrorKind,
        cause: impl Into<Cow<'static, str>>,
        remedy: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self { kind, cause: cause.into(), remedy: remedy.into() }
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

impl core::error::Error for Error {}
