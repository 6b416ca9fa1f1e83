//! What a declared setting becomes: a field with a flag, and a key of the configuration file.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use ipoib_netstack::{ClientId, Guid, MacAddress, PKey, Vlan};

use super::LinkLocal;
use crate::daemon::host::InterfaceName;
use crate::memory::PoolMemory;
use crate::port::DeviceName;

/// One field of the settings `S`. Values pass as the text that the field's flag takes.
pub struct Key<S> {
    pub field: &'static str,
    pub syntax: Syntax,
    pub is_list: bool,
    /// Sets the value, or adds one to a list.
    pub put: fn(&mut S, &str) -> Result<(), String>,
    pub get: fn(&S) -> Vec<String>,
}

impl<S> Key<S> {
    pub fn name(&self) -> String {
        self.field.replace('_', "-")
    }
}

/// How a value is written in TOML.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Text,
    Number,
    /// Text, or a number that starts with `0x`.
    Hexadecimal,
    Switch,
    /// `["10=0x8001"]` as on the command line, or the table `{ 10 = 0x8001 }`.
    VlanMapping,
}

/// A type that a setting can have.
pub trait Value {
    const SYNTAX: Syntax;

    /// Text that parses back to this value.
    fn text(&self) -> String;
}

macro_rules! values {
    ($($($type:ty),+ => $syntax:ident, |$value:ident| $text:expr;)*) => {$($(
        impl Value for $type {
            const SYNTAX: Syntax = Syntax::$syntax;

            fn text(&self) -> String {
                let $value = self;
                $text.to_string()
            }
        }
    )+)*};
}

values! {
    String, InterfaceName, DeviceName, PoolMemory, ClientId, LinkLocal => Text, |value| value;
    IpNet, MacAddress, SocketAddr => Text, |value| value;
    PathBuf => Text, |path| path.display();
    Duration => Text, |duration| humantime::format_duration(*duration);
    usize, u64 => Number, |number| number;
    PKey, Guid => Hexadecimal, |number| number;
    bool => Switch, |is_on| is_on;
    Vlan => VlanMapping, |vlan| format!("{}={}", vlan.id, vlan.pkey);
}

/// Defines `Settings` and `KEYS` from entries of the form `name: Option<Type> = parser,`. `Vec` in
/// place of `Option` makes a list. Without a parser, the type's `FromStr` is used.
macro_rules! settings {
    ($($(#[$attribute:meta])* $field:ident: $holder:ident<$type:ty> $(= $parser:path)?,)*) => {
        /// What is not given is `None` or empty, so that one source can fill the gaps of another.
        #[derive(clap::Args, Debug, Default)]
        pub struct Settings {
            $($(#[$attribute])* $(#[arg(value_parser = $parser)])? pub $field: $holder<$type>,)*
        }

        impl Settings {
            /// Takes from `other` what is not given here. A list is taken whole or not at all.
            pub fn or(mut self, other: Self) -> Self {
                $(if self.$field.as_slice().is_empty() {
                    self.$field = other.$field;
                })*
                self
            }
        }

        pub const KEYS: &[Key<Settings>] = &[$(Key {
            field: stringify!($field),
            syntax: <$type>::SYNTAX,
            is_list: matches!(stringify!($holder).as_bytes(), b"Vec"),
            put: |settings, text| {
                let value = settings!(@parse text, $type $(, $parser)?)?;
                settings!(@put settings.$field, $holder, value);
                Ok(())
            },
            get: |settings| settings.$field.iter().map(Value::text).collect(),
        }),*];
    };
    (@parse $text:ident, $type:ty) => { $text.parse::<$type>().map_err(|why| why.to_string()) };
    (@parse $text:ident, $type:ty, $parser:path) => { $parser($text) };
    (@put $field:expr, Option, $value:ident) => { $field = Some($value) };
    (@put $field:expr, Vec, $value:ident) => { $field.push($value) };
}

pub(super) use settings;
