//! How many threads are this process's fair share.

use std::{env, thread};

/// The processes of this job on this machine.
pub fn local_ranks() -> usize {
    ranks(|name| env::var(name).ok())
}

/// This rank's share of the CPUs that its cgroup and its affinity allow. At least 1.
pub fn default_threads() -> usize {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    share(allowed, |name| env::var(name).ok())
}

/// Slurm writes a count as `4`, `4(x2)` or `4,3`.
fn count(text: String) -> Option<usize> {
    text.split(['(', ',']).next()?.trim().parse().ok().filter(|&count| count > 0)
}

fn ranks(variable: impl Fn(&str) -> Option<String>) -> usize {
    // Slurm's counts outside a step are of tasks that may never be started.
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"]
        .into_iter()
        .find_map(|name| count(variable(name)?))
        .unwrap_or(1)
}

fn share(allowed: usize, variable: impl Fn(&str) -> Option<String>) -> usize {
    let number = |name| count(variable(name)?);
    let ranks = ranks(&variable);
    // Slurm may have bound each task to its own share already.
    let threads = match (number("LOCAL_WORLD_SIZE"), number("SLURM_CPUS_ON_NODE")) {
        (None, Some(on_node)) => allowed.min(on_node / ranks),
        _ => allowed / ranks,
    };
    threads.max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_divide_the_cpus_once() {
        let threads = |allowed, set: &[(&str, &str)]| {
            share(allowed, |name| Some(set.iter().find(|pair| pair.0 == name)?.1.into()))
        };
        assert_eq!(threads(16, &[]), 16);
        assert_eq!(threads(16, &[("LOCAL_WORLD_SIZE", "4")]), 4);
        assert_eq!(threads(2, &[("LOCAL_WORLD_SIZE", "8")]), 1);
        assert_eq!(threads(2, &[("LOCAL_WORLD_SIZE", "0")]), 2);
        let slurm = [("SLURM_STEP_TASKS_PER_NODE", "4(x2)"), ("SLURM_CPUS_ON_NODE", "32")];
        assert_eq!((threads(32, &slurm), threads(8, &slurm)), (8, 8));
    }
}
