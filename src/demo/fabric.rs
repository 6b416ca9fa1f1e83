//! A software fabric that no other process is on, and that leaves nothing behind.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::Context;

use crate::DeviceName;

pub struct PrivateFabric {
    pub device: DeviceName,
    directory: PathBuf,
}

impl PrivateFabric {
    /// Must be called while the process has one thread.
    pub fn create() -> anyhow::Result<Self> {
        let name = format!("ipoib-demo-{:016x}", RandomState::new().hash_one(()));
        let create = |path: PathBuf| fs::DirBuilder::new().mode(0o700).create(&path).map(|()| path);
        let directory = create(env::temp_dir().join(&name))
            .or_else(|_| create(PathBuf::from("/dev/shm").join(&name)))
            .context("cannot create the fabric's directory (is TMPDIR writable?)")?;
        // SAFETY: the demo has started no thread yet, so nothing reads the environment meanwhile.
        unsafe { env::set_var("IPOIB_SOFT_DIR", &directory) };
        Ok(Self { device: "soft:demo".parse()?, directory })
    }
}

impl Drop for PrivateFabric {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.directory) {
            log::warn!("cannot remove {}: {error}", self.directory.display());
        }
    }
}
