//! Errors as integers and as text, and the guard that keeps panics in.

use core::ffi::{CStr, c_char, c_int};
use core::fmt::{self, Display, Write};

use ipoib_netstack::{Error, ErrorKind, Fault};

/// Success. Every error is negative.
pub const IPOIB_OK: c_int = 0;
/// An argument or a setting is not usable.
pub const IPOIB_INVALID: c_int = -1;
/// The device does not exist.
pub const IPOIB_NOT_FOUND: c_int = -2;
/// The process lacks a privilege.
pub const IPOIB_DENIED: c_int = -3;
/// A table, or the adapter, has no room.
pub const IPOIB_EXHAUSTED: c_int = -4;
/// The adapter was removed or has failed. Close the link.
pub const IPOIB_GONE: c_int = -5;
/// The link has no carrier, or the port is not ready. That may change by itself.
pub const IPOIB_DOWN: c_int = -6;
/// There is no frame, or no room for one. Poll, and try again.
pub const IPOIB_AGAIN: c_int = -7;
/// The frame was dropped, and counted.
pub const IPOIB_DROPPED: c_int = -8;
/// The pools' memory cannot be had or registered.
pub const IPOIB_CANNOT_REGISTER: c_int = -9;
/// The adapter cannot read the pools.
pub const IPOIB_CANNOT_READ: c_int = -10;
/// The adapter cannot write the pools.
pub const IPOIB_CANNOT_WRITE: c_int = -11;
/// The CPU and the adapter see different bytes.
pub const IPOIB_NOT_COHERENT: c_int = -12;
/// This build of the library cannot do that.
pub const IPOIB_UNSUPPORTED: c_int = -13;
/// A bug in the library. The link can only be closed.
pub const IPOIB_PANICKED: c_int = -14;
/// Anything else.
pub const IPOIB_FAILED: c_int = -15;

/// A cause and its remedy, as a string. A longer one is cut short.
#[repr(C)]
pub struct Message {
    pub text: [c_char; 512],
}

/// A few words for an error number. The string is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn ipoib_error_text(error: c_int) -> *const c_char {
    text_of(error).as_ptr()
}

pub(crate) fn text_of(error: c_int) -> &'static CStr {
    match error {
        IPOIB_OK.. => c"success",
        IPOIB_INVALID => c"an argument is not usable",
        IPOIB_NOT_FOUND => c"the device does not exist",
        IPOIB_DENIED => c"permission is denied",
        IPOIB_EXHAUSTED => c"there is no room",
        IPOIB_GONE => c"the adapter is gone",
        IPOIB_DOWN => c"the link is down",
        IPOIB_AGAIN => c"poll, and try again",
        IPOIB_DROPPED => c"the frame was dropped",
        IPOIB_CANNOT_REGISTER => c"the memory cannot be registered",
        IPOIB_CANNOT_READ => c"the adapter cannot read the pools",
        IPOIB_CANNOT_WRITE => c"the adapter cannot write the pools",
        IPOIB_NOT_COHERENT => c"DMA is not cache-coherent",
        IPOIB_UNSUPPORTED => c"this build cannot do that",
        IPOIB_PANICKED => c"the library has panicked",
        _ => c"it has failed",
    }
}

pub(crate) fn number_of(error: &Error) -> c_int {
    match (error.fault(), error.kind()) {
        (Some(Fault::CannotRead), _) => IPOIB_CANNOT_READ,
        (Some(Fault::CannotWrite), _) => IPOIB_CANNOT_WRITE,
        (Some(Fault::NotCoherent), _) => IPOIB_NOT_COHERENT,
        (Some(Fault::BuiltWithoutVerbs), _) => IPOIB_UNSUPPORTED,
        (_, ErrorKind::Memory) => IPOIB_CANNOT_REGISTER,
        (_, ErrorKind::InvalidInput) => IPOIB_INVALID,
        (_, ErrorKind::NotFound) => IPOIB_NOT_FOUND,
        (_, ErrorKind::PermissionDenied) => IPOIB_DENIED,
        (_, ErrorKind::Exhausted) => IPOIB_EXHAUSTED,
        (_, ErrorKind::AdapterGone) => IPOIB_GONE,
        (_, ErrorKind::NotReady) => IPOIB_DOWN,
        _ => IPOIB_FAILED,
    }
}

pub(crate) fn null_pointer() -> Error {
    Error::new(ErrorKind::InvalidInput, "a pointer or a callback is null", "see ipoib.h")
}

impl Message {
    pub(crate) const EMPTY: Self = Self { text: [0; _] };

    /// It does not allocate, and cuts between characters.
    pub(crate) fn set(&mut self, text: impl Display) {
        struct Filler<'a>(&'a mut [c_char], usize);

        impl Write for Filler<'_> {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                let fitting = &text[..text.floor_char_boundary(self.0.len() - 1 - self.1)];
                for (place, byte) in self.0[self.1..].iter_mut().zip(fitting.bytes()) {
                    *place = byte as c_char;
                }
                self.1 += fitting.len();
                if fitting.len() == text.len() { Ok(()) } else { Err(fmt::Error) }
            }
        }

        *self = Self::EMPTY;
        // The error only ends the writing of a text that is too long.
        let _ = write!(Filler(&mut self.text, 0), "{text}");
    }

    /// # Safety
    ///
    /// `place` is null, or valid for writes. It need not be initialised.
    pub(crate) unsafe fn put(place: *mut Self, text: impl Display) {
        if !place.is_null() {
            // SAFETY: the caller's promise.
            unsafe {
                place.write(Self::EMPTY);
                (*place).set(text);
            }
        }
    }
}

/// Without an operating system a panic ends in `ipoib_board_panic`, which does not return.
pub(crate) fn guard(call: impl FnOnce() -> c_int) -> c_int {
    #[cfg(feature = "hosted")]
    return std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).unwrap_or(IPOIB_PANICKED);
    #[cfg(not(feature = "hosted"))]
    call()
}
