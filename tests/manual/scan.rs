//! Finds the messages in a source file.
//!
//! Messages reach the user through many helpers, so the scan does not follow them. It takes every
//! literal of two words or more for a message, and every one in snake case for a counter, unless it
//! can tell that it is something else.

use crate::tokens::{self, Token};

/// Calls that report a trouble, and how many of their arguments come before the remedy.
/// Even a single word counts in these, and one with no text to be seen is a finding too.
const REPORTERS: &[(&str, usize)] = &[
    ("warn!", ALL),
    ("error!", ALL),
    ("log!", ALL),
    ("eprint!", ALL),
    ("eprintln!", ALL),
    ("anyhow!", ALL),
    ("bail!", ALL),
    ("ensure!", ALL),
    ("context", ALL),
    ("with_context", ALL),
    ("UsageError", ALL),
    ("Error::msg", ALL),
    ("Error::other", ALL),
    ("Error::new", 2),
    // The doctor's.
    ("fail", 2),
    ("warn", 2),
    // Local wrappers of `Error::new`.
    ("damaged", ALL),
    ("failure", ALL),
    ("incoherent", ALL),
    ("violation", ALL),
    ("invalid", 1),
    ("not_found", 1),
    ("refuse", 1),
];
const ALL: usize = usize::MAX;

/// Functions and macros whose texts are good news, advice, or for developers.
const QUIET: &str = "info! debug! trace! pass remedy meaning hint expect assert! assert_eq! \
                     assert_ne! debug_assert! debug_assert_eq! unreachable!";

/// How advice begins. The manual gives remedies in its own words.
const ADVICE: &str =
    "allow check choose expected free give if load mount move name raise remove run see set wait";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A text in a reporter's arguments, or the name of a counter or a reason.
    Message,
    /// A text anywhere else, which may be a message or a part of one.
    Text,
    /// A call of a reporter whose text comes from elsewhere.
    Unseen,
}

pub fn findings(source: &str) -> Vec<(Kind, String)> {
    let mut scan = Scan::default();
    scan.walk(&tokens::parse(source), Place::Anywhere);
    scan.findings
}

/// What a message and its entry must share: the words, without punctuation and values.
pub fn words(text: &str) -> Vec<&str> {
    let is_part = |it: char| it.is_alphanumeric() || it == '_';
    let words = text.split(|it| !is_part(it));
    words.filter(|word| word.contains(char::is_alphabetic)).collect()
}

/// A format string up to its remedy, with `…` for each value.
fn cause(text: &str) -> String {
    let parts = text.split('{').map(|part| part.split_once('}').map_or(part, |(_, rest)| rest));
    let text = parts.collect::<Vec<_>>().join("…");
    text.split("; ").find(|clause| !words(clause).is_empty()).unwrap_or_default().trim().into()
}

/// Whether `path` is `name`, with or without modules before it.
fn is_called(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with("::"))
}

fn is_among(path: &str, names: &str) -> bool {
    names.split(' ').any(|name| is_called(path, name))
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Anywhere,
    Quiet,
    Reporter,
    /// Where single words name counters, or reasons to be down or to skip a record.
    Namer,
}

impl Place {
    /// Inside the function of this name, or a call of it.
    fn of(path: &str, outer: Self) -> Self {
        match path {
            "drop_reasons!" => Self::Namer,
            // Here even a single word, or mere advice, is all that the user gets.
            "Err" => Self::Reporter,
            _ if is_among(path, QUIET) => Self::Quiet,
            _ => outer,
        }
    }
}

#[derive(Default)]
struct Scan {
    findings: Vec<(Kind, String)>,
    /// The variables of this function that hold a text, each with the index of its finding.
    variables: Vec<(String, usize)>,
}

impl Scan {
    fn walk(&mut self, tokens: &[Token], outer: Place) {
        let (mut place, mut variable) = (outer, None);
        let (mut is_test, mut is_function) = (false, false);
        for (index, token) in tokens.iter().enumerate() {
            let back = |steps| index.checked_sub(steps).map_or("", |index| tokens[index].word());
            let is_block = matches!(token, Token::Group('{', _));
            let found = self.findings.len();
            match token {
                Token::Group('[', _) if back(1) == "#" => {
                    is_test |= token.to_string() == "(cfg(test))";
                }
                _ if is_test => is_test = !is_block && !matches!(token.word(), ";" | ","),
                Token::Word(name) if back(1) == "fn" => {
                    self.variables.clear();
                    place = if name == "name" { Place::Namer } else { Place::of(name, outer) };
                    is_function = true;
                }
                Token::Word(name) if back(1) == "let" => {
                    place = if name == "remedy" { Place::Quiet } else { outer };
                    variable = Some(name);
                }
                Token::Word(_) => {}
                Token::Text(text) if back(1) == "reason:" => self.text(text, Place::Namer),
                Token::Text(text) => self.text(text, place),
                Token::Group(_, inner) if is_function || is_block && !back(1).ends_with('!') => {
                    self.walk(inner, place);
                }
                Token::Group(_, inner) => self.call(back(1), inner, place),
            }
            if let Some(name) = variable {
                let texts =
                    (found..self.findings.len()).filter(|&it| self.findings[it].0 == Kind::Text);
                self.variables.extend(texts.map(|index| (name.clone(), index)));
            }
            if token.word() == ";" || is_function && is_block {
                (place, variable, is_function) = (outer, None, false);
            }
        }
    }

    fn call(&mut self, path: &str, arguments: &[Token], place: Place) {
        if path == "counters!" {
            let names = arguments.iter().map(Token::word).filter(|name| !words(name).is_empty());
            return self.findings.extend(names.map(|name| (Kind::Message, name.into())));
        }
        let reporter = REPORTERS.iter().find(|(name, _)| is_called(path, name));
        let Some(&(_, count)) = reporter.filter(|_| !arguments.is_empty()) else {
            return self.walk(arguments, Place::of(path, place));
        };
        let found = self.findings.len();
        let mut has_variable = false;
        for argument in arguments.split(|token| token.word() == ",").take(count) {
            self.walk(argument, Place::Reporter);
            for (name, index) in &self.variables {
                if argument.iter().any(|token| token.word() == name) {
                    self.findings[*index].0 = Kind::Message;
                    has_variable = true;
                }
            }
        }
        if !has_variable && self.findings.len() == found {
            let arguments: String = arguments.iter().map(Token::to_string).collect();
            self.findings.push((Kind::Unseen, format!("{path}({arguments})")));
        }
    }

    fn text(&mut self, text: &str, place: Place) {
        let cause = cause(text);
        let words = words(&cause);
        let Some(first) = words.first() else { return };
        let is_name = text.chars().all(|it| it.is_ascii_lowercase() || it == '_');
        let is_prose = words.len() > 1 && cause.contains(' ') && !is_among(first, ADVICE);
        let kind = match place {
            Place::Reporter => Kind::Message,
            Place::Namer if is_name => Kind::Message,
            Place::Anywhere if is_prose || is_name && text.contains('_') => Kind::Text,
            _ => return,
        };
        self.findings.push((kind, cause));
    }
}
