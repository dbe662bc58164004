//! Lets the job reach the sockets that it bound itself, and no others.
//!
//! A network namespace does most of that too. It leaves Unix sockets with a path within reach, and
//! does not say what was tried.

use std::collections::{HashMap, HashSet};
use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::Path;

use rustix::io::Errno;

use super::call::{Answer, Call};
use super::filter::Watch;
use super::lookups;
use super::tables::{self, Address, Socket};
use crate::sandbox::descriptors::SEND_FLAGS;

/// The C library tries the daemons here unasked, and does without them.
const SYSTEM_FOLDERS: [&str; 3] = ["/run", "/var", "/dev"];
const US: &str = "/proc/self";
/// A table that changes while it is read can skip a line.
const READINGS: usize = 3;

#[derive(Default)]
pub(in crate::sandbox) struct Sockets {
    has_own_network: bool,
    /// Inodes.
    bound: HashSet<u64>,
    /// Unix names that the job asked to bind, and whether it has been seen to have got them.
    names: HashMap<Vec<u8>, bool>,
    /// Inodes of sockets that believe they are connected to a name server.
    resolvers: HashSet<u64>,
    wanted_network: bool,
}

impl Sockets {
    pub fn in_own_network() -> Self {
        Self { has_own_network: true, ..Self::default() }
    }

    pub fn in_shared_network() -> Self {
        Self::default()
    }

    pub(super) fn watched() -> impl Iterator<Item = Watch> {
        let calls = [libc::SYS_bind, libc::SYS_listen, libc::SYS_connect];
        let always = calls.into_iter().chain([libc::SYS_sendto, libc::SYS_sendmmsg]);
        // The message that brings us the listener cannot wait for our answer.
        always.map(Watch::always).chain([Watch::unless(libc::SYS_sendmsg, 2, SEND_FLAGS.bits())])
    }

    pub fn wanted_network(&self) -> bool {
        self.wanted_network
    }

    pub(super) fn decide(&mut self, call: &Call) -> Result<Answer, Errno> {
        let [_, second, third, _, fifth, sixth] = call.arguments;
        match call.number {
            libc::SYS_bind | libc::SYS_listen => {
                self.bound.extend(Socket::of(call).map(|socket| socket.inode));
                if call.number == libc::SYS_bind
                    && let Ok(Address::Unix(name)) = Address::read(call, second, third)
                {
                    self.names.entry(name).or_default();
                }
            }
            libc::SYS_connect => return self.connect(call, &Address::read(call, second, third)?),
            libc::SYS_sendto => {
                self.send(call, &Address::read(call, fifth, sixth)?, || Ok(second))?
            }
            libc::SYS_sendmsg => self.send_message(call, second)?,
            libc::SYS_sendmmsg => {
                for index in 0..(third as u32).min(libc::UIO_MAXIOV as u32) {
                    let offset = u64::from(index) * size_of::<libc::mmsghdr>() as u64;
                    self.send_message(call, second.wrapping_add(offset))?;
                }
            }
            _ => {}
        }
        Ok(Answer::Proceed)
    }

    fn connect(&mut self, call: &Call, address: &Address) -> Result<Answer, Errno> {
        // The question comes only after this has succeeded.
        if is_name_server(address)
            && let socket = Socket::of(call)?
            && socket.protocol == "udp"
        {
            self.resolvers.insert(socket.inode);
            return Ok(Answer::Done);
        }
        self.reach(call, address).map(|()| Answer::Proceed)
    }

    fn send_message(&mut self, call: &Call, header: u64) -> Result<(), Errno> {
        let field = |offset: usize| call.word(header.wrapping_add(offset as u64));
        let name = field(offset_of!(libc::msghdr, msg_name))?;
        let address = Address::read(call, name, field(offset_of!(libc::msghdr, msg_namelen))?)?;
        self.send(call, &address, || call.word(field(offset_of!(libc::msghdr, msg_iov))?))
    }

    /// `data` gives the address of what is being sent.
    fn send(
        &mut self,
        call: &Call,
        address: &Address,
        data: impl FnOnce() -> Result<u64, Errno>,
    ) -> Result<(), Errno> {
        let is_resolver = || Socket::of(call).is_ok_and(|it| self.resolvers.contains(&it.inode));
        if is_name_server(address) || !self.resolvers.is_empty() && is_resolver() {
            let query = call.bytes(data()?, lookups::QUERY_BYTES)?;
            let own_name = nix::unistd::gethostname().unwrap_or_default();
            self.wanted_network |=
                lookups::asks_for_another_machine(&query, &own_name.to_string_lossy());
            return Err(Errno::NETUNREACH);
        }
        self.reach(call, address)
    }

    fn reach(&mut self, call: &Call, address: &Address) -> Result<(), Errno> {
        match address {
            Address::Nobody => Ok(()),
            Address::Internet(address) => self.reach_port(call, *address),
            Address::Unix(name) if self.is_own_name(call, name) => Ok(()),
            Address::Unix(name) => {
                let is_system = |path: &Path| SYSTEM_FOLDERS.iter().any(|it| path.starts_with(it));
                self.wanted_network |= !address.path().is_some_and(is_system)
                    && !tables::at_name(US.as_ref(), name)?.is_empty();
                Err(Errno::CONNREFUSED)
            }
            Address::Other => Err(Errno::NETUNREACH),
        }
    }

    fn is_own_name(&mut self, call: &Call, name: &[u8]) -> bool {
        let Some(confirmed) = self.names.get_mut(name) else { return false };
        let holders = || tables::at_name(&call.process(), name).unwrap_or_default();
        let is_ours = |inode| self.bound.contains(&inode);
        *confirmed = *confirmed || (0..READINGS).any(|_| holders().into_iter().any(is_ours));
        *confirmed
    }

    fn reach_port(&mut self, call: &Call, address: SocketAddr) -> Result<(), Errno> {
        let protocol = Socket::of(call)?.protocol;
        if !is_this_machine(address.ip()) || !["tcp", "udp"].contains(&protocol.as_str()) {
            self.wanted_network = true;
            return Err(Errno::NETUNREACH);
        }
        let listeners = tables::at_port(&call.process(), &protocol, address.port())?;
        if !listeners.is_empty() && listeners.iter().all(|inode| self.bound.contains(inode)) {
            return Ok(());
        }
        // Where nobody listens at all, it is only a rank that is early.
        let outside = tables::at_port(US.as_ref(), &protocol, address.port())?;
        self.wanted_network |= outside.iter().any(|inode| !self.bound.contains(inode));
        if self.has_own_network { Ok(()) } else { Err(Errno::CONNREFUSED) }
    }
}

fn is_name_server(address: &Address) -> bool {
    matches!(address, Address::Internet(address) if address.port() == lookups::PORT)
}

fn is_this_machine(ip: IpAddr) -> bool {
    // Connecting a UDP socket sends nothing, and picks the address that a packet would come from.
    // Merely binding to `ip` proves nothing: some machines let any address be bound.
    let source = || {
        let any = if ip.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        let socket = UdpSocket::bind(any).ok()?;
        socket.connect((ip, 9)).ok()?;
        socket.local_addr().ok()
    };
    ip.is_loopback() || ip.is_unspecified() || source().is_some_and(|source| source.ip() == ip)
}
