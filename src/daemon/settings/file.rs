//! The configuration file: TOML whose keys are the long options of `ipoib up`.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use clap::ValueEnum;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::options::{self, Options};
use crate::daemon::process::logging::LogLevel;
use crate::usage::UsageError;

const LARGEST_FILE: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct ConfigFile {
    pub options: Options,
    pub log_level: Option<LogLevel>,
}

type Value<'a> = Spanned<DeValue<'a>>;
type Setter = fn(&mut ConfigFile, &Value<'_>) -> Result<(), Mistake>;

macro_rules! option {
    ($field:ident, $read:expr) => {
        |file, value| $read(value).map(|value| file.options.$field = value.into())
    };
}

/// A key, once here, stays for ever.
const KEYS: &[(&str, Setter)] = &[
    ("interface", option!(interface, parsed::<crate::daemon::host::InterfaceName>)),
    ("device", option!(device, parsed::<crate::DeviceName>)),
    ("pkey", option!(pkey, hexadecimal::<ipoib_netstack::PKey>)),
    ("address", option!(address, |value| list(value, options::parse_address))),
    ("mac", option!(mac, |value| parsed_by(value, options::parse_mac))),
    ("mtu", option!(mtu, |value| parsed_by(value, options::parse_mtu))),
    ("guid", option!(guid, hexadecimal::<ipoib_netstack::Guid>)),
    ("client-id", option!(client_id, parsed::<ipoib_netstack::ClientId>)),
    ("vlan", option!(vlan, vlans)),
    ("leave-groups", option!(leave_groups, boolean)),
    ("bridge", option!(bridge, parsed::<crate::daemon::host::InterfaceName>)),
    ("persist", option!(persist, boolean)),
    ("max-stations", option!(max_stations, |value| parsed_by(value, options::parse_stations))),
    ("station-idle", option!(station_idle, |value| parsed_by(value, options::parse_idle))),
    ("user", option!(user, parsed::<String>)),
    ("capture", option!(capture, parsed::<std::path::PathBuf>)),
    ("metrics", option!(metrics, |value| parsed_by(value, options::parse_endpoint))),
    ("pool-memory", option!(pool_memory, parsed::<crate::PoolMemory>)),
    ("no-offload", option!(no_offload, boolean)),
    ("busy-poll", option!(busy_poll, |value| parsed_by(value, options::parse_duration))),
    ("log-level", |file, value| parsed_by(value, log_level).map(|it| file.log_level = Some(it))),
];

/// What is wrong, and at which byte of the text.
#[derive(Debug)]
struct Mistake {
    offset: usize,
    message: String,
}

impl Mistake {
    fn at(span: Range<usize>, message: impl Display) -> Self {
        Self { offset: span.start, message: message.to_string() }
    }
}

pub fn load(path: &Path) -> Result<ConfigFile, UsageError> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)).map_err(
        |error| {
            UsageError(format!("cannot read {name}: {error}; check the path given to --config"))
        },
    )?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(UsageError(format!("{name} is over 1 MiB; expected a configuration in TOML")));
    }
    let text = tidy(&decode(&bytes));
    parse(&text).map_err(|Mistake { offset, message }| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        UsageError(format!("{name}, line {line}: {message}"))
    })
}

