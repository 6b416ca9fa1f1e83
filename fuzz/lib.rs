//! The checks that the fuzz targets share with the property tests.

#[path = "../netstack/tests/translate/checks.rs"]
pub mod checks;
