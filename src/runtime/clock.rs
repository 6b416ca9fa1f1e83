//! A link's time: the system's, or that of a subnet in a test.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use smoltcp::time::Instant;

use crate::port::DeviceName;

pub(crate) enum Clock {
    /// Monotonic, from zero at this moment.
    Real(std::time::Instant),
    #[cfg(feature = "testing")]
    Manual(crate::testing::Subnet),
}

impl Clock {
    #[cfg_attr(not(feature = "testing"), expect(unused_variables))]
    pub(crate) fn of(device: &DeviceName) -> Self {
        #[cfg(feature = "testing")]
        if let Some(port) = device.test_port() {
            return Self::Manual(port.subnet().clone());
        }
        Self::Real(std::time::Instant::now())
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        match self {
            Self::Real(start) => Instant::from_micros(start.elapsed().as_micros() as i64),
            #[cfg(feature = "testing")]
            Self::Manual(subnet) => subnet.now(),
        }
    }

    /// Zero for a time that has passed.
    pub(crate) fn until(&self, due: Instant) -> Duration {
        let micros = due.total_micros().saturating_sub(self.now().total_micros());
        Duration::from_micros(micros.try_into().unwrap_or(0))
    }

    /// A random number, which in a test is the same on every run.
    pub(crate) fn seed(&self) -> u64 {
        match self {
            Self::Real(_) => RandomState::new().hash_one(()),
            #[cfg(feature = "testing")]
            Self::Manual(subnet) => subnet.draw(),
        }
    }
}
