//! Equal slots in one registered region, each with exactly one owner.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;

use super::loan::Loan;
use super::region::Region;
use super::work::Buffer;
use crate::report::PoolUse;

/// Registered for each slot, but gathered behind the last for management datagrams. The smallest
/// pool, of four slots, thus has room for one.
pub(super) const MAD_SHARE: usize = 64;

/// Marks the pool that the adapter reads.
pub enum Sending {}
/// Marks the pool that the adapter writes.
pub enum Receiving {}

/// The CPU's claim on one slot. It cannot be copied, and posting gives it up.
#[must_use]
pub struct Slot<D>(u16, PhantomData<D>);

impl<D> Slot<D> {
    pub fn index(&self) -> usize {
        usize::from(self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Free,
    /// Someone has its [`Slot`].
    Held,
    /// Someone has its [`Loan`].
    Lent,
    /// A work request names it, but the adapter has not taken that yet.
    Staged,
    Posted,
}

pub struct Pool<D> {
    /// Never turned into a slice as a whole: the adapter may be using part of it.
    region: Region,
    slot_len: usize,
    owners: Box<[Owner]>,
    /// Last in, first out, so that a slot is reused while it is still cached.
    free: Vec<u16>,
    direction: PhantomData<D>,
}

// SAFETY: `Adapter` guarantees that the region is valid from any thread and that only this pool uses it.
unsafe impl<D> Send for Pool<D> {}

impl<D> Pool<D> {
    /// Also returns what the slots leave of the region. `None` if it is too short.
    ///
    /// # Safety
    ///
    /// The region is as `Adapter::register` guarantees for as long as the pool is used.
    pub(super) unsafe fn new(
        region: Region,
        slots: u16,
        slot_len: usize,
    ) -> Option<(Self, Region)> {
        let (region, rest) = region.split(usize::from(slots).checked_mul(slot_len)?)?;
        let owners = alloc::vec![Owner::Free; usize::from(slots)].into();
        let free = (0..slots).rev().collect();
        Some((Self { region, slot_len, owners, free, direction: PhantomData }, rest))
    }

    pub fn slots(&self) -> usize {
        self.owners.len()
    }

    pub fn slot_len(&self) -> usize {
        self.slot_len
    }

    #[inline]
    pub fn free_slots(&self) -> usize {
        self.free.len()
    }

    #[inline]
    pub fn take(&mut self) -> Option<Slot<D>> {
        let index = self.free.pop()?;
        self.claim(index, Owner::Free)
    }

    /// Takes one slot in particular, if it is free.
    pub fn take_at(&mut self, index: usize) -> Option<Slot<D>> {
        let position = self.free.iter().rposition(|&free| usize::from(free) == index)?;
        let index = self.free.remove(position);
        self.claim(index, Owner::Free)
    }

    #[inline]
    pub fn release(&mut self, slot: Slot<D>) {
        self.free.push(slot.0);
        self.hand_over(slot, Owner::Free);
    }

    #[inline]
    pub fn bytes(&self, slot: &Slot<D>) -> &[u8] {
        // SAFETY: `held` gives memory that is valid and not posted. Writing or posting it takes
        // `&mut self`, which this borrow excludes.
        unsafe { self.held(slot).as_ref() }
    }

    #[inline]
    pub fn bytes_mut(&mut self, slot: &Slot<D>) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` excludes every other view of the pool.
        unsafe { self.held(slot).as_mut() }
    }

    #[inline]
    pub(super) fn held(&self, slot: &Slot<D>) -> NonNull<[u8]> {
        // Holds for every slot of this pool. Checking keeps a slot of another link's pool harmless.
        assert!(self.owners[slot.index()] == Owner::Held);
        // SAFETY: the index is below the slot count, and `new` checked that all slots fit the region.
        let start = unsafe { self.region.memory.cast::<u8>().add(slot.index() * self.slot_len) };
        NonNull::slice_from_raw_parts(start, self.slot_len)
    }

    /// Only for a tray that has a pledge for this pool, and that never parts with the loan.
    #[inline]
    pub fn lend(&mut self, slot: Slot<D>) -> Loan<D> {
        let (start, index) = (self.held(&slot).cast(), slot.0);
        self.hand_over(slot, Owner::Lent);
        Loan { start, len: self.slot_len as u32, index, direction: PhantomData }
    }

    #[inline]
    pub fn take_back(&mut self, loan: Loan<D>) -> Slot<D> {
        let start = self.address() + usize::from(loan.index) * self.slot_len;
        let is_ours = loan.start.addr().get() == start;
        is_ours.then(|| self.claim(loan.index, Owner::Lent)).flatten().expect("this pool's loan")
    }

    /// Where the CPU finds it.
    #[inline]
    pub(super) fn address(&self) -> usize {
        self.region.memory.addr().get()
    }

    /// Gives up a slot, and describes part of it to the adapter.
    #[inline]
    pub(super) fn stage(&mut self, slot: Slot<D>, range: Range<usize>) -> Buffer {
        assert!(range.start <= range.end && range.end <= self.slot_len);
        let address = self.region.address.offset(slot.index() * self.slot_len + range.start);
        self.hand_over(slot, Owner::Staged);
        Buffer::new(address, range.len() as u32, self.region.lkey)
    }

    #[inline]
    pub(super) fn mark_posted(&mut self, index: u16) {
        self.owners[usize::from(index)] = Owner::Posted;
    }

    /// Gives a slot to the CPU, unless its index is absurd or its owner is not `from`.
    #[inline]
    pub(super) fn claim(&mut self, index: u16, from: Owner) -> Option<Slot<D>> {
        let owner = self.owners.get_mut(usize::from(index)).filter(|owner| **owner == from)?;
        *owner = Owner::Held;
        Some(Slot(index, PhantomData))
    }

    #[inline]
    fn hand_over(&mut self, slot: Slot<D>, to: Owner) {
        let owner = &mut self.owners[slot.index()];
        assert!(*owner == Owner::Held);
        *owner = to;
    }

    pub(super) fn is_posted(&self, index: usize) -> bool {
        self.owners[index] == Owner::Posted
    }

    pub(super) fn count(&self, owner: Owner) -> usize {
        self.owners.iter().filter(|&&other| other == owner).count()
    }

    pub fn lent(&self) -> usize {
        self.count(Owner::Lent)
    }

    /// `parked` says how many of the held slots are waiting for the subnet administrator.
    pub fn usage(&self, parked: usize) -> PoolUse {
        PoolUse {
            slots: self.slots(),
            slot_bytes: self.slot_len + MAD_SHARE,
            free: self.count(Owner::Free),
            held: self.count(Owner::Held) + self.count(Owner::Staged) + self.lent() - parked,
            parked,
            posted: self.count(Owner::Posted),
        }
    }

    /// Whether the free list and `held` name every slot that they should, each once.
    pub fn accounts_for<'a>(&self, held: impl Iterator<Item = &'a Slot<D>>) -> bool
    where
        D: 'a,
    {
        let mut unnamed = self.owners.to_vec();
        let mut name = |index: u16, owner: Owner| {
            core::mem::replace(&mut unnamed[usize::from(index)], Owner::Posted) == owner
        };
        self.free.iter().all(|&index| name(index, Owner::Free))
            && held.into_iter().all(|slot| name(slot.0, Owner::Held))
            && unnamed.iter().all(|owner| !matches!(owner, Owner::Free | Owner::Held))
    }
}
