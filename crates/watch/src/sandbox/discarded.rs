//! Picks out the changes that the user might have wanted to keep.

use std::env;
use std::path::{Path, PathBuf};

use super::SHARED_MEMORY;

const MOST_NAMED: usize = 5;
const CACHES: [&str; 5] = ["__pycache__", ".cache", ".config", ".nv", ".triton"];
/// How Python and torch begin the names of what they make in a temporary folder.
const TEMPORARY: [&str; 8] =
    ["tmp", "pymp-", "torchelastic_", "torchinductor_", "torch_", "torch-shm-", "sem.", "__KMP_"];

/// How many there are, and the first few.
pub(super) fn summary(mut changed: Vec<PathBuf>, current_folder: &Path) -> (u64, Vec<PathBuf>) {
    let temporary = [env::temp_dir(), "/tmp".into(), "/var/tmp".into(), SHARED_MEMORY.into()];
    changed.retain(|path| {
        // A project may itself be kept in a cache or a temporary folder.
        let own = path.strip_prefix(current_folder).ok();
        let is_cache = own.unwrap_or(path).iter().any(|name| CACHES.iter().any(|it| name == *it));
        let is_temporary = temporary.iter().any(|folder| {
            let holds_project = own.is_some() && !folder.starts_with(current_folder);
            !holds_project && path.strip_prefix(folder).is_ok_and(has_temporary_name)
        });
        !is_cache && !is_temporary
    });
    changed.sort_by_cached_key(|path| {
        let in_temporary = temporary.iter().any(|folder| path.starts_with(folder));
        (!path.starts_with(current_folder), in_temporary, path.iter().count(), path.clone())
    });
    let count = changed.len() as u64;
    changed.truncate(MOST_NAMED);
    (count, changed)
}

fn has_temporary_name(path: &Path) -> bool {
    TEMPORARY.iter().any(|start| path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::{Path, PathBuf, summary};

    #[test]
    fn the_projects_files_come_first_and_caches_do_not_count() {
        let changed = [
            "/data/run/log",
            "/tmp/out/model.pt",
            "/tmp/pymp-1/listener",
            "/tmp/tmp5/project/__pycache__/a.pyc",
            "/tmp/tmp5/project/last.pt",
            "/home/a/.cache/hub/lock",
        ];
        let (count, some) =
            summary(changed.map(PathBuf::from).into(), "/tmp/tmp5/project".as_ref());
        assert_eq!(count, 3);
        assert_eq!(some, [changed[4], changed[0], changed[1]].map(Path::new));
    }
}
