//! Messages and descriptors on a Unix stream: a 32-bit length in network order, then that much JSON.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fmt, iter};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use super::message::{Descriptor, Message, VERSION};

const LONGEST_MESSAGE: usize = 64 << 20;
const MOST_DESCRIPTORS: usize = 32;
/// How long the other end may leave a message unread, once the socket is full.
const SEND_LIMIT: Duration = Duration::from_secs(3);

pub struct Channel(UnixStream);

#[derive(Serialize, Deserialize)]
struct Frame<M> {
    version: u32,
    #[serde(default)]
    descriptors: Vec<Descriptor>,
    message: M,
}

/// Those that came with a message. What is not taken is closed.
#[derive(Default)]
pub struct Descriptors(Vec<(Descriptor, OwnedFd)>);

/// Why an exchange has ended early. It prints as what the other process did.
#[derive(Debug)]
pub enum Broken {
    Gone,
    Silent,
    Refused(String),
    OtherVersion(u32),
    Garbled(String),
}

impl Channel {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self(socket.into().into())
    }

    /// A channel, and its other end for another process.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        UnixStream::pair().map(|(near, far)| (Self(near), far.into()))
    }

    pub fn send(&self, message: &Message) -> Result<(), Broken> {
        self.send_with(message, &[])
    }

    pub fn send_with(
        &self,
        message: &Message,
        descriptors: &[(Descriptor, BorrowedFd<'_>)],
    ) -> Result<(), Broken> {
        let (descriptors, files): (_, Vec<_>) = descriptors.iter().copied().unzip();
        let text = serde_json::to_vec(&Frame { version: VERSION, descriptors, message })?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        let len = u32::try_from(text.len()).unwrap_or(u32::MAX).to_be_bytes();
        self.0.set_write_timeout(Some(SEND_LIMIT))?;
        retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(&len)], &mut rights, SendFlags::NOSIGNAL))
            .map_err(io::Error::from)?;
        Ok((&self.0).write_all(&text)?)
    }

    /// Says why this end gives up. Returns whether the other end was there to be told.
    pub fn refuse(&self, reason: impl fmt::Display) -> bool {
        self.send(&Message::Refusal(format!("{reason:#}"))).is_ok()
    }

    pub fn receive(&self, limit: Duration) -> Result<Message, Broken> {
        self.receive_with(Some(limit)).map(|(message, _)| message)
    }

    /// `limit` is how long the other end may be silent.
    pub fn receive_with(&self, limit: Option<Duration>) -> Result<(Message, Descriptors), Broken> {
        self.0.set_read_timeout(limit)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let (mut rights, mut len) = (RecvAncillaryBuffer::new(&mut space), [0; 4]);
        let received = retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut len)], &mut rights, RecvFlags::CMSG_CLOEXEC)
        });
        (&self.0).read_exact(&mut len[received.map_err(io::Error::from)?.bytes..])?;
        let mut files = Vec::new();
        for ancillary in rights.drain() {
            if let RecvAncillaryMessage::ScmRights(some) = ancillary {
                files.extend(some);
            }
        }
        let len = u32::from_be_bytes(len) as usize;
        if len > LONGEST_MESSAGE {
            return Err(Broken::Garbled(format!("{len} bytes are more than {LONGEST_MESSAGE}")));
        }
        let mut text = vec![0; len];
        (&self.0).read_exact(&mut text)?;

        let Frame { version, .. } = serde_json::from_slice::<Frame<serde::de::IgnoredAny>>(&text)?;
        if version != VERSION {
            return Err(Broken::OtherVersion(version));
        }
        match serde_json::from_slice(&text)? {
            Frame { message: Message::Refusal(reason), .. } => Err(Broken::Refused(reason)),
            Frame { descriptors, .. } if descriptors.len() != files.len() => {
                Err(Broken::Garbled("descriptors were lost, as happens at `ulimit -n`".into()))
            }
            Frame { message, descriptors, .. } => {
                Ok((message, Descriptors(iter::zip(descriptors, files).collect())))
            }
        }
    }

    /// Waits for `time`, in which the other end has nothing to say unless it gives up.
    pub fn expect_silence(&self, time: Duration) -> Result<(), Broken> {
        match self.has_news(time) {
            true => Err(self.receive(SEND_LIMIT).err().unwrap_or_else(Broken::out_of_turn)),
            false => Ok(()),
        }
    }

    /// Whether a message or the end comes within `time`. An interruption only shortens the wait.
    pub fn has_news(&self, time: Duration) -> bool {
        let time = Timespec::try_from(time).ok();
        poll(&mut [PollFd::new(self, PollFlags::IN)], time.as_ref()) == Ok(1)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Descriptors {
    pub fn take(&mut self, wanted: Descriptor) -> Option<OwnedFd> {
        let index = self.0.iter().position(|&(name, _)| name == wanted)?;
        Some(self.0.remove(index).1)
    }

    pub fn require(&mut self, wanted: Descriptor) -> Result<OwnedFd, Broken> {
        self.take(wanted).ok_or_else(|| Broken::Garbled("a descriptor is missing".into()))
    }
}

impl Broken {
    pub fn out_of_turn() -> Self {
        Self::Garbled("a message came out of turn".into())
    }

    /// `who` is the other process. A refusal has its own cause and remedy.
    pub fn blame(self, who: &str) -> anyhow::Error {
        anyhow::Error::msg(match self {
            Self::Refused(reason) => reason,
            Self::Gone => format!("{who} has ended in mid-exchange; see its log, and try again"),
            Self::Silent => format!("{who} is silent in mid-exchange; is its process stopped?"),
            Self::OtherVersion(version) => format!(
                "{who} speaks version {version} of the handover, and this program version \
                 {VERSION}; use a later ipoib, or stop the driver and start it again"
            ),
            Self::Garbled(why) => format!(
                "cannot follow the handover of {who}: {why}; stop the driver and start it again"
            ),
        })
    }
}

impl From<io::Error> for Broken {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            WouldBlock | TimedOut => Self::Silent,
            UnexpectedEof | BrokenPipe | ConnectionReset => Self::Gone,
            _ => Self::Garbled(error.to_string()),
        }
    }
}

impl From<serde_json::Error> for Broken {
    fn from(error: serde_json::Error) -> Self {
        Self::Garbled(error.to_string())
    }
}
