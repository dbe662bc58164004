//! The limits and counters of a process's cgroups, v1 or v2.

use std::path::{Path, PathBuf};

use oomless_diagnose::Bytes;

use super::{field, read, read_number};

/// A process's place in one controller's hierarchy.
#[derive(Clone, Debug, PartialEq)]
struct Branch {
    /// Its own cgroup, then each ancestor that it can see.
    folders: Vec<PathBuf>,
    is_v2: bool,
}

impl Branch {
    fn find(controller: &str, cgroups: &str, mounts: &str) -> Option<Self> {
        let has = |list: &str| list.split(',').any(|name| name == controller);
        let places = || cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = places().find(|(controllers, _)| has(controllers));
        let (_, path) = v1.or_else(|| places().find(|(controllers, _)| controllers.is_empty()))?;
        let is_v2 = v1.is_none();

        // See proc_pid_mountinfo(5). In a container, the mount's root is not the hierarchy's.
        mounts.lines().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let (mount, filesystem): (Vec<_>, Vec<_>) =
                (mount.split(' ').collect(), filesystem.split(' ').collect());
            let serves = match *filesystem.first()? {
                "cgroup2" => is_v2,
                "cgroup" => !is_v2 && has(filesystem.get(2)?),
                _ => false,
            };
            let (root, point) = (mount.get(3)?, Path::new(mount.get(4)?));
            let below = Path::new(path).strip_prefix(root).ok().filter(|_| serves)?;
            Some(Self { folders: below.ancestors().map(|part| point.join(part)).collect(), is_v2 })
        })
    }

    /// The lowest limit in any of these files, and the widest cgroup that has it.
    fn tightest(&self, files: &[&str]) -> Option<(u64, PathBuf)> {
        let limit = |folder: &PathBuf| {
            Some((
                files.iter().filter_map(|file| read_number(folder.join(file))).min()?,
                folder.clone(),
            ))
        };
        self.folders.iter().rev().filter_map(limit).min_by_key(|(limit, _)| *limit)
    }

    /// The nearest such file. With v2, a cgroup has one only if its parent enables the controller.
    fn nearest(&self, file: &str) -> Option<PathBuf> {
        self.folders.iter().map(|folder| folder.join(file)).find(|path| path.exists())
    }
}

/// Where to read a process's cgroup figures.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cgroups {
    /// The tightest memory limit, and the `memory.stat` of the cgroup that has it.
    pub memory: Option<(Bytes, PathBuf)>,
    /// The tightest `pids.max`, and its cgroup.
    pub tasks: Option<(u64, PathBuf)>,
    pub kills: Option<PathBuf>,
    own_task_events: Option<PathBuf>,
    pressure: Option<PathBuf>,
}

impl Cgroups {
    /// Takes the text of /proc/PID/cgroup and of mountinfo. A limit above `machine` is no limit.
    pub fn find(cgroups: &str, mounts: &str, machine: Bytes) -> Self {
        let memory = Branch::find("memory", cgroups, mounts);
        let pids = Branch::find("pids", cgroups, mounts);
        let limit = memory.as_ref().and_then(|branch| {
            let (limit, folder) =
                branch.tightest(&["memory.max", "memory.high", "memory.limit_in_bytes"])?;
            // v1 also tells of the limits of ancestors that a container hides.
            let top = branch.folders.last()?.join("memory.stat");
            let hidden = read(&top).and_then(|stat| field(&stat, "hierarchical_memory_limit"));
            Some(
                hidden
                    .filter(|&hidden| hidden < limit)
                    .map_or((Bytes(limit), folder.join("memory.stat")), |hidden| {
                        (Bytes(hidden), top)
                    }),
            )
        });
        Self {
            memory: limit.filter(|(limit, _)| *limit < machine),
            tasks: pids.as_ref().and_then(|branch| branch.tightest(&["pids.max"])),
            kills: memory.as_ref().and_then(|branch| {
                branch.nearest(if branch.is_v2 { "memory.events" } else { "memory.oom_control" })
            }),
            own_task_events: pids.and_then(|branch| branch.nearest("pids.events")),
            pressure: memory.and_then(|branch| branch.nearest("memory.pressure")),
        }
    }

