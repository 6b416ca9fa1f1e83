//! The value of `--link-local`.

use std::fmt;
use std::str::FromStr;

/// What the interface identifier of the IPv6 addresses is derived from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLocal {
    /// Left to the kernel, as on any Ethernet interface.
    Mac,
    Guid,
}

impl FromStr for LinkLocal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_named = |it: &Self| text.eq_ignore_ascii_case(&it.to_string());
        [Self::Mac, Self::Guid].into_iter().find(is_named).ok_or_else(|| {
            format!("`{text}` is not a source of link-local addresses; expected mac or guid")
        })
    }
}

impl fmt::Display for LinkLocal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mac => "mac",
            Self::Guid => "guid",
        })
    }
}
