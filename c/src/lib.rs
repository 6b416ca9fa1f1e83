//! The C interface. `include/ipoib.h` is generated from these files, comments included.
//!
//! Every function is `unsafe` for the one reason that the header gives: its pointers must be valid.
#![cfg_attr(not(feature = "hosted"), no_std)]
#![allow(unsafe_code, missing_docs, clippy::missing_safety_doc)]

extern crate alloc;

mod adapter;
#[cfg(not(feature = "hosted"))]
mod board;
pub mod calls;
mod error;
mod link;
pub mod open;
