//! Keeps a limit that bites with every packet to one line of the log.

#[derive(Default)]
pub struct Once(bool);

impl Once {
    /// True at the first call only.
    pub fn is_first(&mut self) -> bool {
        !core::mem::replace(&mut self.0, true)
    }
}
