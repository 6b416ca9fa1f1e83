//! Errors in the terms of the command line.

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
    fn the_library_still_says_each_phrase_that_gets_a_flag() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let library = source(&root.join("src")) + &source(&root.join("netstack/src"));
        for (words, _) in FLAGS {
            assert!(library.contains(words), "no message says `{words}`");
        }
    }
}
