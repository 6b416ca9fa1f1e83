use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use super::*;

const POOL: usize = 10_000;

fn map(memory: &PoolMemory) -> Result<Mapping, Error> {
    Mapping::new(memory, Mapping::len_for(POOL, POOL))
}

fn map_file(path: &Path) -> Result<Mapping, Error> {
    // SAFETY: no test borrows from a pool.
    map(&unsafe { PoolMemory::file(path) })
}

fn fill(mapping: &Mapping) {
    for pool in mapping.split(POOL, POOL) {
        // SAFETY: the pool is mapped, and nothing else uses it.
        unsafe { pool.cast::<u8>().write_bytes(0xa5, pool.len()) };
    }
}

#[test]
fn kinds_read_back_as_they_print() {
    for text in ["heap", "hugepages", "file:/dev/shm/a:b", "dmabuf:/dev/udmabuf"] {
        assert_eq!(text.parse::<PoolMemory>().unwrap().to_string(), text);
    }
    for text in ["", "file:", "file", "/dev/shm/pool"] {
        assert!(text.parse::<PoolMemory>().is_err(), "{text}");
    }
}

#[test]
fn pools_share_no_page_and_no_child_inherits_them() {
    let mapping = map(&PoolMemory::Heap).unwrap();
    let [send, receive] = mapping.split(POOL, POOL).map(|pool| pool.addr().get());
    assert_eq!([send, receive].map(|start| start % rustix::param::page_size()), [0, 0]);
    assert!(send + POOL <= receive);

    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let holds_pool = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        Some((start?..end?).contains(&send))
    };
    let mut entry = smaps.lines().skip_while(|line| holds_pool(line) != Some(true));
    let flags = entry.find(|line| line.starts_with("VmFlags:")).unwrap();
    assert!(flags.split(' ').any(|flag| flag == "dc"), "{flags}");
}

#[test]
fn missing_huge_pages_are_an_error_with_a_remedy() {
    let error = Mapping::new(&PoolMemory::HugePages, 1 << 42).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Memory);
    assert!(error.cause().contains("huge pages"), "{error}");
}

#[test]
fn a_file_that_holds_data_is_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("pool");
    let data_after_zeros = [vec![0; 1 << 20], vec![1]].concat();
    for contents in [b"precious".to_vec(), vec![7; 1 << 20], data_after_zeros] {
        fs::write(&path, &contents).unwrap();
        let error = map_file(&path).unwrap_err();
        assert!(error.cause().contains("holds data"), "{error}");
        assert!(fs::read(&path).unwrap() == contents);
    }
}

#[test]
fn a_prepared_file_must_be_large_enough_and_keeps_its_size() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(100).unwrap();
    let error = map_file(file.path()).unwrap_err();
    assert!(error.cause().contains("100 bytes"), "{error}");

    file.as_file().set_len(1 << 20).unwrap();
    fill(&map_file(file.path()).unwrap());
    assert_eq!(fs::metadata(file.path()).unwrap().len(), 1 << 20);
}

#[test]
fn a_file_serves_one_driver_at_a_time_and_again_after_a_crash() {
    let directory = tempfile::tempdir().unwrap();
    let [path, left_behind] = ["pool", "crashed"].map(|name| directory.path().join(name));
    let mapping = map_file(&path).unwrap();
    fill(&mapping);
    let error = map_file(&path).unwrap_err();
    assert!(error.cause().contains("in use"), "{error}");

    fs::copy(&path, &left_behind).unwrap();
    drop(mapping);
    assert!(!path.exists());
    #[expect(deprecated)]
    let memory = PoolMemory::File(left_behind.clone());
    fill(&Mapping::new(&memory, 1 << 20).unwrap());
    assert!(left_behind.exists());
}

#[test]
fn ports_beside_each_other_get_parts_of_a_file_and_the_last_removes_it() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("pool");
    // SAFETY: no test borrows from a pool.
    let beside = || map(&unsafe { PoolMemory::file(&path) }.beside_others()).unwrap();
    let mut older = map_file(&path).unwrap();
    for _ in 0..5 {
        let newer = beside();
        assert!(newer.pools_offset.abs_diff(older.pools_offset) >= 2 * POOL);
        fill(&newer);
        older = newer;
        assert!(map_file(&path).unwrap_err().cause().contains("in use"));
    }
    let two_parts = whole_pages(1) + 2 * Mapping::len_for(POOL, POOL);
    assert_eq!(fs::metadata(&path).unwrap().len(), two_parts as u64);
    drop(older);
    assert!(!path.exists());
}

