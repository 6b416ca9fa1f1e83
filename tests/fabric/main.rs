//! The software fabric itself, and the conformance suite on every adapter.

mod adapter;
mod administrator;
mod conformance;
mod processes;
mod shared;
