use std::collections::VecDeque;

use super::*;
use crate::soft::random::Random;

fn pair() -> (Rings, Rings) {
    let file = create_file(false).unwrap();
    (Rings::map(&file, Side::Caller).unwrap(), Rings::map(&file, Side::Answerer).unwrap())
}

fn packet(random: &mut Random) -> (Envelope, Vec<u8>) {
    let number = random.number();
    let mut grh = Grh::default();
    grh.route.flow_label = number as u32 & 0xf_ffff;
    let envelope = Envelope {
        source_lid: Lid::new(number as u16),
        source_qpn: Qpn::new((number >> 8) as u32),
        destination_lid: Lid::new((number >> 16) as u16),
        destination_qpn: Qpn::new((number >> 24) as u32),
        service_level: (number >> 60) as u8,
        pkey: PKey::new((number >> 40) as u16),
        qkey: QKey::new((number >> 32) as u32),
        grh: random.chance(30).then_some(grh),
    };
    let len = [0, MAX_PAYLOAD, random.below(4097) as usize][random.below(3) as usize];
    (envelope, (0..len).map(|index| (index as u64 ^ number) as u8).collect())
}

#[test]
fn behaves_as_a_plain_queue_across_wraps_and_rewinds() {
    let (mut writer, mut reader) = pair();
    // Start just short of where the positions overflow.
    let start = 0u32.wrapping_sub(4 * USUAL_CAPACITY);
    (writer.written, writer.freed) = (start, start);
    (reader.read, reader.available) = (start, start);
    writer.publish();
    reader.release();
    let (mut model, mut random, mut times_full) = (VecDeque::new(), Random::new(1), 0);
    for _ in 0..400 {
        writer.rewind();
        for _ in 0..random.below(300) {
            if !writer.has_room() {
                times_full += 1;
                break;
            }
            let (envelope, payload) = packet(&mut random);
            writer.write(&envelope, &payload);
            model.push_back((envelope, payload));
        }
        writer.publish();
        let mut wanted = random.below(400);
        let result = reader.read(|record| {
            let Some(left) = wanted.checked_sub(1) else { return false };
            wanted = left;
            let mut payload = vec![0; record.len];
            record.copy_to(&mut payload);
            assert_eq!(Some((record.envelope, payload)), model.pop_front());
            true
        });
        reader.release();
        assert_eq!(result, Ok(()));
        assert!(wanted == 0 || model.is_empty());
    }
    assert!(times_full > 0 && writer.written < start);
}

#[test]
fn each_arming_gets_one_doorbell() {
    let (mut writer, mut reader) = pair();
    assert!(!writer.publish());
    reader.arm();
    assert_eq!((writer.publish(), writer.publish()), (true, false));

    while writer.has_room() {
        writer.write(&Envelope::default(), &[0; 2048]);
    }
    writer.publish();
    writer.arm();
    reader.read(|_| true).unwrap();
    assert!(reader.release(), "the writer waits for room");
    assert!(writer.has_room());
}

#[test]
fn a_scribbling_writer_cannot_lead_the_reader_astray() {
    let mut caught = 0;
    for seed in 0..200 {
        let ((mut writer, mut reader), mut random) = (pair(), Random::new(seed));
        for offset in (0..8192).step_by(2) {
            writer.store(offset, &(random.below(4200) as u16).to_ne_bytes());
        }
        writer.written = (random.number() >> (32 + seed % 24)) as u32;
        writer.publish();
        let result = reader.read(|record| {
            record.copy_to(&mut [0; MAX_PAYLOAD][..record.len]);
            true
        });
        caught += usize::from(result.is_err());
        assert!(reader.read <= USUAL_CAPACITY);
    }
    assert!(caught > 100);
}

#[test]
fn a_file_that_could_shrink_is_refused() {
    let file = fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&file, file_len(USUAL_CAPACITY) as u64).unwrap();
    assert!(Rings::map(&file, Side::Answerer).is_err());
}

#[test]
fn a_burst_gives_its_pages_back_once_it_has_been_read() {
    let file = create_file(false).unwrap();
    let [mut writer, mut reader] =
        [Side::Caller, Side::Answerer].map(|it| Rings::map(&file, it).unwrap());
    let resident = || fs::fstat(&file).unwrap().st_blocks as usize * 512;
    let page = rustix::param::page_size();
    for byte in [1, 2] {
        reader.write(&Envelope::default(), b"the other way");
        reader.publish();
        while writer.has_room() {
            writer.write(&Envelope::default(), &[byte; 2048]);
        }
        writer.publish();
        writer.trim();
        assert!(writer.needs_trimming() && resident() > 1_000_000);

        let mut payload = [0; 2048];
        let outcome = reader.read(|record| {
            record.copy_to(&mut payload);
            payload == [byte; 2048]
        });
        reader.release();
        writer.trim();
        assert!(outcome.is_ok() && reader.is_drained() && !writer.needs_trimming());
        assert!(resident() <= 3 * page, "{} bytes", resident());
        writer.read(|record| record.len == 13).unwrap();
        assert!(writer.is_drained());
    }
}