#[test]
fn only_what_can_be_mapped_is_accepted() {
    let first = map_file(Path::new("/dev/zero")).unwrap();
    fill(&first);
    fill(&map(&"file:/dev/zero".parse::<PoolMemory>().unwrap().beside_others()).unwrap());
    let directory = tempfile::tempdir().unwrap();
    for path in [Path::new("/dev/null"), directory.path(), &directory.path().join("no/pool")] {
        let error = map_file(path).unwrap_err();
        assert!(error.cause().contains(path.to_str().unwrap()), "{error}");
    }
}

fn create(path: &Path, mode: u32) -> fs::File {
    let file = fs::File::create_new(path).unwrap();
    file.set_permissions(fs::Permissions::from_mode(mode)).unwrap();
    file
}

#[test]
fn a_missing_device_is_not_created_even_through_a_link() {
    let directory = tempfile::tempdir().unwrap();
    let [device, link] = [Path::new("/dev"), directory.path()].map(|it| it.join("ipoib-absent"));
    symlink(&device, &link).unwrap();
    for path in [&device, &link, Path::new("/dev/shm/../ipoib-absent"), Path::new("/sys/absent")] {
        let error = map_file(path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound, "{error}");
        assert!(error.cause().contains("pool device"), "{error}");
    }
    assert!(!device.exists());
}

