//! Send slots on loan, in which frames are cut up and given their checksums.

use alloc::vec::Vec;

use crate::DropReason;
use crate::adapter::{Adapter, Management};
use crate::dma::engine::{PACKET, PAYLOAD};
use crate::dma::loan::{Loan, Pledge};
use crate::dma::pool::Sending;
use crate::link::inbox::Frame;
use crate::link::ledger::Tally;
use crate::link::tx::Course;
use crate::link::{Link, tx};
use crate::translate::split::{self, Split};
use crate::wire::datagram::encapsulation;
use crate::wire::ethernet::EthernetHeader;
use crate::wire::virtio::Offload;

/// Why a frame is not in the tray.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unwritten {
    /// The rest of it goes into the next tray.
    Full,
    /// It needs an answer or a drop, and so the link. Nothing of it was written this time.
    Unusual,
}

struct Written {
    loan: Loan<Sending>,
    /// Of the packet at [`PACKET`].
    len: u16,
    /// Of the Ethernet header before the packet. With 0, it is a further piece of the frame before
    /// it, and has IPoIB's header already.
    header_len: u8,
}

/// Empty slots, and the packets that have been written into others.
pub struct SendTray {
    empty: Vec<Loan<Sending>>,
    written: Vec<Written>,
    slots: usize,
    /// Each partition's VLAN and MTU, when the tray was last filled.
    mtus: Vec<(Option<u16>, usize)>,
    pledge: Pledge,
}

/// For the link's thread.
impl SendTray {
    /// It holds nothing until [`Self::fill`], and then at most `slots`.
    pub fn new(pledge: Pledge, slots: usize) -> Self {
        let (empty, written) = (Vec::with_capacity(slots), Vec::with_capacity(slots));
        Self { empty, written, slots, mtus: Vec::new(), pledge }
    }

    /// Borrows what it lacks, and returns whether it could. It cannot while the adapter is behind.
    pub fn fill<A: Adapter + Management>(&mut self, link: &mut Link<A>) -> bool {
        let (transport, lacking) = (&mut link.parts.cx.transport, self.slots - self.lent());
        let is_behind = transport.unfinished_sends() >= link.parts.policy.send_window;
        if !transport.is_pledged(&self.pledge)
            || transport.send_pool().free_slots() < lacking
            || (is_behind && link.parts.fabric.state().is_up())
        {
            return false;
        }
        let pool = transport.send_pool_mut();
        self.empty.extend((0..lacking).map_while(|_| pool.take().map(|slot| pool.lend(slot))));
        self.mtus.clear();
        self.mtus.extend(link.parts.fabric.partitions().iter().map(|it| (it.vlan, it.mtu)));
        true
    }

    /// Has its own link send what was written, in order. The link counts what it drops.
    pub fn send<A: Adapter + Management>(&mut self, link: &mut Link<A>) {
        if !link.parts.cx.transport.is_pledged(&self.pledge) {
            return;
        }
        let mut course = None;
        for Written { loan, len, header_len } in self.written.drain(..) {
            let (parts, end) = (&mut link.parts, PACKET + usize::from(len));
            let slot = parts.cx.transport.send_pool_mut().take_back(loan);
            let result = match course {
                _ if header_len > 0 => {
                    let bytes = PACKET - usize::from(header_len)..end;
                    tx::send_in_place(parts, Frame { slot, bytes })
                }
                Some(Course { ends, parties }) => {
                    let sent = tx::send_datagram(parts, slot, PAYLOAD..end, ends);
                    match sent {
                        Ok(()) => parts.book_sent(parties, Tally::one(end - PAYLOAD)),
                        Err(reason) => parts.book_drop(parties, reason),
                    }
                    sent.map(|()| course)
                }
                None => {
                    parts.cx.transport.send_pool_mut().release(slot);
                    Ok(None)
                }
            };
            course = result.unwrap_or_default();
            // Nobody awaits the reason.
            let _ = link.after_send(result.map(drop).map_err(Into::into));
        }
    }

    /// Gives every slot back if they are this link's, with nothing sent.
    pub fn give_back<A: Adapter + Management>(&mut self, link: &mut Link<A>) {
        if link.parts.cx.transport.is_pledged(&self.pledge) {
            let pool = link.parts.cx.transport.send_pool_mut();
            for loan in self.empty.drain(..).chain(self.written.drain(..).map(|it| it.loan)) {
                let slot = pool.take_back(loan);
                pool.release(slot);
            }
        }
    }

    /// How many slots it holds.
    pub fn lent(&self) -> usize {
        self.empty.len() + self.written.len()
    }

    /// How many packets wait to be sent.
    pub fn packets(&self) -> usize {
        self.written.len()
    }
}

/// For whoever has the tray.
impl SendTray {
    /// As [`LinkExt::send_offloaded`](crate::internal::LinkExt::send_offloaded), which can also go
    /// on from `next_piece`.
    pub fn write(
        &mut self,
        frame: &[u8],
        offload: &Offload,
        next_piece: &mut usize,
    ) -> Result<(), Unwritten> {
        let (ethernet, header_len) = EthernetHeader::parse(frame)?;
        let (header, packet) = frame.split_at(header_len);
        let partition = self.mtus.iter().find(|(vlan, _)| *vlan == ethernet.vlan);
        let &(_, mtu) = partition.ok_or(Unwritten::Unusual)?;
        let Some(split) = Split::offloaded(packet, offload, mtu).transpose()? else {
            return self.write_whole(frame, header_len, offload, mtu);
        };
        if split.makes_fragments() {
            return Err(Unwritten::Unusual);
        }
        let (first, count) = (*next_piece, split.count());
        while *next_piece < count {
            let mut loan = self.empty.pop().ok_or(Unwritten::Full)?;
            let (before, out) = loan.bytes_mut().split_at_mut(PACKET);
            let len = split.write(packet, *next_piece, out) as u16;
            let header_len = if *next_piece == first {
                before[PACKET - header_len..].copy_from_slice(header);
                header_len as u8
            } else {
                before[PAYLOAD..].copy_from_slice(&encapsulation(ethernet.ether_type));
                0
            };
            self.written.push(Written { loan, len, header_len });
            *next_piece += 1;
        }
        *next_piece = 0;
        Ok(())
    }

    fn write_whole(
        &mut self,
        frame: &[u8],
        header_len: usize,
        offload: &Offload,
        mtu: usize,
    ) -> Result<(), Unwritten> {
        let (len, checksum) = (frame.len() - header_len, offload.checksum_behind(header_len)?);
        if len > mtu {
            return Err(Unwritten::Unusual);
        }
        let slot = self.empty.last_mut().ok_or(Unwritten::Full)?.bytes_mut();
        slot[PACKET - header_len..PACKET + len].copy_from_slice(frame);
        if let Some((start, offset)) = checksum {
            split::finish_checksum(&mut slot[PACKET..PACKET + len], start, offset)?;
        }
        let (len, header_len) = (len as u16, header_len as u8);
        self.written.extend(self.empty.pop().map(|loan| Written { loan, len, header_len }));
        Ok(())
    }
}

impl From<DropReason> for Unwritten {
    fn from(_: DropReason) -> Self {
        Self::Unusual
    }
}
