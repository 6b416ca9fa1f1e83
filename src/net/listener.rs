//! Accepting TCP connections.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::{fmt, io};

use tokio::sync::Notify;

use super::backlog::Backlog;
use super::state::{first_of, listen_endpoint};
use super::{Stack, TcpStream};

const USUAL_BACKLOG: usize = 128;
const LONGEST_BACKLOG: usize = 1024;

/// A TCP port that takes connections. Dropping it resets those that were not accepted.
pub struct TcpListener {
    stack: Stack,
    address: SocketAddr,
    signal: Arc<Notify>,
}

impl TcpListener {
    /// Listens, with a backlog of 128. Port 0 chooses a free one.
    ///
    /// # Errors
    ///
    /// If the address is in use or is not the interface's, or the stack has 4,096 sockets.
    pub async fn bind(stack: &Stack, address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_with_backlog(stack, address, USUAL_BACKLOG).await
    }

    /// As [`bind`](Self::bind), with room for 1 to 1,024 connections that wait to be accepted. A
    /// further SYN is dropped and counted as `backlog_full`, and its sender tries again.
    ///
    /// # Errors
    ///
    /// The same.
    pub async fn bind_with_backlog(
        stack: &Stack,
        address: impl ToSocketAddrs,
        backlog: usize,
    ) -> io::Result<Self> {
        let (address, mut state) = (first_of(address)?, stack.lock());
        let state = state.working()?;
        let taken: Vec<_> = state.backlogs.keys().copied().map(listen_endpoint).collect();
        let (address, capacity) =
            (state.claim(address, &taken)?, backlog.clamp(1, LONGEST_BACKLOG));
        let backlog =
            Backlog::new(&mut state.sockets, listen_endpoint(address), capacity, state.buffer_size);
        let signal = backlog.signal.clone();
        state.backlogs.insert(address, backlog);
        Ok(Self { stack: stack.clone(), address, signal })
    }

    /// The next connection, and its peer. Cancelling it loses none.
    ///
    /// # Errors
    ///
    /// If the link has failed, or the stack has 4,096 sockets.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let stream = self.stack.until(&self.signal, |state| {
            state.require_room()?;
            let handle =
                state.backlogs.get_mut(&self.address).and_then(|it| it.take(&state.sockets));
            Ok(handle.map(|handle| TcpStream::adopt(&self.stack, state, handle)))
        });
        let stream = stream.await?;
        stream.peer_addr().map(|peer| (stream, peer))
    }

    /// What it is bound to.
    ///
    /// # Errors
    ///
    /// None. The result is that of tokio's own.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}

impl Drop for TcpListener {
    fn drop(&mut self) {
        let mut state = self.stack.lock();
        for handle in
            state.backlogs.remove(&self.address).into_iter().flat_map(Backlog::into_handles)
        {
            state.tcp(handle).abort();
            state.abandon(handle);
        }
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TcpListener").field(&self.address).finish()
    }
}
