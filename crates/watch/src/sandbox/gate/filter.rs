//! The seccomp filter that sends calls to the gate.

use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::{env, io};

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;

/// A system call to hold.
pub(super) struct Watch {
    number: libc::c_long,
    /// An argument's index, a comparison and a value. Any one is enough, and none means always.
    tests: Vec<(u8, SeccompCmpOp, u64)>,
}

impl Watch {
    pub fn always(number: libc::c_long) -> Self {
        Self { number, tests: Vec::new() }
    }

    pub fn with_any_flag(number: libc::c_long, argument: usize, flags: &[i32]) -> Self {
        let test = |&flag| (argument as u8, SeccompCmpOp::MaskedEq(flag as u64), flag as u64);
        Self { number, tests: flags.iter().map(test).collect() }
    }

    pub fn with_any_value(number: libc::c_long, argument: usize, values: &[u32]) -> Self {
        let test = |&value| (argument as u8, SeccompCmpOp::Eq, u64::from(value));
        Self { number, tests: values.iter().map(test).collect() }
    }

    pub fn unless(number: libc::c_long, argument: usize, value: u32) -> Self {
        Self { number, tests: vec![(argument as u8, SeccompCmpOp::Ne, value.into())] }
    }
}

#[derive(Clone)]
pub(super) struct Filter {
    program: BpfProgram,
    flags: libc::c_ulong,
}

impl Filter {
    /// Fails unless the kernel takes it. A container that has a listener of its own allows no other.
    pub fn new(watched: Vec<Watch>) -> io::Result<Self> {
        let program = compile(watched).map_err(io::Error::other)?;
        // From Linux 5.19, a signal need not interrupt a call that we are looking at.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let steady = flags | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        Self { program: program.clone(), flags: steady }
            .tried()
            .or_else(|_| Self { program, flags }.tried())
    }

    /// A filter binds only the thread that installs it, so one that then ends can try it out.
    fn tried(self) -> io::Result<Self> {
        let trial = super::spawn_deaf(move || {
            rustix::thread::set_no_new_privs(true)?;
            self.install().map(|_| self)
        });
        trial?.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
    }

    /// Returns the listener. Does not allocate.
    pub fn install(&self) -> io::Result<OwnedFd> {
        let program = libc::sock_fprog {
            len: self.program.len() as u16,
            filter: self.program.as_ptr().cast_mut().cast(),
        };
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: the instructions have the kernel's layout, and are only read, during the call.
        match unsafe { libc::syscall(libc::SYS_seccomp, mode, self.flags, &program) } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and nothing else owns it.
            listener => Ok(unsafe { OwnedFd::from_raw_fd(listener as RawFd) }),
        }
    }
}

fn compile(watched: Vec<Watch>) -> Result<BpfProgram, BackendError> {
    let mut rules = BTreeMap::new();
    for Watch { number, tests } in watched {
        let any = tests.into_iter().map(|(argument, comparison, value)| {
            let test = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
            SeccompRule::new(vec![test])
        });
        rules.insert(number, any.collect::<Result<_, _>>()?);
    }
    // seccompiler has no action for a listener, so another holds its place.
    let (others, held) = (SeccompAction::Allow, SeccompAction::Trace(0));
    let filter = SeccompFilter::new(rules, others, held, env::consts::ARCH.try_into()?)?;
    let mut program = BpfProgram::try_from(filter)?;
    for instruction in &mut program {
        if (instruction.code, instruction.k) == (RETURN, libc::SECCOMP_RET_TRACE) {
            instruction.k = libc::SECCOMP_RET_USER_NOTIF;
        }
    }
    Ok(program)
}
