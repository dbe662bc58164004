//! Scratch layers: overlays that show a real folder, and keep the changes to it.
//!
//! Each has a numbered folder, with the changes in `upper` and a link, `place`, to what it covers.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, OFlags, access};
use rustix::mount::{MountFlags, mount};

use crate::sandbox::descriptors::path_of;
use crate::sandbox::scratch::{files_in, is_on_disk};

pub(super) struct Layers<'a> {
    folder: PathBuf,
    hints: &'a [PathBuf],
    privileged: bool,
    count: usize,
}

impl<'a> Layers<'a> {
    pub fn new(scratch: &Path, hints: &'a [PathBuf], privileged: bool) -> io::Result<Self> {
        let mut layers = Self { folder: scratch.join("layers"), hints, privileged, count: 0 };
        fs::create_dir(&layers.folder)?;
        if !is_on_disk(scratch) || layers.try_one().is_err() {
            mount_memory(&layers.folder, "mode=700")?;
            layers.try_one()?;
        }
        Ok(layers)
    }

    fn try_one(&mut self) -> io::Result<()> {
        let empty = self.new_folder()?;
        self.mount(&empty, &empty, &empty)
    }

    pub fn open(&self) -> io::Result<File> {
        File::open(&self.folder)
    }

    pub fn new_folder(&mut self) -> io::Result<PathBuf> {
        self.count += 1;
        let folder = self.folder.join(self.count.to_string());
        fs::create_dir(&folder)?;
        Ok(folder)
    }

    /// Shows `lower` at `target`, where it stands for the real folder `place`.
    pub fn mount(&mut self, place: &Path, lower: &Path, target: &Path) -> io::Result<()> {
        let layer = self.new_folder()?;
        self.mount_from(&layer, place, lower, target)
    }

    /// The same, with the changes kept in `layer`, which came from `new_folder`.
    pub fn mount_from(
        &self,
        layer: &Path,
        place: &Path,
        lower: &Path,
        target: &Path,
    ) -> io::Result<()> {
        let (upper, work) = (layer.join("upper"), layer.join("work"));
        // By descriptor, no path needs escaping among the options.
        let open = |path: &Path| {
            rustix::fs::open(
                path,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let lower = open(lower)?;
        fs::create_dir(&work)?;
        self.imitate(place, &upper)?;
        if !self.privileged {
            self.lay_paths(place, &upper);
        }
        let (upper, work) = (open(&upper)?, open(&work)?);
        let [lower, upper, work] = [&lower, &upper, &work].map(path_of);
        // `volatile` spares the wait for the disk, at each fsync and at the end.
        let options = CString::new(format!(
            "lowerdir={},upperdir={},workdir={},volatile,index=off,{}",
            lower.display(),
            upper.display(),
            work.display(),
            if self.privileged { "redirect_dir=on,metacopy=on" } else { "userxattr" },
        ))?;
        mount("overlay", target, "overlay", MountFlags::NODEV, options.as_c_str())?;
        symlink(place, layer.join("place"))
    }

    /// The kernel copies a changed file's folders into the layer, but fails on one whose owner or
    /// group has no id in our namespace. It need not copy those that are already there.
    fn lay_paths(&self, place: &Path, upper: &Path) {
        for hint in self.hints.iter().filter_map(|hint| hint.strip_prefix(place).ok()) {
            let mut path = PathBuf::new();
            for name in hint {
                path.push(name);
                self.imitate(&place.join(&path), &upper.join(&path)).ok();
            }
        }
    }

    /// Makes a folder that gives us the same rights as the real one does.
    fn imitate(&self, real: &Path, copy: &Path) -> io::Result<()> {
        fs::create_dir(copy)?;
        let found = real.metadata()?;
        let mut mode = found.mode();
        if chown(copy, Some(found.uid()), Some(found.gid())).is_err() {
            let rights =
                [(Access::READ_OK, 0o400), (Access::WRITE_OK, 0o200), (Access::EXEC_OK, 0o100)];
            for (right, bit) in rights {
                mode = if access(real, right).is_ok() { mode | bit } else { mode & !bit };
            }
        }
        fs::set_permissions(copy, Permissions::from_mode(mode))
    }
}

pub(super) fn mount_memory(target: &Path, options: &str) -> io::Result<()> {
    Ok(mount("tmpfs", target, "tmpfs", MountFlags::NODEV, CString::new(options)?.as_c_str())?)
}

/// The real paths of the files that were written or deleted, in all the layers in `folder`.
pub(super) fn changed(folder: &Path) -> Vec<PathBuf> {
    let mut changed = Vec::new();
    for layer in fs::read_dir(folder).into_iter().flatten().flatten() {
        if let Ok(place) = layer.path().join("place").read_link() {
            let upper = layer.path().join("upper");
            let files = files_in(&upper).into_iter();
            changed
                .extend(files.filter_map(|file| Some(place.join(file.strip_prefix(&upper).ok()?))));
        }
    }
    changed
}
