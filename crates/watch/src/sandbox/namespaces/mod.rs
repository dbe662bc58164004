//! A view of the machine in which writes land in scratch layers, with a network of its own.
//!
//! A short-lived process (`builder`) makes the namespaces and hands them over as open files.

mod builder;
mod devices;
mod hints;
mod layers;
mod mounts;
mod network;
mod view;

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

pub(crate) use builder::become_builder_if_asked;
use builder::{Built, Order};

use super::descriptors::path_of;
use super::openings::Opened;

pub(super) struct Namespaces {
    built: Built,
    awaited: Vec<PathBuf>,
}

impl Namespaces {
    pub fn build(scratch: &Path, opened: &Opened, network: bool) -> io::Result<Self> {
        let order = Order {
            scratch: scratch.to_owned(),
            network,
            shared: opened.existing.clone(),
            hints: hints::gather(&opened.awaited),
        };
        Ok(Self { built: order.place()?, awaited: opened.awaited.clone() })
    }

    /// Only the machine's own root may mount a layer in which a real folder can be renamed.
    pub fn renames_folders(&self) -> bool {
        self.built.privileged
    }

    pub fn door(&self) -> io::Result<Door> {
        Ok(Door {
            namespaces: self
                .built
                .namespaces
                .iter()
                .map(OwnedFd::try_clone)
                .collect::<Result<_, _>>()?,
            current_folder: CString::new(env::current_dir()?.into_os_string().into_vec())?,
        })
    }

    /// The files whose changes will be lost.
    pub fn changed(&self) -> Vec<PathBuf> {
        let mut changed = layers::changed(&path_of(&self.built.layers));
        changed.retain(|path| !self.awaited.iter().any(|awaited| path.starts_with(awaited)));
        changed
    }
}

impl Drop for Namespaces {
    /// There was nothing to mount for an opened path that did not exist, so it is copied out now.
    fn drop(&mut self) {
        for path in &self.awaited {
            let made = view::inside(&path_of(&self.built.root), path);
            if made.symlink_metadata().is_ok()
                && let Err(error) = path
                    .parent()
                    .map_or(Ok(()), fs::create_dir_all)
                    .and_then(|()| copy(&made, path))
            {
                eprintln!("oomless: cannot keep {}: {error}", path.display());
            }
        }
    }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    if found.is_dir() {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(name))?;
        }
        fs::set_permissions(to, found.permissions())?;
    } else if found.is_symlink() {
        symlink(from.read_link()?, to)?;
    } else if found.is_file() {
        fs::copy(from, to)?;
    }
    Ok(())
}

pub(super) struct Door {
    namespaces: Vec<OwnedFd>,
    current_folder: CString,
}

impl Door {
    pub fn enter(&self) -> io::Result<()> {
        for namespace in &self.namespaces {
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None)?;
        }
        // ENOENT from here would be taken for a missing command.
        rustix::process::chdir(&self.current_folder).map_err(|_| rustix::io::Errno::STALE.into())
    }
}
