//! The settings of `ipoib up`, from flags and from a file.

pub mod file;
mod options;

pub use options::Options;