/// UTF-8, or the UTF-16 that Windows tools write, with any line ending. Bytes of another encoding
/// do no harm in a comment, and are refused in a value.
fn decode(bytes: &[u8]) -> String {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn parse(text: &str) -> Result<ConfigFile, Mistake> {
    let table = DeTable::parse(text).map_err(|error| {
        let advice = "expected TOML: each key once, as `key = value`, with text in double quotes";
        Mistake::at(error.span().unwrap_or_default(), format!("{}; {advice}", error.message()))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);

    let mut file = ConfigFile::default();
    let mut seen = Vec::new();
    for (key, value) in entries {
        let written = key.get_ref();
        let Some(&(name, set)) = KEYS.iter().find(|(name, _)| *name == written.replace('_', "-"))
        else {
            let names = KEYS.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
            let message = format!("unknown key `{written}`; expected one of {names}");
            return Err(Mistake::at(key.span(), message));
        };
        if seen.contains(&name) {
            return Err(Mistake::at(
                key.span(),
                format!("`{name}` is set twice; expected it once"),
            ));
        }
        seen.push(name);
        set(&mut file, value).map_err(|mistake| Mistake {
            message: format!("{name}: {}", mistake.message),
            ..mistake
        })?;
    }
    Ok(file)
}

/// Mends two things that TOML forbids: no-break spaces, which come with text pasted from a web page,
/// and a capital in `0X`. Each line is left alone from its first quote on.
fn tidy(text: &str) -> String {
    let lines = text.split_inclusive('\n').map(|line| {
        let (bare, quoted) = line.split_at(line.find(['"', '\'']).unwrap_or(line.len()));
        bare.replace('\u{a0}', " ").replace("0X", "0x") + quoted
    });
    lines.collect()
}

fn parsed_by<T, E: Display>(
    value: &Value<'_>,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, Mistake> {
    let text = match value.get_ref() {
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            return Err(Mistake::at(
                value.span(),
                "the text is in another encoding; expected UTF-8",
            ));
        }
        DeValue::String(text) if text.is_empty() => return Err(wrong_type(value, "a value")),
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => number.to_string(),
        _ => return Err(wrong_type(value, "one value, in double quotes unless it is a number")),
    };
    parse(&text).map_err(|error| Mistake::at(value.span(), error))
}

fn parsed<T: FromStr<Err: Display>>(value: &Value<'_>) -> Result<T, Mistake> {
    parsed_by(value, str::parse)
}

/// A bare `8001` is decimal to TOML and hexadecimal to the command line, so it is refused.
fn hexadecimal<T: FromStr<Err: Display>>(value: &Value<'_>) -> Result<T, Mistake> {
    match value.get_ref() {
        DeValue::Integer(number) if number.radix() != 16 => Err(Mistake::at(
            value.span(),
            format!("`{number}` is not written in hexadecimal; expected it to start with 0x"),
        )),
        _ => parsed(value),
    }
}

fn boolean(value: &Value<'_>) -> Result<bool, Mistake> {
    value.get_ref().as_bool().ok_or_else(|| wrong_type(value, "true or false, with no quotes"))
}

/// An array, or one value alone.
fn list<T, E: Display>(
    value: &Value<'_>,
    parse: fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, Mistake> {
    match value.get_ref() {
        DeValue::Array(items) => items.iter().map(|item| parsed_by(item, parse)).collect(),
        _ => Ok(vec![parsed_by(value, parse)?]),
    }
}

/// `["10=0x8001"]` as on the command line, or the table `{ 10 = 0x8001 }`.
fn vlans(value: &Value<'_>) -> Result<Vec<ipoib_netstack::Vlan>, Mistake> {
    let DeValue::Table(table) = value.get_ref() else { return list(value, str::parse) };
    let mappings = table.iter().map(|(id, pkey)| {
        let Ok(number) = id.get_ref().parse() else {
            let message = format!(
                "`{}` is not a VLAN id; expected 1 to 4094, and other keys above [vlan]",
                id.get_ref()
            );
            return Err(Mistake::at(id.span(), message));
        };
        ipoib_netstack::Vlan::new(number, hexadecimal(pkey)?)
            .map_err(|error| Mistake::at(id.span(), error))
    });
    mappings.collect()
}

fn log_level(text: &str) -> Result<LogLevel, String> {
    LogLevel::from_str(text, true)
        .map_err(|_| format!("`{text}` is not a level; expected error, warn, info, debug or trace"))
}

fn wrong_type(value: &Value<'_>, expected: &str) -> Mistake {
    let found = match value.get_ref() {
        DeValue::String(text) if text.is_empty() => "empty string",
        other => other.type_str(),
    };
    Mistake::at(value.span(), format!("this {found} does not fit; expected {expected}"))
}

/// The settings that are given, as a file that reads back the same.
pub fn render(options: &Options) -> String {
    fn text(value: impl Display) -> toml::Value {
        value.to_string().into()
    }
    let number = |number: usize| toml::Value::from(number as i64);
    let array = |items: Vec<toml::Value>| (!items.is_empty()).then(|| items.into());
    let vlans = options.vlan.iter().map(|vlan| text(format!("{}={}", vlan.id, vlan.pkey)));
    let settings = [
        ("interface", options.interface.as_ref().map(text)),
        ("device", options.device.as_ref().map(text)),
        ("pkey", options.pkey.map(text)),
        ("address", array(options.address.iter().map(text).collect())),
        ("mac", options.mac.map(text)),
        ("mtu", options.mtu.map(number)),
        ("guid", options.guid.map(text)),
        ("client-id", options.client_id.map(text)),
        ("vlan", array(vlans.collect())),
        ("leave-groups", options.leave_groups.map(Into::into)),
        ("bridge", options.bridge.as_ref().map(text)),
        ("persist", options.persist.map(Into::into)),
        ("max-stations", options.max_stations.map(number)),
        ("station-idle", options.station_idle.map(humantime::format_duration).map(text)),
        ("user", options.user.as_ref().map(text)),
        ("capture", options.capture.as_deref().map(Path::display).map(text)),
        ("metrics", options.metrics.map(text)),
        ("pool-memory", options.pool_memory.as_ref().map(text)),
        ("no-offload", options.no_offload.map(Into::into)),
        ("busy-poll", options.busy_poll.map(humantime::format_duration).map(text)),
    ];
    settings.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?))).collect()
}
