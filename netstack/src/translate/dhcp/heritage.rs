//! Passes the exchanges that are in progress to another link.

use smoltcp::time::Instant;

use super::Dhcp;
use super::client_id::ShortId;
use super::transactions::Transaction;
use crate::heritage::{Age, DhcpRequest, Hex, List};
use crate::wire::dhcp::{Fields, Header};
use crate::wire::put;

/// BOOTP's fixed part (RFC 2131 §2).
const FIXED_LEN: usize = 236;
const BOOT_REQUEST: u8 = 1;

impl Dhcp {
    /// The recent requests of each side, oldest first.
    pub(crate) fn bequeath(&self, now: Instant) -> List<DhcpRequest> {
        let sides = [(false, &self.local), (true, &self.remote)].into_iter();
        let all = sides.flat_map(|(side, table)| table.in_order().map(move |it| (side, it)));
        all.filter(|(_, request)| request.is_recent(now))
            .map(|(is_from_the_fabric, request)| DhcpRequest {
                partition: request.partition,
                is_from_the_fabric,
                sender: request.sender.into(),
                age: Age::of(request.time, now),
                ethernet: write_fields(&request.ethernet),
                infiniband: write_fields(&request.infiniband),
                has_address: request.has_address,
                is_answered: request.is_answered,
                id_hash: request.id_hash.map(Hex::from),
                infiniband_id: write_id(request.infiniband_id),
                ethernet_id: request.ethernet_id.map(write_id),
            })
            .collect()
    }

    /// `partition_of` gives this link's number for one of the other's partitions.
    pub(crate) fn inherit(
        &mut self,
        requests: &[DhcpRequest],
        partition_of: impl Fn(u8) -> Option<u8>,
        now: Instant,
    ) {
        for (side, table) in [(false, &mut self.local), (true, &mut self.remote)] {
            let of_side = || requests.iter().filter(|it| it.is_from_the_fabric == side);
            let surplus = of_side().count().saturating_sub(table.limit());
            let read = |it: &DhcpRequest| read_request(it, partition_of(it.partition)?, now);
            for new in of_side().skip(surplus).filter_map(read) {
                table.insert(new, |old| super::is_same_client(old, &new));
            }
        }
    }
}

fn read_request(record: &DhcpRequest, partition: u8, now: Instant) -> Option<Transaction> {
    Some(Transaction {
        partition,
        sender: record.sender.mac(),
        time: record.age.before(now),
        ethernet: read_fields(record.ethernet)?,
        infiniband: read_fields(record.infiniband)?,
        has_address: record.has_address,
        is_answered: record.is_answered,
        id_hash: record.id_hash.map(Hex::mac),
        infiniband_id: read_id(record.infiniband_id),
        ethernet_id: record.ethernet_id.map(read_id),
    })
}

fn write_fields(fields: &Fields) -> Hex<44> {
    let mut start = [0; 44];
    start[0] = BOOT_REQUEST;
    fields.emit(&mut start);
    Hex(start)
}

fn read_fields(Hex(start): Hex<44>) -> Option<Fields> {
    let mut message = [0; FIXED_LEN];
    put(&mut message, 0, &start);
    Some(Header::parse(&message).ok()?.fields)
}

fn write_id(id: ShortId) -> Hex<40> {
    let mut bytes = [0; 40];
    bytes[0] = id.bytes().len() as u8;
    put(&mut bytes, 1, id.bytes());
    Hex(bytes)
}

fn read_id(Hex([len, bytes @ ..]): Hex<40>) -> ShortId {
    ShortId::new(bytes.get(..len.into()).as_slice())
}
