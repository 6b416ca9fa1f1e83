//! The configuration file: TOML whose keys are the long options of `ipoib up`, and `log-level`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::Source;

use super::declared::{KEYS, Settings};
use super::key::{Key, Syntax};
use super::parse;
use crate::usage::UsageError;

const LARGEST_FILE: u64 = 1 << 20;
const LOG_LEVEL: &str = "log-level";

#[derive(Default)]
pub struct ConfigFile {
    pub settings: Settings,
    pub log_level: Option<log::Level>,
    /// What they were read from.
    pub text: String,
}

type Item<'a> = Spanned<DeValue<'a>>;
/// What is wrong, and where in the text.
type Mistake = Spanned<String>;

pub fn load(path: &Path) -> Result<ConfigFile, UsageError> {
    let name = path.display();
    let mut bytes = Vec::new();
    let result = File::open(path).and_then(|it| it.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    result.map_err(|error| {
        UsageError(format!("cannot read {name}: {error}; check the path given to --config"))
    })?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(UsageError(format!("{name} is over 1 MiB; expected a configuration in TOML")));
    }
    // A byte-order mark can choose UTF-16 instead.
    understand(path, &tidy(&encoding_rs::UTF_8.decode(&bytes).0))
}

/// `text` is what [`load`] has found at `path`.
pub fn understand(path: &Path, text: &str) -> Result<ConfigFile, UsageError> {
    read(text).map_err(|mistake| {
        let line =
            1 + text.bytes().take(mistake.span().start).filter(|&byte| byte == b'\n').count();
        UsageError(format!("{}, line {line}: {mistake}", path.display()))
    })
}

/// Mends what editors and web pages bring and TOML forbids: CR as a line ending, half a character
/// at the very end, and outside quotes, no-break spaces and the capital in `0X`.
fn tidy(text: &str) -> String {
    let text = text.strip_suffix(char::REPLACEMENT_CHARACTER).unwrap_or(text);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // A no-break space has two bytes, so a token lies at the same place in both texts.
    let mended = text.replace('\u{a0}', "  ").replace("0X", "0x");
    let tokens = Source::new(&mended).lex().map(|token| {
        let is_quoted = token.kind().encoding().is_some();
        &(if is_quoted { &text } else { &mended })[token.span().start()..token.span().end()]
    });
    tokens.collect()
}

fn read(text: &str) -> Result<ConfigFile, Mistake> {
    let table = DeTable::parse(text).map_err(|error| {
        let advice = "expected TOML: each key once, as `key = value`, with text in double quotes";
        Mistake::new(error.span().unwrap_or_default(), format!("{}; {advice}", error.message()))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(written, _)| written.span().start);

    let mut file = ConfigFile { text: text.into(), ..ConfigFile::default() };
    let mut seen = Vec::new();
    for (written, item) in entries {
        let name = written.get_ref().replace('_', "-");
        if seen.contains(&name) {
            let message = format!("`{name}` is set twice; expected it once");
            return Err(Mistake::new(written.span(), message));
        }
        let result = if let Some(key) = KEYS.iter().find(|key| key.name() == name) {
            read_key(key, item, &mut file.settings)
        } else if name == LOG_LEVEL {
            read_value(item, Syntax::Text, parse::log_level).map(|it| file.log_level = Some(it))
        } else {
            let names = KEYS.iter().map(Key::name).collect::<Vec<_>>().join(", ");
            let message = format!("unknown key `{written}`; expected one of {names}, {LOG_LEVEL}");
            return Err(Mistake::new(written.span(), message));
        };
        result.map_err(|it| Mistake::new(it.span(), format!("{name}: {it}")))?;
        seen.push(name);
    }
    Ok(file)
}

/// A list may be an array, or one value alone.
fn read_key(key: &Key<Settings>, item: &Item<'_>, settings: &mut Settings) -> Result<(), Mistake> {
    let mut put = |text: &str| (key.put)(settings, text);
    match item.get_ref() {
        DeValue::Array(items) if key.is_list => {
            items.iter().try_for_each(|item| read_value(item, key.syntax, &mut put))
        }
        DeValue::Table(table) if key.syntax == Syntax::VlanMapping => {
            table.iter().try_for_each(|(id, pkey)| {
                if id.get_ref().parse::<u16>().is_err() {
                    let advice = "expected 1 to 4094, and other keys above [vlan]";
                    return Err(Mistake::new(
                        id.span(),
                        format!("`{id}` is not a VLAN id; {advice}"),
                    ));
                }
                read_value(pkey, Syntax::Hexadecimal, |pkey| put(&format!("{id}={pkey}")))
            })
        }
        _ => read_value(item, key.syntax, put),
    }
}

/// Gives one value to `parse`, as the text that a flag would have.
fn read_value<T>(
    item: &Item<'_>,
    syntax: Syntax,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, Mistake> {
    let is_empty = item.get_ref().as_str() == Some("");
    let found = if is_empty { "empty string" } else { item.get_ref().type_str() };
    let misfit = |expected| Err(format!("this {found} does not fit; expected {expected}"));
    let result = match (item.get_ref(), syntax) {
        (DeValue::Boolean(is_on), Syntax::Switch) => parse(&is_on.to_string()),
        (_, Syntax::Switch) => misfit("true or false, with no quotes"),
        _ if is_empty => misfit("a value"),
        // Such bytes do no harm in a comment.
        (DeValue::String(text), _) if text.contains(char::REPLACEMENT_CHARACTER) => {
            Err("the text is in another encoding; expected UTF-8".into())
        }
        (DeValue::String(text), _) => parse(text),
        // A bare `8001` is decimal to TOML and hexadecimal to the command line.
        (DeValue::Integer(number), Syntax::Hexadecimal) if number.radix() != 16 => {
            Err(format!("`{number}` is not written in hexadecimal; expected it to start with 0x"))
        }
        (DeValue::Integer(number), _) => parse(&number.to_string()),
        _ => misfit("one value, in double quotes unless it is a number"),
    };
    result.map_err(|message| Mistake::new(item.span(), message))
}

/// The settings that are given, as a file that reads back the same.
pub fn render(settings: &Settings) -> String {
    let lines = KEYS.iter().filter_map(|key| {
        let texts = (key.get)(settings);
        let first = texts.first()?.clone();
        let value = match key.syntax {
            // It was no list in the first release, whose readers expect what they got then.
            _ if key.field == "device" && texts.len() == 1 => toml::Value::from(first).to_string(),
            _ if key.is_list => toml::Value::from(texts).to_string(),
            Syntax::Number | Syntax::Switch => first,
            _ => toml::Value::from(first).to_string(),
        };
        Some(format!("{} = {value}\n", key.name()))
    });
    lines.collect()
}
