//! Makes an empty network good enough for a job's processes to find each other.

use std::os::fd::AsRawFd;
use std::{fs, io, mem};

use rustix::net::{AddressFamily, SocketType, socket};

pub(super) const HOSTS: &str = "/etc/hosts";

pub(super) fn raise_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: this request reads one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// torchrun and gloo connect to the machine by name, and its real address is out of reach.
pub(super) fn hosts() -> io::Result<String> {
    let name = nix::unistd::gethostname()?;
    Ok(pointed_at_loopback(&fs::read_to_string(HOSTS)?, &name.to_string_lossy()))
}

fn pointed_at_loopback(hosts: &str, name: &str) -> String {
    let short = name.split('.').next().unwrap_or(name);
    let lines = hosts.lines().map(|line| {
        let names: Vec<_> = line.split_whitespace().skip(1).collect();
        let is_ours = !line.starts_with('#') && names.iter().any(|it| [name, short].contains(it));
        if is_ours { format!("127.0.0.1 {}\n", names.join(" ")) } else { format!("{line}\n") }
    });
    // torch warns of each connection whose address has no name.
    let others = "::1 ip6-localhost\n::ffff:127.0.0.1 ip4-localhost\n";
    lines.chain([format!("127.0.0.1 {name} {short}\n{others}")]).collect()
}
