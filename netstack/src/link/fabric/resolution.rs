//! What is known of the path to one destination, and how that changes.

use crate::Lid;
use crate::adapter::Path;
use crate::report::Resolution;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    Unknown,
    Confirmed(Path),
    /// Packets use the path, and make the link ask for it again.
    Doubted(Path),
    /// Packets wait for the answer, and use the path only if none comes.
    Held(Path),
    /// The subnet administrator has said why there is no path.
    Refused(Resolution),
}

impl PathState {
    pub fn path(self) -> Option<Path> {
        match self {
            Self::Confirmed(path) | Self::Doubted(path) | Self::Held(path) => Some(path),
            Self::Unknown | Self::Refused(_) => None,
        }
    }

    pub fn is_confirmed(self) -> bool {
        matches!(self, Self::Confirmed(_))
    }

    /// Whether a packet can leave now.
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Confirmed(_) | Self::Doubted(_))
    }

    /// The path may have changed.
    pub fn doubted(self) -> Self {
        if let Self::Confirmed(path) = self { Self::Doubted(path) } else { self }
    }

    /// The group's MLID may have been given to another group, so packets must not use it yet.
    pub fn held(self) -> Self {
        self.path().map_or(self, Self::Held)
    }

    /// A request has been answered or has timed out, so packets have no more reason to wait.
    pub fn request_ended(self) -> Self {
        if let Self::Held(path) = self { Self::Doubted(path) } else { self }
    }

    /// The port has left the group, and has no path. A refusal is kept, for `status` to show.
    pub fn left(self) -> Self {
        self.path().map_or(self, |_| Self::Unknown)
    }

    /// A peer has sent from `lid`. `None` if that changes nothing. Across a router the LID is the
    /// router's, and says nothing of the peer.
    pub fn heard_from(self, lid: Lid) -> Option<Self> {
        let path = self.path().filter(|path| path.lid != lid && !path.is_global)?;
        lid.is_unicast().then_some(Self::Doubted(Path { lid, ..path }))
    }

    pub fn report(self, is_asking: bool) -> Resolution {
        match self {
            Self::Refused(refusal) => refusal,
            Self::Unknown if is_asking => Resolution::Pending,
            Self::Unknown => Resolution::NotAsked,
            _ => Resolution::Ready,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(lid: u16) -> Path {
        Path { lid: Lid::new(lid), ..Path::default() }
    }

    #[test]
    fn a_held_path_is_usable_again_once_the_request_has_ended() {
        let held = PathState::Confirmed(path(4)).held();
        assert!(!held.is_usable() && !held.doubted().is_usable());
        assert_eq!(held.request_ended(), PathState::Doubted(path(4)));
    }

    #[test]
    fn a_refusal_outlasts_doubt_and_a_leave() {
        let refused = PathState::Refused(Resolution::NoPath);
        assert_eq!(refused.doubted().held().request_ended().left(), refused);
        assert_eq!(PathState::Confirmed(path(4)).left().report(true), Resolution::Pending);
    }

    #[test]
    fn only_a_new_unicast_lid_on_this_subnet_moves_a_path() {
        let known = PathState::Confirmed(path(4));
        assert_eq!(known.heard_from(Lid::new(5)), Some(PathState::Doubted(path(5))));
        for lid in [0, 4, 0xc000] {
            assert_eq!(known.heard_from(Lid::new(lid)), None);
        }
        let routed = PathState::Confirmed(Path { is_global: true, ..path(4) });
        assert_eq!(routed.heard_from(Lid::new(5)), None);
    }
}
