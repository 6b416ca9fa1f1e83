//! TCP and UDP on an [`Interface`], used as tokio's own are.
//!
//! A [`Stack`] runs the interface in a task. Its sockets differ from `tokio::net`'s in taking the
//! stack as their first argument. A wildcard address stands for both IP versions, and a host name is
//! looked up by the system's resolver, which blocks.
//!
//! This module needs the feature `tokio`.
//!
//! ```
//! use ipoib::net::{Stack, TcpListener, TcpStream};
//! use ipoib::{DeviceName, Interface};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let fabric = DeviceName::private_fabric()?; // or "mlx5_0:1".parse()?
//! let (here, there) = (Stack::new(Interface::open(&fabric)?)?, Stack::new(Interface::open(&fabric)?)?);
//! here.with_interface(|it| it.add_address([192, 0, 2, 1], 24))?;
//! there.with_interface(|it| it.add_address([192, 0, 2, 2], 24))?;
//!
//! let listener = TcpListener::bind(&there, "0.0.0.0:7").await?;
//! TcpStream::connect(&here, "192.0.2.2:7").await?.write_all(b"hello").await?;
//! let (mut stream, _) = listener.accept().await?;
//! let mut text = String::new();
//! stream.read_to_string(&mut text).await?;
//! assert_eq!(text, "hello");
//! # Ok(())
//! # }
//! ```

mod backlog;
mod driver;
mod listener;
mod remains;
mod state;
mod stream;
#[cfg(all(test, feature = "testing"))]
mod tests;
mod udp;

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use smoltcp::socket::dhcpv4;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

pub use self::listener::TcpListener;
use self::state::State;
pub use self::stream::TcpStream;
pub use self::udp::UdpSocket;
use crate::Interface;

/// An [`Interface`] that a task keeps running. Clones are handles to the same one.
///
/// The task ends, and closes the port, once every handle and socket has been dropped and the last
/// connection has ended. If the link fails for good, every socket gives that error.
#[derive(Clone)]
pub struct Stack(Arc<User>);

/// What the handles share. The task outlives it.
struct User(Shared);

#[derive(Clone)]
struct Shared(Arc<Mutex<State>>);

impl Shared {
    /// A panic in the caller's closure leaves the state whole.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.has_users = false;
        state.wake_driver();
    }
}

impl Stack {
    /// Spawns the task. It goes by the real clock, so the port may not be a test bench's.
    ///
    /// # Errors
    ///
    /// If the runtime cannot watch another descriptor.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has I/O and time enabled.
    pub fn new(mut interface: Interface) -> io::Result<Self> {
        let descriptor = interface.as_fd().try_clone_to_owned()?;
        // SAFETY: the descriptor is owned, so it stays open and the same until the `AsyncFd` is dropped.
        #[allow(unsafe_code)]
        let descriptor =
            unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        let seed = interface.parts().0.clock().seed();
        let shared = Shared(Arc::new(Mutex::new(State::new(interface, seed))));
        tokio::spawn(driver::Driver::new(shared.clone(), descriptor));
        Ok(Self(Arc::new(User(shared))))
    }

    /// Lends the interface, for its addresses, routes, groups, state and counters. The closure
    /// must not use the stack or its sockets.
    pub fn with_interface<T>(&self, action: impl FnOnce(&mut Interface) -> T) -> T {
        let mut state = self.lock();
        state.wake_driver();
        action(&mut state.interface)
    }

    /// Gets an IPv4 address and a default route by DHCP, and keeps the lease.
    pub fn start_dhcp(&self) {
        let state = &mut *self.lock();
        state.dhcp.get_or_insert_with(|| state.sockets.add(dhcpv4::Socket::new()));
        state.wake_driver();
    }

    /// Sets the bytes that later sockets buffer in each direction: 256 KiB by default, and always
    /// from 4 KiB to 64 MiB.
    pub fn set_buffer_size(&self, bytes: usize) {
        self.lock().buffer_size = bytes.clamp(4 << 10, 64 << 20);
    }

    /// Waits until the sockets that were dropped have sent their data, or have given up. No kernel
    /// does that once the process has ended.
    pub async fn drain(&self) {
        let signal = self.lock().drained.clone();
        // After a failure there is nothing to wait for.
        let _ = self.until(&signal, |state| Ok(state.remains.is_drained().then_some(()))).await;
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }

    /// Tries again after each `signal`. Any number of tasks can wait, and be cancelled.
    async fn until<T>(
        &self,
        signal: &Notify,
        mut attempt: impl FnMut(&mut State) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        // A caller whose attempts all end at once must not keep the stack's task from running.
        tokio::task::coop::consume_budget().await;
        loop {
            let signalled = signal.notified();
            if let Some(value) = attempt(self.lock().working()?)? {
                return Ok(value);
            }
            signalled.await;
        }
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stack").field(&self.lock().interface).finish()
    }
}