#[test]
fn a_missing_file_is_created_for_its_owner_alone_even_through_a_link() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let [pool, link] = ["pool", "link"].map(|name| directory.path().join(name));
    symlink("pool", &link).unwrap();
    for path in [&pool, &link] {
        let _mapping = map_file(path).unwrap();
        assert_eq!(fs::metadata(&pool).unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn whoever_has_opened_or_linked_a_file_sees_no_packet() {
    for (mode, is_linked) in [(0o644, false), (0o620, false), (0o600, true)] {
        let directory = tempfile::tempdir().unwrap();
        let [pool, link] = ["pool", "link"].map(|name| directory.path().join(name));
        let opened_before = create(&pool, mode);
        if is_linked {
            fs::hard_link(&pool, &link).unwrap();
        }
        let mapping = map_file(&pool).unwrap();
        fill(&mapping);
        assert_eq!(opened_before.metadata().unwrap().len(), 0);
        assert_eq!(fs::metadata(&pool).unwrap().mode() & 0o777, 0o600);
        assert!(fs::read(&pool).unwrap().contains(&0xa5));
        assert!(map_file(&pool).unwrap_err().cause().contains("in use"));
        drop(mapping);
        assert!(pool.exists());
    }
}

#[test]
fn a_private_or_nameless_file_is_used_as_it_is() {
    let directory = tempfile::tempdir().unwrap();
    let [private, removed] = ["private", "removed"].map(|name| directory.path().join(name));
    let files = [create(&private, 0o600), create(&removed, 0o666)];
    fs::remove_file(removed).unwrap();
    let by_descriptor = format!("/proc/self/fd/{}", files[1].as_raw_fd()).into();
    for (path, file) in [private, by_descriptor].iter().zip(&files) {
        fill(&map_file(path).unwrap());
        assert!(file.metadata().unwrap().len() > 2 * POOL as u64);
    }
}

#[test]
fn another_users_file_or_link_is_refused_untouched() {
    let directory = tempfile::tempdir().unwrap();
    let [theirs, ours, link] = ["theirs", "ours", "link"].map(|it| directory.path().join(it));
    let files = [create(&theirs, 0o600), create(&ours, 0o600)];
    symlink(&ours, &link).unwrap();
    for path in [theirs, link] {
        if let Err(error) = lchown(&path, Some(65534), None) {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "it needs root: {error}");
            return eprintln!("skipped, since it needs root: {error}");
        }
        let error = map_file(&path).unwrap_err();
        assert!(error.cause().contains("belongs to user 65534"), "{error}");
    }
    assert_eq!(files.map(|file| file.metadata().unwrap().len()), [0, 0]);
}

#[test]
fn what_lies_before_an_offset_is_left_alone() {
    let (file, page) = (tempfile::NamedTempFile::new().unwrap(), whole_pages(1));
    let registers = vec![7; 2 * page];
    fs::write(&file, [&registers[..], &vec![0; 1 << 20]].concat()).unwrap();
    let at = |offset| {
        format!("file:{}", file.path().display()).parse::<PoolMemory>()?.at_offset(offset as u64)
    };
    // The second start finds the first one's mark.
    for _ in 0..2 {
        fill(&map(&at(2 * page).unwrap()).unwrap());
    }
    let contents = fs::read(&file).unwrap();
    assert!(contents.starts_with(&registers) && contents.contains(&0xa5));
    assert!(map(&at(page).unwrap()).unwrap_err().cause().contains("holds data"));
    assert!(map(&at(1 << 20).unwrap()).unwrap_err().cause().contains("the pools need"));
    assert!(at(page + 64).is_err() && PoolMemory::Heap.at_offset(page as u64).is_err());
}

#[test]
fn the_callers_memory_is_shared_by_offsets_and_outlives_its_ports() {
    let (whole, half) = (Arc::new(Mapping::heap(1 << 20).unwrap()), 1 << 19);
    let bytes = NonNull::slice_from_raw_parts(whole.start, whole.len);
    // SAFETY: the owner keeps it mapped, and no test borrows from a pool.
    let memory = unsafe { PoolMemory::mapped(bytes, whole.clone()) };
    let at = |offset| map(&memory.clone().at_offset(offset).unwrap());
    let (first, second) = (at(0).unwrap(), at(half).unwrap());
    assert_eq!(second.split(POOL, POOL)[0].addr().get(), whole.start.addr().get() + half as usize);
    assert!(at(whole_pages(1) as u64).unwrap_err().cause().contains("another port"));
    assert!(at(2 * half).unwrap_err().cause().contains("would end at"));
    drop(first);
    fill(&at(0).unwrap());
    drop(memory);
    assert_eq!(Arc::strong_count(&whole), 2);
    drop(second);
    assert_eq!(Arc::strong_count(&whole), 1);
}

#[test]
fn only_a_dmabuf_or_its_allocator_is_taken_for_one() {
    // SAFETY: it is refused.
    let memory = unsafe { PoolMemory::dmabuf(tempfile::tempfile().unwrap().into()) };
    assert!(map(&memory).unwrap_err().cause().contains("not a dma-buf"));
    let error = |text: &str| map(&text.parse().unwrap()).unwrap_err();
    assert!(error("dmabuf:/dev/null").cause().contains("does not make dma-bufs"));
    let absent = error("dmabuf:/dev/dma_heap/absent");
    let source = std::error::Error::source(&absent).unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(source.raw_os_error(), Some(libc::ENOENT));
    assert_eq!(io::Error::from(absent).kind(), io::ErrorKind::NotFound);
}

#[test]
#[ignore = "runs in the lab"]
fn a_dmabuf_is_shared_by_offsets_and_refused_if_it_cannot_be_mapped() {
    let buffer = dmabuf::allocate(Path::new("/dev/dma_heap/system"), 1 << 20).unwrap();
    // SAFETY: no test borrows from a pool.
    let memory = unsafe { PoolMemory::dmabuf(buffer) };
    let at = |offset| map(&memory.clone().at_offset(offset).unwrap());
    let (first, second) = (at(0).unwrap(), at(1 << 19).unwrap());
    [&first, &second].into_iter().for_each(fill);
    let receive_pool = second.split(POOL, POOL)[1];
    assert_eq!(second.dmabuf(receive_pool).unwrap().1, (1 << 19) + whole_pages(POOL) as u64);
    assert!(at(1 << 20).unwrap_err().cause().contains("would end at"));

    let heap = fs::File::open("/dev/dma_heap/system").unwrap();
    let read_only = dmabuf::from_heap(&heap, 1 << 20, libc::O_RDONLY).unwrap();
    // SAFETY: it is refused.
    let error = map(&unsafe { PoolMemory::dmabuf(read_only) }).unwrap_err();
    assert!(error.cause().contains("the CPU cannot map"), "{error}");
}
