//! The changes that a diagnosis supports and that cannot change a job's results.

use std::collections::BTreeMap;
use std::env;
use std::sync::LazyLock;

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use oomless_diagnose::Cause;
use oomless_diagnose::record::Record;

/// Every torch reads the first. Which one wins depends on its version, so each that is set is
/// added to, and no other is set that could hide it.
const ALLOCATOR_VARIABLES: [&str; 3] =
    ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
const EXPANDABLE: &str = "expandable_segments:True";
/// Some programs close every possible descriptor, one by one.
const MOST_DESCRIPTORS: u64 = 1 << 20;

/// The soft and hard limits that we were started with. Watching a job raises our own.
static CALLERS_LIMITS: LazyLock<Option<(u64, u64)>> =
    LazyLock::new(|| getrlimit(RLIMIT_NOFILE).ok());

/// Those applied so far.
#[derive(Clone, Debug, Default)]
pub(crate) struct Remedies {
    pub environment: BTreeMap<&'static str, String>,
    descriptors: Option<u64>,
}

impl Remedies {
    /// Says what it changed, if anything was left to.
    pub fn add_for(&mut self, cause: Cause, run: &Record) -> Option<String> {
        match cause {
            Cause::GpuFragmentation => self.expand_segments(run, |name| env::var(name).ok()),
            Cause::FdExhausted => self.raise_descriptors(run),
            _ => None,
        }
    }

    /// Sets our own limit to what the job is to inherit.
    pub fn set_descriptor_limit(&self) {
        if let Some((soft, hard)) = *CALLERS_LIMITS {
            setrlimit(RLIMIT_NOFILE, self.descriptors.unwrap_or(soft), hard).ok();
        }
    }

    fn expand_segments(
        &mut self,
        run: &Record,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Option<String> {
        let mut set: BTreeMap<_, _> = ALLOCATOR_VARIABLES
            .into_iter()
            .filter_map(|name| Some((name, variable(name)?)))
            .collect();
        // A command that sets the variable itself would overwrite ours.
        let mut seen = run.processes.values().flat_map(|process| &process.allocator_settings);
        let is_overwritten = seen.any(|seen| !set.values().any(|given| given == seen));
        // Whoever turned them off had a reason, and the other backend has no segments.
        let is_decided = set.values().any(|given| {
            given.contains("expandable_segments") || given.contains("cudaMallocAsync")
        });
        if is_overwritten || is_decided || !self.environment.is_empty() {
            return None;
        }
        if set.is_empty() {
            set.insert(ALLOCATOR_VARIABLES[0], String::new());
        }
        for settings in set.values_mut() {
            *settings = match settings.trim_end_matches([',', ' ']) {
                "" => EXPANDABLE.into(),
                given => format!("{given},{EXPANDABLE}"),
            };
        }
        let said: Vec<_> = set.iter().map(|(name, value)| format!("{name}={value}")).collect();
        self.environment = set;
        Some(format!("set {}", said.join(" and ")))
    }

    fn raise_descriptors(&mut self, run: &Record) -> Option<String> {
        let (soft, hard) = (*CALLERS_LIMITS)?;
        let raised = hard.min(MOST_DESCRIPTORS);
        // A command that sets its own limit would set it again. If it died before it was sampled,
        // the limit on record is not its own.
        let was_sampled = run.samples.iter().any(|sample| sample.descriptors > 0);
        let is_inherited = !was_sampled || run.limits.descriptors.is_none_or(|limit| limit == soft);
        (self.descriptors.is_none() && raised > soft && is_inherited).then(|| {
            self.descriptors = Some(raised);
            format!("raised the soft limit on descriptors from {soft} to {raised}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remedy(name: &str, value: &str) -> Option<String> {
        let variable = |asked: &str| (asked == name).then(|| value.to_owned());
        Remedies::default().expand_segments(&Record::default(), variable)
    }

    #[test]
    fn expandable_segments_join_the_settings_that_are_in_force() {
        assert_eq!(remedy("", "").unwrap(), "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True");
        assert_eq!(
            remedy("PYTORCH_ALLOC_CONF", "max_split_size_mb:64,").unwrap(),
            "set PYTORCH_ALLOC_CONF=max_split_size_mb:64,expandable_segments:True"
        );
        assert_eq!(remedy("PYTORCH_ALLOC_CONF", "expandable_segments:False"), None);
        assert_eq!(remedy("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"), None);
    }
}
