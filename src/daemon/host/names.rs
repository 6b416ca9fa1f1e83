//! An interface's name as a user writes it.

use std::fmt;
use std::str::FromStr;

/// A name that Linux accepts for an interface, and takes literally.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceName(String);

impl InterfaceName {
    const MAX_LEN: usize = libc::IFNAMSIZ - 1;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for InterfaceName {
    fn default() -> Self {
        Self("ib0".into())
    }
}

impl FromStr for InterfaceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The kernel would replace `%d` with a number of its choice.
        let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"/:%".contains(&byte);
        let is_reserved = matches!(text, "." | ".." | "all" | "default");
        if (1..=Self::MAX_LEN).contains(&text.len()) && text.bytes().all(is_allowed) && !is_reserved
        {
            return Ok(Self(text.into()));
        }
        Err(format!(
            "`{text}` is not an interface name; expected 1 to {} characters with no space, `/`, \
             `:` or `%`, such as ib0",
            Self::MAX_LEN
        ))
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
