//! As much of Rust's syntax as it takes to find string literals, and the calls around them.

use std::fmt;

pub enum Token {
    /// A path such as `log::warn!`, a keyword, a number or a punctuation mark.
    Word(String),
    /// A string literal's value.
    Text(String),
    /// The opening bracket, and what it encloses.
    Group(char, Vec<Token>),
}

impl Token {
    /// Empty for a literal or a group.
    pub fn word(&self) -> &str {
        if let Self::Word(word) = self { word } else { "" }
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Word(word) => f.write_str(word),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Group(_, inner) => {
                write!(f, "({})", inner.iter().map(Self::to_string).collect::<String>())
            }
        }
    }
}

pub fn parse(mut source: &str) -> Vec<Token> {
    let mut open = vec![(' ', Vec::new())];
    while let Some(first) = source.chars().next() {
        let after = |from: usize, end: &str| {
            from + source[from..].find(end).expect("a comment or literal ends") + end.len()
        };
        let fence = source.strip_prefix('r').or(source.strip_prefix("br"));
        let fence = fence.and_then(|rest| Some(rest.split_once('"')?.0));
        let mut token = None;
        let mut len = first.len_utf8();
        match first {
            _ if first.is_whitespace() => {}
            _ if source.starts_with("//") => len = after(0, "\n"),
            _ if source.starts_with("/*") => len = after(0, "*/"),
            _ if source.starts_with("'\\") => len = after(3, "'"),
            // Without the second quote, it is a lifetime.
            '\'' if source.chars().nth(2) == Some('\'') => len = after(1, "'"),
            _ if fence.is_some_and(|fence| fence.chars().all(|it| it == '#')) => {
                let (start, end) = (after(0, "\""), format!("\"{}", fence.unwrap()));
                len = after(start, &end);
                token = Some(Token::Text(source[start..len - end.len()].into()));
            }
            '"' => {
                let (text, rest) = string(&source[1..]);
                (token, len) = (Some(Token::Text(text)), source.len() - rest.len());
            }
            '(' | '[' | '{' => open.push((first, Vec::new())),
            ')' | ']' | '}' => token = open.pop().map(|(open, inner)| Token::Group(open, inner)),
            _ => {
                let is_path = |it: char| it.is_alphanumeric() || "_:!".contains(it);
                if first != '!' && is_path(first) {
                    len = source.find(|it| !is_path(it)).unwrap_or(source.len());
                }
                token = Some(Token::Word(source[..len].into()));
            }
        }
        open.last_mut().expect("brackets pair up").1.extend(token);
        source = &source[len..];
    }
    assert_eq!(open.len(), 1, "brackets pair up");
    open.remove(0).1
}

/// Reads up to the closing quote, and gives what follows it too.
fn string(source: &str) -> (String, &str) {
    let (mut text, mut rest) = (String::new(), source.chars());
    loop {
        match rest.next().expect("a string ends") {
            '"' => return (text, rest.as_str()),
            '\\' => match rest.next() {
                Some('\n') => rest = rest.as_str().trim_start().chars(),
                Some('n' | 'r' | 't') => text.push(' '),
                other => text.extend(other),
            },
            other => text.push(other),
        }
    }
}
