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
    ("heap memory", "heap memory (--pool-memory heap)"),
    ("such as the heap", "such as the heap (--pool-memory heap)"),
    ("max_stations", "--max-stations"),
];

/// Advice from the library, with the flags that follow it.
pub fn with_flags(advice: &str) -> String {
    FLAGS.iter().fold(advice.into(), |advice, (words, flag)| advice.replace(words, flag))
}
