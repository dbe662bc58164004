//! The process that makes the namespaces. It is a fresh one, since that takes a single thread.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::{env, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::{network, view};
use crate::sandbox::During;
use crate::sandbox::descriptors::{receive, send};

const NAME: &str = "oomless-sandbox-builder";
// What the builder says. Anything else is the reason why it failed.
const MAP_MY_IDS: &[u8] = b"map";
const BUILT: &[u8] = b"built";
const BUILT_AS_ROOT: &[u8] = b"built as root";

pub(super) struct Order {
    pub scratch: PathBuf,
    pub network: bool,
    /// What the job may really change, each folder before what is in it.
    pub shared: Vec<PathBuf>,
    /// Folders in which it is likely to write.
    pub hints: Vec<PathBuf>,
}

pub(super) struct Built {
    /// In the order in which to enter them.
    pub namespaces: Vec<OwnedFd>,
    pub root: OwnedFd,
    pub layers: OwnedFd,
    pub privileged: bool,
}

impl Order {
    /// Has a builder carry it out. That has ended by the time this returns.
    pub fn place(&self) -> io::Result<Built> {
        let (line, far_end) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let mut builder = Command::new("/proc/self/exe")
            .arg0(NAME)
            .arg(&self.scratch)
            .arg(self.network.to_string())
            .args(&self.shared)
            .arg("--")
            .args(&self.hints)
            .stdin(far_end)
            .stdout(Stdio::null())
            // Out of reach of Ctrl-C, which would pass for a lack of namespaces.
            .process_group(0)
            .spawn()
            .during("starting the builder")?;
        let built = follow(builder.id(), line);
        builder.wait().ok();
        built
    }

    fn from_arguments() -> Option<Self> {
        let mut words = env::args_os().skip(1);
        Some(Self {
            scratch: words.next()?.into(),
            network: words.next()? == "true",
            shared: words.by_ref().take_while(|word| word != "--").map(PathBuf::from).collect(),
            hints: words.map(PathBuf::from).collect(),
        })
    }
}

fn follow(builder: u32, line: OwnedFd) -> io::Result<Built> {
    loop {
        let (message, mut files) = receive(&line)?;
        match (message.as_slice(), files.pop(), files.pop()) {
            (MAP_MY_IDS, ..) => {
                map_ids(builder).during("mapping user ids")?;
                send(&line, MAP_MY_IDS, &[])?;
            }
            (BUILT | BUILT_AS_ROOT, Some(layers), Some(root)) => {
                let privileged = message == BUILT_AS_ROOT;
                return Ok(Built { namespaces: files, root, layers, privileged });
            }
            (b"", ..) => return Err(io::Error::other("the process that makes them was killed")),
            _ => return Err(io::Error::other(String::from_utf8_lossy(&message))),
        }
    }
}

/// Each id stands for itself. Root may map them all, and so keeps its reach over others' files.
fn map_ids(builder: u32) -> io::Result<()> {
    for (map, own) in [("uid_map", geteuid().as_raw()), ("gid_map", getegid().as_raw())] {
        let ours = fs::read_to_string(format!("/proc/self/{map}"))?;
        let words: Vec<_> = ours.split_whitespace().collect();
        let all: String = words
            .chunks_exact(3)
            .map(|range| format!("{0} {0} {1}\n", range[0], range[2]))
            .collect();
        let theirs = format!("/proc/{builder}/{map}");
        if fs::write(&theirs, all).is_err() {
            fs::write(format!("/proc/{builder}/setgroups"), "deny")?;
            fs::write(theirs, format!("{own} {own} 1"))?;
        }
    }
    Ok(())
}

/// Does not return if this process was started as a builder.
pub(crate) fn become_builder_if_asked() {
    if env::args_os().next().is_some_and(|name| name == NAME) {
        let line = io::stdin();
        if let Some(Err(error)) = Order::from_arguments().map(|order| build(&order, &line)) {
            send(&line, error.to_string().as_bytes(), &[]).ok();
        }
        process::exit(0);
    }
}

fn build(order: &Order, line: &impl AsFd) -> io::Result<()> {
    let current_folder = env::current_dir()?;
    let mut names = vec!["mnt", "ipc"];
    let mut kinds = UnshareFlags::NEWNS | UnshareFlags::NEWIPC;
    if !order.network {
        names.push("net");
        kinds |= UnshareFlags::NEWNET;
    }
    if unshare(kinds).is_err() {
        unshare(kinds | UnshareFlags::NEWUSER).during("making a user namespace")?;
        names.insert(0, "user");
        send(line, MAP_MY_IDS, &[])?;
        if receive(line)?.0 != MAP_MY_IDS {
            return Ok(());
        }
    }
    let has_all_ids = fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    let privileged = has_all_ids && names[0] != "user";

    if !order.network {
        network::raise_loopback().during("raising loopback")?;
    }
    let layers = view::build_and_enter(order, privileged)?;
    env::set_current_dir(current_folder).during("entering the current folder")?;

    let paths = names.iter().map(|name| format!("/proc/self/ns/{name}")).chain(["/".into()]);
    let files: Vec<_> = paths.map(File::open).collect::<Result<_, _>>()?;
    let files: Vec<_> = files.iter().chain([&layers]).map(AsFd::as_fd).collect();
    send(line, if privileged { BUILT_AS_ROOT } else { BUILT }, &files)
}

fn unshare(kinds: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only unsharing the table of open files is unsafe, and that is not asked for.
    unsafe { unshare_unsafe(kinds) }
}
