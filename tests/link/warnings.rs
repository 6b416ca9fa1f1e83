//! The warnings that the links of one test have logged.

use std::cell::RefCell;

thread_local! {
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Keeper;

impl log::Log for Keeper {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        WARNINGS.with_borrow_mut(|all| all.push(record.args().to_string()));
    }

    fn flush(&self) {}
}

pub fn start_keeping() {
    // Another test may have done so already.
    let _ = log::set_logger(&Keeper);
    log::set_max_level(log::LevelFilter::Warn);
}

/// How many hold these words.
pub fn warnings(words: &str) -> usize {
    WARNINGS.with_borrow(|all| all.iter().filter(|line| line.contains(words)).count())
}
