//! A UDP socket.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ipoib_netstack::{Error, ErrorKind as OurKind};
use smoltcp::iface::SocketHandle;
use smoltcp::socket::udp::{self, PacketBuffer, PacketMetadata, SendError};

use super::Stack;
use super::state::{Signals, first_of, listen_endpoint, socket_address};

/// What an IPv6 packet of 65,535 bytes holds.
const LONGEST: usize = 65_535 - 40 - 8;
/// A buffer has room for one datagram for each this many of its bytes.
const SHARE: usize = 256;

/// A UDP socket, which any number of tasks can share. Join groups with
/// [`Stack::with_interface`].
pub struct UdpSocket {
    stack: Stack,
    handle: SocketHandle,
    address: SocketAddr,
    peer: Mutex<Option<SocketAddr>>,
    signals: Arc<Signals>,
    has_sent_empty: AtomicBool,
}

impl UdpSocket {
    /// Port 0 chooses a free one. A group's address takes the whole port, as `0.0.0.0` does.
    ///
    /// # Errors
    ///
    /// If the address is in use or is not the interface's, or the stack has 4,096 sockets.
    pub async fn bind(stack: &Stack, address: impl ToSocketAddrs) -> io::Result<Self> {
        let (address, mut state) = (first_of(address)?, stack.lock());
        let state = state.working()?;
        let taken =
            state.datagrams.keys().map(|&it| state.sockets.get::<udp::Socket>(it).endpoint());
        let taken: Vec<_> = taken.collect();
        // smoltcp would send from a group's address, and give its datagrams to any socket on the port.
        let ip =
            if address.ip().is_multicast() { Ipv4Addr::UNSPECIFIED.into() } else { address.ip() };
        let claimed = state.claim(SocketAddr::new(ip, address.port()), &taken)?;
        let (address, size) = (SocketAddr::new(address.ip(), claimed.port()), state.buffer_size);
        let buffer = || PacketBuffer::new(vec![PacketMetadata::EMPTY; size / SHARE], vec![0; size]);
        let mut socket = udp::Socket::new(buffer(), buffer());
        socket.bind(listen_endpoint(claimed)).expect("the socket is new, and the port is not 0");
        let (handle, signals) = (state.sockets.add(socket), Arc::<Signals>::default());
        let handle = state.remains.put_first(&mut state.sockets, handle);
        state.datagrams.insert(handle, signals.clone());
        let (peer, has_sent_empty) = Default::default();
        Ok(Self { stack: stack.clone(), handle, address, peer, signals, has_sent_empty })
    }

    /// Sets the peer for [`send`](Self::send), and from then on receives from no other.
    ///
    /// # Errors
    ///
    /// If the address cannot be read.
    pub async fn connect(&self, peer: impl ToSocketAddrs) -> io::Result<()> {
        *self.peer.lock().unwrap_or_else(PoisonError::into_inner) = Some(first_of(peer)?);
        Ok(())
    }

    /// Queues a datagram, once there is room. One that cannot be delivered is counted by the link.
    ///
    /// # Errors
    ///
    /// If it exceeds the buffer or 65,487 bytes, the address cannot be sent to, it is IPv4 and the
    /// interface has no such address, or the link has failed.
    pub async fn send_to(&self, data: &[u8], to: impl ToSocketAddrs) -> io::Result<usize> {
        let to = first_of(to)?;
        let own = self.address.ip();
        if !own.is_unspecified() && own.is_ipv4() != to.is_ipv4() {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let sent = self.stack.until(&self.signals.writable, |state| {
            // smoltcp would discard it.
            if to.is_ipv4() && state.interface.parts().1.ipv4_addr().is_none() {
                return Err(ErrorKind::AddrNotAvailable.into());
            }
            let socket = state.udp(self.handle);
            let most = LONGEST.min(socket.payload_send_capacity());
            if data.len() > most {
                let cause = format!("a datagram of {} bytes is too long", data.len());
                let remedy = format!("send at most {most}");
                return Err(Error::new(OurKind::InvalidInput, cause, remedy).into());
            }
            match socket.send_slice(data, (to.ip(), to.port())) {
                Ok(()) => {
                    self.has_sent_empty.fetch_or(data.is_empty(), Ordering::Relaxed);
                    state.wake_driver();
                    Ok(Some(data.len()))
                }
                Err(SendError::BufferFull) => Ok(None),
                Err(SendError::Unaddressable) => Err(ErrorKind::InvalidInput.into()),
            }
        });
        sent.await
    }

    /// The next datagram's length and sender. What does not fit the buffer is lost. Cancelling it
    /// loses no datagram.
    ///
    /// # Errors
    ///
    /// If the link has failed.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let received = self.stack.until(&self.signals.readable, |state| {
            let (peer, socket) = (self.peer_addr().ok(), state.udp(self.handle));
            while let Ok((data, metadata)) = socket.recv() {
                let (len, sender) =
                    (data.len().min(buffer.len()), socket_address(metadata.endpoint));
                if peer.is_none_or(|peer| (peer.ip(), peer.port()) == (sender.ip(), sender.port()))
                {
                    buffer[..len].copy_from_slice(&data[..len]);
                    return Ok(Some((len, sender)));
                }
            }
            Ok(None)
        });
        received.await
    }

    /// [`send_to`](Self::send_to) the peer.
    ///
    /// # Errors
    ///
    /// The same, and if it is not connected.
    pub async fn send(&self, data: &[u8]) -> io::Result<usize> {
        self.send_to(data, self.peer_addr()?).await
    }

    /// [`recv_from`](Self::recv_from), without the sender.
    ///
    /// # Errors
    ///
    /// The same.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buffer).await.map(|(len, _)| len)
    }

    /// What it is bound to.
    ///
    /// # Errors
    ///
    /// None. The result is that of tokio's own.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    /// What it is connected to.
    ///
    /// # Errors
    ///
    /// If it is not.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.peer
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .ok_or(ErrorKind::NotConnected.into())
    }
}

impl Drop for UdpSocket {
    fn drop(&mut self) {
        self.stack.lock().abandon_udp(self.handle, *self.has_sent_empty.get_mut());
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("UdpSocket").field(&self.address).finish()
    }
}
