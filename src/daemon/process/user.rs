//! Giving up root.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::{io, mem, ptr};

use anyhow::{Context, bail, ensure};
use rustix::io::Errno;
use rustix::process::{self, Gid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

const PASSWORD_ENTRY_LEN: usize = 64 * 1024;

/// The user to run as.
#[derive(Clone, Debug)]
pub struct Account {
    name: String,
    uid: Uid,
    gid: Gid,
}

impl Account {
    /// By name, or by the number of a user who has an entry.
    pub fn find(name: &str) -> anyhow::Result<Self> {
        let Some((uid, gid)) = look_up(name) else {
            bail!(
                "there is no user `{name}`; name one that exists, or create it with \
                 `useradd --system {name}`"
            );
        };
        ensure!(uid != 0, "the user `{name}` is root; give --user an unprivileged account");
        Ok(Self { name: name.into(), uid: Uid::from_raw(uid), gid: Gid::from_raw(gid) })
    }

    /// Becomes this user for good, with no other group and no capability.
    ///
    /// Credentials belong to a thread, so this must come before a second thread is started.
    pub fn assume(&self) -> anyhow::Result<()> {
        let name = &self.name;
        if let Ok(threads) = std::fs::read_dir("/proc/self/task").map(Iterator::count) {
            ensure!(
                threads == 1,
                "cannot become {name}, because a library has started a thread that would stay \
                 privileged; start the driver as {name} with CAP_NET_ADMIN instead"
            );
        }
        raise_locked_memory_limit();
        self.switch().with_context(|| {
            format!("cannot become {name}, which needs root, or CAP_SETUID and CAP_SETGID")
        })
    }

    fn switch(&self) -> io::Result<()> {
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match thread::remove_capability_from_bounding_set(capability) {
                // Past the last capability, or no CAP_SETPCAP: no_new_privs closes the same door.
                Err(Errno::INVAL | Errno::PERM) => break,
                result => result?,
            }
        }
        if (process::getuid(), process::geteuid()) != (self.uid, self.uid) {
            thread::set_thread_groups(&[])?;
            thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
            thread::set_thread_res_uid(self.uid, self.uid, self.uid)?;
        }
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        thread::set_capabilities(None, sets)?;
        thread::set_no_new_privs(true)?;
        // Other processes of the same user must not take our descriptors through ptrace.
        Ok(process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?)
    }
}

/// Without CAP_IPC_LOCK the limit starts to count, and later queue pairs and pools must still fit.
fn raise_locked_memory_limit() {
    let hard = process::getrlimit(Resource::Memlock).maximum;
    let set =
        |limit| process::setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    if let Err(error) = set(None).or_else(|_| set(hard)) {
        log::warn!("cannot raise the locked-memory limit: {error}; new stations may be refused");
    }
}

fn look_up(name: &str) -> Option<(libc::uid_t, libc::gid_t)> {
    let terminated = CString::new(name).ok()?;
    let mut strings = vec![0; PASSWORD_ENTRY_LEN];
    let mut found = ptr::null_mut();
    // SAFETY: a `passwd` is plain data. Both calls write only to `entry`, `found` and within
    // `strings`, and we keep none of the pointers that they leave in `entry`.
    let entry = unsafe {
        let mut entry: libc::passwd = mem::zeroed();
        let (buffer, len) = (strings.as_mut_ptr(), strings.len());
        libc::getpwnam_r(terminated.as_ptr(), &mut entry, buffer, len, &mut found);
        if let (true, Ok(uid)) = (found.is_null(), name.parse()) {
            libc::getpwuid_r(uid, &mut entry, buffer, len, &mut found);
        }
        entry
    };
    (!found.is_null()).then_some((entry.pw_uid, entry.pw_gid))
}
