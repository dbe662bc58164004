//! What a new process does to confine itself, between fork and exec.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::thread::{self, CapabilitySet};

use super::{gate, namespaces};

/// What root needs to use its files and run its processes. The rest would reach past the sandbox.
const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::IPC_LOCK)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_NICE)
    .union(CapabilitySet::SYS_RESOURCE);

pub(super) struct Entry {
    pub namespaces: Option<namespaces::Door>,
    pub ruleset: Option<OwnedFd>,
    pub gate: Option<gate::Door>,
}

impl Entry {
    /// Other threads may have held locks at the fork, so nothing here may allocate.
    pub fn enter(&self) -> io::Result<()> {
        if let Some(namespaces) = &self.namespaces {
            namespaces.enter()?;
        }
        // This also keeps exec from giving root its capabilities back.
        thread::set_no_new_privs(true)?;
        let mut held = thread::capabilities(None)?;
        held.effective &= KEPT;
        held.permitted &= KEPT;
        held.inheritable &= KEPT;
        thread::set_capabilities(None, held)?;

        if let Some(ruleset) = &self.ruleset {
            // SAFETY: the call takes no pointers.
            if unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }
                < 0
            {
                return Err(io::Error::last_os_error());
            }
        }
        self.gate.as_ref().map_or(Ok(()), gate::Door::enter)
    }
}