    /// What counts against the limit and cannot be dropped, and the shared memory in that.
    pub fn memory_in_use(&self) -> Option<(Bytes, Bytes)> {
        let stat = read(&self.memory.as_ref()?.1)?;
        let sum = |keys: &[&str]| {
            keys.iter().filter_map(|key| field(&stat, key)).map(Bytes).sum::<Bytes>()
        };
        let (own, shared) = match field(&stat, "total_rss") {
            Some(rss) => (Bytes(rss), sum(&["total_shmem"])),
            None => (
                sum(&["anon", "kernel_stack", "pagetables", "slab_unreclaimable", "sock"]),
                sum(&["shmem"]),
            ),
        };
        Some((own + shared, shared))
    }

    pub fn oom_kills(&self) -> Option<u64> {
        field(&read(self.kills.as_ref()?)?, "oom_kill")
    }

    pub fn tasks_in_use(&self) -> Option<u64> {
        read_number(self.tasks.as_ref()?.1.join("pids.current"))
    }

    /// Older kernels count a refusal where it was asked, and newer ones where the limit is.
    pub fn refused_tasks(&self) -> Option<u64> {
        let files =
            [self.own_task_events.clone(), Some(self.tasks.as_ref()?.1.join("pids.events"))];
        files.into_iter().filter_map(|file| field(&read(file?)?, "max")).max()
    }

    pub fn pressure(&self) -> Option<f64> {
        let text = read(self.pressure.as_deref().unwrap_or(Path::new("/proc/pressure/memory")))?;
        text.split_once("full avg10=")?.1.split(' ').next()?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn hierarchy(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn under_slurm_with_v2_the_jobs_limit_counts_and_not_the_steps() {
        let root = hierarchy(&[
            ("job/memory.max", "1073741824\n"),
            ("job/memory.high", "max\n"),
            ("job/memory.stat", "anon 600\nanon_thp 90\nfile 5000\nshmem 300\npagetables 10\n"),
            ("job/pids.max", "64\n"),
            ("job/pids.current", "9\n"),
            ("job/pids.events", "max 2\n"),
            ("job/step/memory.max", "2147483648\n"),
            ("job/step/memory.events", "max 7\noom 3\noom_kill 1\noom_group_kill 0\n"),
            ("job/step/memory.pressure", "some avg10=9.00 avg60=1\nfull avg10=7.50 avg60=1\n"),
            ("job/step/pids.max", "max\n"),
            ("job/step/task/cgroup.procs", ""),
        ]);
        let mounts =
            format!("30 24 0:26 / {} rw shared:4 - cgroup2 cgroup2 rw\n", root.path().display());
        let found = Cgroups::find("0::/job/step/task\n", &mounts, Bytes::mib(8192));
        assert_eq!(found.memory.as_ref().unwrap().0, Bytes::mib(1024));
        assert_eq!(found.memory_in_use(), Some((Bytes(910), Bytes(300))));
        assert_eq!((found.oom_kills(), found.pressure()), (Some(1), Some(7.5)));
        assert_eq!((found.tasks_in_use(), found.refused_tasks()), (Some(9), Some(2)));
    }

    #[test]
    fn in_a_v1_container_a_hidden_ancestors_limit_counts() {
        let root = hierarchy(&[
            ("memory.limit_in_bytes", "9223372036854771712\n"),
            (
                "memory.stat",
                "rss 1\nhierarchical_memory_limit 536870912\ntotal_rss 40\ntotal_shmem 2\n",
            ),
            ("memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 4\n"),
        ]);
        let mounts =
            format!("9 8 0:3 /docker/abc {} ro - cgroup cgroup rw,memory\n", root.path().display());
        let found = Cgroups::find("4:memory:/docker/abc\n0::/\n", &mounts, Bytes::mib(8192));
        assert_eq!(found.memory.as_ref().unwrap().0, Bytes::mib(512));
        assert_eq!(
            (found.memory_in_use(), found.oom_kills()),
            (Some((Bytes(42), Bytes(2))), Some(4))
        );
        assert_eq!(Cgroups::find("4:memory:/docker/abc\n", &mounts, Bytes::mib(256)).memory, None);
    }
}
