//! Giving up root.

use std::io;

use anyhow::{Context, bail, ensure};
use nix::unistd::User;
use rustix::io::Errno;
use rustix::process::{self, Gid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// The user to run as.
#[derive(Clone, Debug)]
pub struct Account {
    name: String,
    uid: Uid,
    gid: Gid,
}

impl Account {
    /// By name, or by the number of a user who has an entry. Pool files may be its from now on.
    pub fn find(name: &str) -> anyhow::Result<Self> {
        let by_number = || User::from_uid(name.parse::<u32>().ok()?.into()).ok()?;
        let Some(user) = User::from_name(name).ok().flatten().or_else(by_number) else {
            bail!(
                "there is no user `{name}`; name one that exists, or create it with \
                 `useradd --system {name}`"
            );
        };
        let (uid, gid) = (user.uid.as_raw(), user.gid.as_raw());
        ensure!(uid != 0, "the user `{name}` is root; give --user an unprivileged account");
        crate::memory::trust_next_user(uid);
        Ok(Self { name: name.into(), uid: Uid::from_raw(uid), gid: Gid::from_raw(gid) })
    }

    /// Finds what would keep [`Account::assume`] from working.
    pub fn check(&self) -> anyhow::Result<()> {
        let name = &self.name;
        if let Ok(threads) = std::fs::read_dir("/proc/self/task").map(Iterator::count) {
            ensure!(
                threads == 1,
                "cannot become {name}, because a library has started a thread that would stay \
                 privileged; start the driver as {name} with CAP_NET_ADMIN instead"
            );
        }
        let needed = CapabilitySet::SETUID | CapabilitySet::SETGID;
        let may = self.is_assumed() || thread::capabilities(None)?.effective.contains(needed);
        may.then_some(()).with_context(|| self.refusal())
    }

    /// Becomes this user for good, with no other group and no capability.
    ///
    /// Credentials belong to a thread, so this must come before a second thread is started.
    pub fn assume(&self) -> anyhow::Result<()> {
        self.check()?;
        raise_locked_memory_limit();
        self.switch().with_context(|| self.refusal())
    }

    fn refusal(&self) -> String {
        format!("cannot become {}, which needs root, or CAP_SETUID and CAP_SETGID", self.name)
    }

    fn is_assumed(&self) -> bool {
        (process::getuid(), process::geteuid()) == (self.uid, self.uid)
    }

    fn switch(&self) -> io::Result<()> {
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match thread::remove_capability_from_bounding_set(capability) {
                // No more capabilities exist, or we lack CAP_SETPCAP. Then no_new_privs, set
                // below, keeps a new program from gaining those that are left.
                Err(Errno::INVAL | Errno::PERM) => break,
                result => result?,
            }
        }
        if !self.is_assumed() {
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
        log::warn!(
            "cannot raise the locked-memory limit: {error}; new stations may be refused, so raise \
             it with `ulimit -l` or LimitMEMLOCK="
        );
    }
}
