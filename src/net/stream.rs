//! A TCP connection.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{self, RecvError};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Stack;
use super::state::{
    State, Stream, TIMEOUT, listen_endpoint, new_tcp_socket, shut_down, socket_address, watch_peer,
};

/// A TCP connection. One whose peer answers no keep-alive for two minutes counts as reset. If the
/// peer had closed its end before the accept, keep-alives begin only with the first write.
///
/// Dropping it closes the connection once its data has been delivered, or resets it after two
/// minutes in which none was.
pub struct TcpStream {
    stack: Stack,
    handle: SocketHandle,
    /// smoltcp forgets them when the connection ends.
    ends: [SocketAddr; 2],
    is_shut_down: bool,
}

impl TcpStream {
    /// Connects to each of the addresses in turn, until one answers.
    ///
    /// # Errors
    ///
    /// The last one's: it refused, or did not answer in two minutes, or the interface has no address
    /// of its IP version. Also if the link has failed, or the stack has 4,096 sockets.
    pub async fn connect(stack: &Stack, addresses: impl ToSocketAddrs) -> io::Result<Self> {
        let addresses: Vec<_> = addresses.to_socket_addrs()?.collect();
        let mut result = Err(ErrorKind::InvalidInput.into());
        for address in addresses {
            result = Self::connect_to(stack, address).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    async fn connect_to(stack: &Stack, peer: SocketAddr) -> io::Result<Self> {
        let stream = Self::open(stack, peer)?;
        poll_fn(|context| -> Poll<io::Result<()>> {
            let mut state = stack.lock();
            let state = state.working()?;
            let started = stream.entry(state).opened;
            match state.tcp(stream.handle).state() {
                tcp::State::SynSent | tcp::State::SynReceived => {
                    stream.wait(state, context, |it| &mut it.writer)
                }
                tcp::State::Closed if state.interface.now() >= started + TIMEOUT => {
                    Poll::Ready(Err(ErrorKind::TimedOut.into()))
                }
                tcp::State::Closed => Poll::Ready(Err(ErrorKind::ConnectionRefused.into())),
                _ => Poll::Ready(Ok(())),
            }
        })
        .await?;
        Ok(stream)
    }

    fn open(stack: &Stack, peer: SocketAddr) -> io::Result<Self> {
        let mut state = stack.lock();
        let state = state.working()?;
        let connected = state.sockets.iter().filter_map(|(_, socket)| {
            let socket: &tcp::Socket<'_> = smoltcp::socket::AnySocket::downcast(socket)?;
            socket.local_endpoint().map(Into::into)
        });
        let taken: Vec<_> =
            connected.chain(state.backlogs.keys().copied().map(listen_endpoint)).collect();
        let port = state.claim((Ipv4Addr::UNSPECIFIED, 0).into(), &taken)?.port();
        let mut socket = new_tcp_socket(state.buffer_size);
        // smoltcp would panic on a route lookup for anything but a host.
        let is_host = smoltcp::wire::IpAddress::from(peer.ip()).is_unicast();
        if !is_host
            || socket.connect(state.interface.context(), (peer.ip(), peer.port()), port).is_err()
        {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let handle = state.sockets.add(socket);
        state.wake_driver();
        Ok(Self::adopt(stack, state, handle))
    }

    pub(super) fn adopt(stack: &Stack, state: &mut State, handle: SocketHandle) -> Self {
        let opened = state.interface.now();
        state
            .streams
            .insert(handle, Stream { reader: None, writer: None, opened, remainder: None });
        let socket = state.tcp(handle);
        let ends = [socket.local_endpoint(), socket.remote_endpoint()];
        let ends = ends.map(|end| socket_address(end.expect("the connection is open")));
        Self { stack: stack.clone(), handle, ends, is_shut_down: false }
    }

    fn entry<'a>(&self, state: &'a mut State) -> &'a mut Stream {
        state.streams.get_mut(&self.handle).expect("it is there until the stream is dropped")
    }

    fn wait<T>(
        &self,
        state: &mut State,
        context: &Context<'_>,
        place: fn(&mut Stream) -> &mut Option<Waker>,
    ) -> Poll<T> {
        *place(self.entry(state)) = Some(context.waker().clone());
        Poll::Pending
    }

    /// This end.
    ///
    /// # Errors
    ///
    /// None here or in the next three. The results are those of tokio's own.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.ends[0])
    }

    /// The other end.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.ends[1])
    }

    /// Whether Nagle's algorithm is off. It is on by default.
    pub fn nodelay(&self) -> io::Result<bool> {
        Ok(!self.stack.lock().tcp(self.handle).nagle_enabled())
    }

    /// Turns Nagle's algorithm off or on.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        let mut state = self.stack.lock();
        state.tcp(self.handle).set_nagle_enabled(!nodelay);
        state.wake_driver();
        Ok(())
    }
}

impl AsyncRead for TcpStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.stack.lock();
        if let Some(remainder) = &mut self.entry(&mut state).remainder {
            let len = remainder.read(buffer.initialize_unfilled())?;
            buffer.advance(len);
            return Poll::Ready(Ok(()));
        }
        let (socket, room) = (state.tcp(self.handle), buffer.remaining());
        // The data may wrap round the end of the socket's buffer.
        let outcome = (0..2).try_for_each(|_| {
            socket.recv(|data| {
                let len = data.len().min(buffer.remaining());
                (len, buffer.put_slice(&data[..len]))
            })
        });
        match outcome {
            _ if buffer.remaining() < room || room == 0 => {
                state.wake_driver();
                Poll::Ready(Ok(()))
            }
            Err(RecvError::Finished) => Poll::Ready(Ok(())),
            Err(RecvError::InvalidState) => Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
            Ok(()) => self.wait(state.working()?, context, |it| &mut it.reader),
        }
    }
}

impl AsyncWrite for TcpStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.stack.lock();
        let (state, mut total) = (state.working()?, 0);
        let closed =
            if self.is_shut_down { ErrorKind::BrokenPipe } else { ErrorKind::ConnectionReset };
        for part in parts {
            let len = state.tcp(self.handle).send_slice(part).map_err(|_| closed)?;
            total += len;
            if total == 0 && !part.is_empty() {
                return self.wait(state, context, |it| &mut it.writer);
            } else if len < part.len() {
                break;
            }
        }
        // The backlog has stopped watching a peer that had finished, and now an answer is due.
        if total > 0 && state.tcp(self.handle).timeout().is_none() {
            watch_peer(state.tcp(self.handle), true);
        }
        state.wake_driver();
        Poll::Ready(Ok(total))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut_down = true;
        let mut state = self.stack.lock();
        shut_down(state.working()?.tcp(self.handle));
        state.wake_driver();
        Poll::Ready(Ok(()))
    }
}

impl Drop for TcpStream {
    fn drop(&mut self) {
        self.stack.lock().abandon(self.handle);
    }
}

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpStream")
            .field("addr", &self.ends[0])
            .field("peer", &self.ends[1])
            .finish()
    }
}
