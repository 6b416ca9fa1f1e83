//! The threads that wait, so that the one that carries traffic need not.

use std::thread;

/// Starts a thread that ends with the process. If it cannot, warns of the `loss` and returns false.
pub fn spawn(name: &str, loss: &str, work: impl FnOnce() + Send + 'static) -> bool {
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    let warn = |error: &_| {
        log::warn!(
            "cannot start the {name} thread: {error}, so {loss}; raise the limit of tasks \
             (ulimit -u, or TasksMax=) and restart"
        );
    };
    spawned.inspect_err(warn).is_ok()
}
