//! Socket addresses, and the kernel's tables of who is listening at them.

use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::Errno;

use super::call::{Call, errno};

const LISTENING: &str = "0A";

pub(super) enum Address {
    /// None was given, or it is the kernel's.
    Nobody,
    Internet(SocketAddr),
    /// A path, or an abstract name, which starts with a zero.
    Unix(Vec<u8>),
    Other,
}

impl Address {
    pub fn read(call: &Call, pointer: u64, length: u64) -> Result<Self, Errno> {
        let length = (length as u32 as usize).min(size_of::<libc::sockaddr_storage>());
        if pointer == 0 || length == 0 {
            return Ok(Self::Nobody);
        }
        Self::parse(&call.bytes(pointer, length)?).ok_or(Errno::INVAL)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (family, rest) = bytes.split_first_chunk()?;
        let internet = |ip: IpAddr| {
            let port = u16::from_be_bytes(*rest.first_chunk()?);
            Some(Self::Internet((ip.to_canonical(), port).into()))
        };
        match i32::from(u16::from_ne_bytes(*family)) {
            libc::AF_INET => internet((*rest.get(2..)?.first_chunk::<4>()?).into()),
            libc::AF_INET6 => internet((*rest.get(6..)?.first_chunk::<16>()?).into()),
            libc::AF_UNIX if rest.first() == Some(&0) => Some(Self::Unix(rest.into())),
            libc::AF_UNIX => Some(Self::Unix(rest.split(|&byte| byte == 0).next()?.into())),
            libc::AF_NETLINK => Some(Self::Nobody),
            // This undoes a connect. With an address after it, UDP would send there.
            libc::AF_UNSPEC if rest.iter().take(6).all(|&byte| byte == 0) => Some(Self::Nobody),
            _ => Some(Self::Other),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Unix(name) if *name.first()? != 0 => Some(OsStr::from_bytes(name).as_ref()),
            _ => None,
        }
    }
}

/// The socket that is a call's first argument.
pub(super) struct Socket {
    pub inode: u64,
    /// Such as "tcp" or "udp".
    pub protocol: String,
}

impl Socket {
    pub fn of(call: &Call) -> Result<Self, Errno> {
        let (path, mut name) = (call.descriptor(0), [0; 32]);
        let inode = rustix::fs::stat(&path).map_err(|_| Errno::BADF)?.st_ino;
        let length = rustix::fs::getxattr(&path, "system.sockprotoname", &mut name)
            .map_err(|_| Errno::NOTSOCK)?;
        let name = String::from_utf8_lossy(&name[..length]).to_lowercase();
        Ok(Self { inode, protocol: name.trim_end_matches('\0').trim_end_matches("v6").into() })
    }
}

/// The inodes of the sockets that listen on a port, in the network of `process`.
pub(super) fn at_port(process: &Path, protocol: &str, port: u16) -> Result<Vec<u64>, Errno> {
    let read = |version| fs::read_to_string(process.join(format!("net/{protocol}{version}")));
    let table = read("").map_err(errno)? + &read("6").unwrap_or_default();
    let ending = format!(":{port:04X}");
    let inodes = table.lines().filter_map(|line| {
        let fields: Vec<_> = line.split_ascii_whitespace().collect();
        let inode = fields.get(9)?.parse().ok()?;
        (fields[1].ends_with(&ending) && (protocol == "udp" || fields[3] == LISTENING))
            .then_some(inode)
    });
    Ok(inodes.collect())
}

/// The inodes of the Unix sockets that were bound by exactly that name.
pub(super) fn at_name(process: &Path, name: &[u8]) -> Result<Vec<u64>, Errno> {
    let table = fs::read(process.join("net/unix")).map_err(errno)?;
    let shown: Vec<_> = name.iter().map(|&byte| if byte == 0 { b'@' } else { byte }).collect();
    let inodes = table.split(|&byte| byte == b'\n').filter_map(|line| {
        let start =
            str::from_utf8(line.strip_suffix(shown.as_slice())?.strip_suffix(b" ")?).ok()?;
        match start.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            [_, _, _, _, _, _, inode] => inode.parse::<u64>().ok(),
            _ => None,
        }
    });
    Ok(inodes.collect())
}
