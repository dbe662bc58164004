//! Builds the files that the job sees.
//!
//! It starts from a read-only copy of every mount, and lays scratch layers over that. So wherever a
//! layer is left out or fails, a write is refused and nothing is changed.

use std::collections::VecDeque;
use std::fs::{self, DirEntry, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::{Access, access};
use rustix::mount::{MountPropagationFlags as Propagation, UnmountFlags, mount_change, unmount};

use super::builder::Order;
use super::layers::Layers;
use super::mounts::{Kind, Mounts, Tree};
use super::{devices, network};
use crate::sandbox::During;

/// Each takes a fraction of a millisecond. Places that are hinted at get one regardless.
const MOST_LAYERS: usize = 128;
// Limits on rebuilding a folder that has mounts under it.
const MOST_ENTRIES: usize = 2048;
const LARGEST_COPY: u64 = 1 << 20;
const MOST_COPIED: u64 = 16 << 20;

/// Returns the folder that holds the layers.
pub(super) fn build_and_enter(order: &Order, privileged: bool) -> io::Result<File> {
    // A mount that came in from outside later would be writable.
    mount_change("/", Propagation::PRIVATE | Propagation::REC).during("detaching the mounts")?;
    let mounts = Mounts::read()?;
    let mut shared = Vec::new();
    for path in &order.shared {
        shared.push((path, Tree::of(path).during("copying a mount")?));
    }

    let root = order.scratch.join("root");
    fs::create_dir(&root)?;
    Tree::of("/".as_ref())
        .and_then(Tree::read_only)
        .and_then(|tree| tree.attach(&root))
        .during("making the mounts read-only, which needs Linux 5.12")?;
    // Later copies of the mount that holds the scratch folder must leave this one out.
    mount_change(&root, Propagation::UNBINDABLE)?;

    let layers =
        Layers::new(&order.scratch, &order.hints, privileged).during("mounting an overlay")?;
    let mut view = View {
        root: &root,
        hints: &order.hints,
        mounts,
        layers,
        layers_left: MOST_LAYERS,
        bytes_left: MOST_COPIED,
    };
    // Breadth first, so that the limits are spent on the widest folders.
    let mut waiting = VecDeque::from([PathBuf::from("/")]);
    while let Some(folder) = waiting.pop_front() {
        waiting.extend(view.cover(&folder));
    }

    let share = |(path, tree): (&PathBuf, Tree)| {
        tree.attach(&inside(&root, path)).during(&format!("opening {}", path.display()))
    };
    let (in_devices, others): (Vec<_>, _) =
        shared.into_iter().partition(|(path, _)| path.starts_with("/dev"));
    others.into_iter().try_for_each(share)?;
    devices::replace(&root, &mut view.layers).during("making /dev")?;
    in_devices.into_iter().try_for_each(share)?;
    if !order.network {
        replace_hosts(&root, &order.scratch).ok();
    }

    let layers = view.layers.open()?;
    env::set_current_dir(&root)?;
    rustix::process::pivot_root(".", ".").during("changing the root")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(layers)
}

/// Where the absolute `path` is, under another root.
pub(super) fn inside(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn replace_hosts(root: &Path, scratch: &Path) -> io::Result<()> {
    let copy = scratch.join("hosts");
    fs::write(&copy, network::hosts()?)?;
    Tree::of(&copy)?.attach(&inside(root, &fs::canonicalize(network::HOSTS)?))
}

struct View<'a> {
    root: &'a Path,
    hints: &'a [PathBuf],
    mounts: Mounts,
    layers: Layers<'a>,
    layers_left: usize,
    bytes_left: u64,
}

impl View<'_> {
    /// Makes a read-only folder take writes. Returns the places under it that still do not.
    fn cover(&mut self, folder: &Path) -> Vec<PathBuf> {
        let points = self.mounts.under(folder);
        let is_hinted = self.hints.iter().any(|hint| hint.starts_with(folder));
        let is_wanted = match self.mounts.kind(folder) {
            Kind::Local => is_hinted || self.layers_left > 0,
            Kind::Remote => is_hinted,
            Kind::Unwritable => false,
        };
        if !is_wanted || access(folder, Access::EXEC_OK).is_err() {
            return points;
        }
        self.layers_left = self.layers_left.saturating_sub(1);
        if self.layers.mount(folder, folder, &inside(self.root, folder)).is_ok() {
            return self.show_again(points);
        }
        if points.is_empty() {
            return points;
        }
        // Only root may see what a mount hides, so others cannot overlay a folder with mounts under
        // it. They can overlay each folder in it.
        self.cover_by_parts(folder).unwrap_or(points)
    }

    fn cover_by_parts(&mut self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        // Read from the read-only copy, nothing gets a new access time.
        let target = inside(self.root, folder);
        let entries: Vec<_> = fs::read_dir(&target)?.flatten().take(MOST_ENTRIES).collect();
        let is_whole = entries.len() < MOST_ENTRIES;
        if is_whole && access(folder, Access::WRITE_OK).is_ok() {
            let likeness = self.layers.new_folder()?;
            let mut stand_ins = Vec::new();
            for entry in &entries {
                let real = folder.join(entry.file_name());
                if self.rebuild(entry, &real, &likeness.join(entry.file_name()))? {
                    stand_ins.push(real);
                }
            }
            self.layers.mount(folder, &likeness, &target)?;
            return Ok(self.show_again(stand_ins));
        }
        let folders = entries.iter().filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
        let mut names: Vec<_> = folders.map(DirEntry::file_name).collect();
        let mounted = self.mounts.under(folder);
        let known = self.hints.iter().chain(&mounted);
        names.extend(
            known.filter_map(|path| Some(path.strip_prefix(folder).ok()?.iter().next()?.into())),
        );
        names.sort();
        names.dedup();
        Ok(names.into_iter().map(|name| folder.join(name)).collect())
    }

    /// Returns whether `copy` is only a stand-in, for the real thing to be mounted on.
    fn rebuild(&mut self, entry: &DirEntry, real: &Path, copy: &Path) -> io::Result<bool> {
        let kind = entry.file_type()?;
        if kind.is_dir() {
            return fs::create_dir(copy).map(|()| true);
        }
        if kind.is_symlink() {
            return symlink(real.read_link()?, copy).map(|()| false);
        }
        if !kind.is_file() {
            return Ok(false);
        }
        if !self.mounts.is_point(real)
            && let Ok(found) = entry.metadata()
            && found.len() <= LARGEST_COPY.min(self.bytes_left)
            && fs::copy(entry.path(), copy).is_ok()
        {
            self.bytes_left -= found.len();
            File::open(copy)?.set_modified(found.modified()?)?;
            return Ok(false);
        }
        File::create(copy).map(|_| true)
    }

    /// Puts back, read-only, what a new layer has hidden.
    fn show_again(&self, mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
        paths.retain(|path| {
            let tree = Tree::of(path).and_then(Tree::read_only);
            tree.and_then(|tree| tree.attach(&inside(self.root, path))).is_ok()
        });
        paths
    }
}
