//! A /dev with no GPU and no disks in it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::mount::{MountFlags, mount};

use super::layers::{Layers, mount_memory};
use super::mounts::Tree;
use super::view::inside;
use crate::sandbox::{DEVICES, SHARED_MEMORY};

const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

pub(super) fn replace(root: &Path, layers: &mut Layers) -> io::Result<()> {
    let folder = root.join("dev");
    mount_memory(&folder, "mode=755,size=1m")?;
    for device in DEVICES.map(Path::new).into_iter().filter(|device| device.exists()) {
        show(device, &inside(root, device))?;
    }
    for (name, target) in LINKS {
        symlink(target, folder.join(name))?;
    }
    fs::create_dir(folder.join("pts"))?;
    mount(
        "devpts",
        folder.join("pts"),
        "devpts",
        MountFlags::empty(),
        c"newinstance,ptmxmode=666",
    )?;
    // The user's terminal is not in the new /dev/pts. Here `ttyname` still finds it.
    if let Ok(terminal) = rustix::termios::ttyname(io::stderr(), []) {
        show(terminal.to_string_lossy().as_ref().as_ref(), &folder.join("console")).ok();
    }
    share_memory(&inside(root, SHARED_MEMORY.as_ref()), layers)
}

/// Read-only stops a change of owner or mode, and not a write to the device.
fn show(device: &Path, target: &Path) -> io::Result<()> {
    File::create(target)?;
    Tree::of(device)?.read_only()?.attach(target)
}

/// It is as large as the real one, so that a loader that would fill that fills this.
fn share_memory(target: &Path, layers: &mut Layers) -> io::Result<()> {
    let real = Path::new(SHARED_MEMORY);
    let size = rustix::fs::statvfs(real).map_or(0, |found| found.f_blocks * found.f_frsize);
    let options = format!("mode=1777,size={size}");
    fs::create_dir(target)?;
    let layer = layers.new_folder()?;
    mount_memory(&layer, &options)?;
    // Data sets are sometimes kept there, so an empty one is the second choice.
    layers.mount_from(&layer, real, real, target).or_else(|_| mount_memory(target, &options))
}
