//! Errors in the terms of the command line, and text that is safe to show.

/// A mistake in how the command was called, which exits with status 2.
#[derive(Debug)]
pub struct UsageError(pub String);

impl std::fmt::Display for UsageError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// The library's advice names no flag. These are its words, and those for a user of the binary.
const FLAGS: [(&str, &str); 5] = [
    ("the device `soft`", "`--device soft`"),
    ("a port as DEV[:PORT]", "a port with `--device DEV[:PORT]`"),
    (", such as the heap", " (--pool-memory heap)"),
    ("raise the limit of stations", "raise --max-stations"),
    ("choose a capture file", "give --capture a file"),
];

/// Advice from the library, with the flags that follow it.
pub fn with_flags(advice: &str) -> String {
    FLAGS.iter().fold(advice.into(), |advice, (words, flag)| advice.replace(words, flag))
}

/// Escapes whatever could end a line, steer a terminal or turn the text around, such as a newline
/// in a file's name.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        // Unicode's line separators and directional controls (UAX #9) are not of the class Cc.
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    /// All the code under `path`, but for this file.
    fn source(path: &Path) -> String {
        match fs::read_dir(path) {
            Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
            Err(_) if path.ends_with(file!()) => String::new(),
            Err(_) => fs::read_to_string(path).unwrap_or_default(),
        }
    }

    #[test]
    fn only_what_is_not_text_is_escaped() {
        let shown = printable("a\n\r\t\x1b[1m\x7f\u{9b}\u{2028}\u{202e}");
        assert_eq!(shown, r"a\n\r\t\u{1b}[1m\u{7f}\u{9b}\u{2028}\u{202e}");
        assert_eq!(printable(r#"Bob's "café" \ 捕获"#), r#"Bob's "café" \ 捕获"#);
    }

    #[test]
    fn the_library_still_says_each_phrase_that_gets_a_flag() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let library = source(&root.join("src")) + &source(&root.join("netstack/src"));
        for (words, _) in FLAGS {
            assert!(library.contains(words), "no message says `{words}`");
        }
    }
}
