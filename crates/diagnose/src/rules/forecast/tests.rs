use super::Forecaster;
use crate::record::{Allocator, End, Event, GpuSample, Holder, Limits, Process, Record, Sample};
use crate::{Bytes, Cause, Location, Pattern, explain_run};

const LIMIT: f64 = 10_000.0;

fn mib(count: f64) -> Bytes {
    Bytes::mib(1) * count
}

fn holding(count: f64) -> Sample {
    Sample { memory: mib(count), used: mib(count + 100.0), ..Sample::default() }
}

/// A job under a limit of `LIMIT` MiB, and what was said of it at which step.
struct Job {
    run: Record,
    step_seconds: f64,
    steps_a_sample: usize,
    /// Up to this many MiB are added to each sample.
    noise: f64,
    seed: u64,
    said: Vec<(f64, String)>,
}

impl Job {
    fn without_agent() -> Self {
        let limits = Limits { machine: mib(1e6), cgroup: Some(mib(LIMIT)), ..Limits::default() };
        let run = Record { limits, ..Record::default() };
        Self { run, step_seconds: 0.5, steps_a_sample: 4, noise: 50.0, seed: 1, said: Vec::new() }
    }

    fn new() -> Self {
        let mut job = Self::without_agent();
        job.run.processes.insert(1, Process::default());
        job
    }

    fn with(holder: Holder) -> Self {
        let mut job = Self::new();
        let code = Some("history.append(loss)".into());
        let location = Some(Location { file: "/src/train.py".into(), line: 17, code });
        let holder = Holder { name: "history".into(), rises: 5, location, ..holder };
        job.run.processes.insert(1, Process { holders: vec![holder], ..Process::default() });
        job
    }

    fn keeping() -> Self {
        Self::with(Holder { bytes: mib(3000.0), ..Holder::default() })
    }

    /// Runs for this many steps, or to its limit, and returns the last step.
    fn train(&mut self, steps: u64, at: impl Fn(f64) -> Sample) -> f64 {
        let mut forecaster = Forecaster::default();
        for step in (1..steps).step_by(self.steps_a_sample) {
            self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let noise = mib((self.seed >> 56) as f64 / 256.0 * self.noise);
            let mut sample = Sample { seconds: step as f64 * self.step_seconds, ..at(step as f64) };
            (sample.memory, sample.used) = (sample.memory + noise, sample.used + noise);
            sample.steps = if self.run.processes.is_empty() { 0 } else { step };
            if sample.used > self.run.limits.memory() {
                return step as f64;
            }
            self.run.apply(Event::Sample(sample));
            let lines = forecaster.news(&self.run);
            self.said.extend(lines.into_iter().map(|line| (step as f64, line)));
        }
        steps as f64
    }

    /// Its one line, which came within the first half of the rise and was within a fifth.
    #[track_caller]
    fn foretold(&self, start: f64, death: f64) -> &str {
        let [(at, line)] = &self.said[..] else { panic!("{:?}", self.said) };
        let (_, rest) = line.split_once("near step ").unwrap();
        let step: f64 = rest.split(' ').next().unwrap().replace(',', "").parse().unwrap();
        assert!(*at < (start + death) / 2.0, "at {at} of {death}: {line}");
        assert!((step - death).abs() < (death - start) * 0.2, "{death}: {line}");
        line
    }

    fn ends_well(mut self) -> Vec<crate::Finding> {
        self.run.end = Some(End::default());
        explain_run(&self.run).findings
    }
}

#[test]
fn a_leak_gets_one_line_with_its_step_time_and_source() {
    let mut job = Job { noise: 0.0, ..Job::keeping() };
    let death = job.train(20_000, |step| holding(500.0 + step));
    assert_eq!(
        job.foretold(0.0, death),
        "host memory will reach its limit near step 9,400, in about 59 minutes \
         (1.0 MiB more a step, towards 9.8 GiB). Suspect train.py:17: history.append(loss)"
    );
}

#[test]
fn noise_a_warm_up_and_a_late_start_do_not_spoil_it() {
    for seed in 0..8 {
        let start = seed as f64 * 1000.0;
        let mut job = Job { seed, noise: 600.0, ..Job::new() };
        let warm_up = |step: f64| (step * 40.0).min(2000.0);
        let death =
            job.train(20_000, |step| holding(warm_up(step) + (step - start).max(0.0) * 2.0));
        job.foretold(start, death);
    }
}

#[test]
fn a_leak_of_days_under_a_saw_tooth_is_timed_by_the_teeth() {
    let mut job = Job { step_seconds: 2.0, steps_a_sample: 30, ..Job::keeping() };
    let at = |step: f64| holding(1000.0 + step / 250.0 + step % 4000.0 / 8.0);
    job.run.limits.cgroup = Some(mib(8000.0));
    // Looking costs most of this test's time, so the job stops once its samples have been thinned.
    job.train(200_000, at);
    assert!(job.run.samples.len() <= 4096);
    assert!(job.foretold(0.0, 1_600_000.0).contains("days"));
}

#[test]
fn loading_a_jump_a_full_cache_and_an_epochs_saw_tooth_get_no_line() {
    let healthy: [fn(f64) -> f64; 4] = [
        |step| 1000.0 + (step * 10.0).min(1500.0),
        |step| if step < 700.0 { 1000.0 } else { 7000.0 },
        |step| 1000.0 + 4000.0 * (1.0 - (-step / 300.0).exp()),
        |step| 1000.0 + step % 400.0 * 5.0,
    ];
    for held in healthy {
        let mut job = Job::keeping();
        job.train(3000, |step| holding(held(step)));
        assert_eq!(job.said, []);
        assert_eq!(job.ends_well(), []);
    }

    let (mut loading, mut forecaster) = (Job::keeping().run, Forecaster::default());
    for second in (0..900).map(f64::from) {
        loading.apply(Event::Sample(Sample { seconds: second, ..holding(second * 10.0) }));
        assert!(forecaster.news(&loading).is_empty());
    }
}

#[test]
fn a_rise_that_levels_off_or_repeats_each_epoch_is_withdrawn_once() {
    let shapes: [fn(f64) -> f64; 2] = [|step| step.min(500.0), |step| step % 500.0];
    for shape in shapes {
        let mut job = Job::keeping();
        job.train(4000, |step| holding(1000.0 + shape(step) * 8.0));
        let [_, (_, last)] = &job.said[..] else { panic!("{:?}", job.said) };
        assert_eq!(last, "host memory has stopped rising, so that forecast is withdrawn");
        assert_eq!(job.ends_well(), []);
    }
}

#[test]
fn a_declared_cache_may_take_most_of_the_room_but_not_all() {
    let cache = Holder { bytes: mib(3000.0), cache: true, ..Holder::default() };
    for (size, lines) in [(6000.0, 0), (20_000.0, 1)] {
        let mut job = Job::with(cache.clone());
        job.train(2000, |step| holding(1000.0 + (step * 10.0).min(size)));
        assert_eq!(job.said.len(), lines);
    }
}

#[test]
fn it_speaks_again_when_the_leak_becomes_much_faster() {
    let mut job = Job::keeping();
    job.train(20_000, |step| holding(500.0 + step + (step - 2600.0).max(0.0) * 9.0));
    assert_eq!(job.said.len(), 2, "{:?}", job.said);
}

#[test]
fn a_neighbours_leak_is_not_forecast_and_its_share_of_the_machine_is_counted() {
    let mut job = Job::keeping();
    job.train(9000, |step| Sample { used: mib(1000.0 + step), ..holding(900.0) });
    assert_eq!(job.said, []);

    let mut job = Job::keeping();
    job.run.limits = Limits { machine: mib(LIMIT), ..Limits::default() };
    let death = job.train(9000, |step| Sample { used: mib(5000.0 + step), ..holding(step) });
    job.foretold(0.0, death);
}

#[test]
fn rlimits_and_counts_are_forecast_too() {
    let mut job = Job::keeping();
    job.run.limits.data = Some(mib(4000.0));
    job.train(3000, |step| Sample { data: mib(1000.0 + step), ..holding(500.0) });
    assert!(job.foretold(0.0, 3000.0).starts_with("host memory"));

    type Count = (&'static str, fn(u64) -> Sample);
    let counts: [Count; 3] = [
        ("descriptors", |descriptors| Sample { descriptors, ..holding(500.0) }),
        ("threads", |threads| Sample { threads, ..holding(500.0) }),
        ("mappings", |count| Sample { mappings: count / 70 * 70, ..holding(500.0) }),
    ];
    for (noun, sample) in counts {
        let mut job = Job::new();
        let limits = &mut job.run.limits;
        [limits.descriptors, limits.tasks, limits.mappings] = [Some(1024); 3];
        job.train(2000, |step| sample(24 + step as u64 / 2));
        assert!(job.foretold(0.0, 2000.0).starts_with(&format!("{noun} will reach their limit")));
    }
}

#[test]
fn a_gpus_floor_must_leave_room_for_a_step() {
    let mut job = Job::with(Holder { gpu_bytes: mib(3000.0), ..Holder::default() });
    job.train(4000, |step| {
        let (floor, peak) = (mib(1000.0 + step), mib(3800.0 + step));
        let allocator = Some(Allocator { floor, peak, slack: mib(200.0), capacity: mib(8000.0) });
        Sample { allocator, ..holding(500.0) }
    });
    let line = job.foretold(0.0, 4000.0);
    assert!(line.starts_with("GPU memory") && line.contains("train.py:17"), "{line}");
}

#[test]
fn with_no_agent_it_gives_a_time() {
    let on_a_card = |step: f64| {
        let (used, job) = (mib(400.0 + step), Some(mib(300.0 + step)));
        let card = GpuSample { index: 0, capacity: mib(LIMIT), used, job };
        Sample { gpus: vec![card], ..holding(300.0 + step) }
    };
    let mut job = Job { noise: 0.0, ..Job::without_agent() };
    job.train(9000, on_a_card);
    let lines: Vec<_> = job.said.iter().filter_map(|(_, line)| line.split(" (").next()).collect();
    let forecast = |name| format!("{name} will reach its limit in about 52 minutes");
    assert_eq!(lines, ["host memory", "GPU memory"].map(forecast));

    let mut starting = Job { step_seconds: 0.05, ..Job::without_agent() };
    starting.train(1000, |step| holding((step * 40.0).min(6000.0)));
    assert_eq!(starting.said, []);
}

#[test]
fn a_job_that_ends_well_while_it_leaks_is_told() {
    let mut job = Job::keeping();
    job.train(4000, |step| holding(500.0 + step));
    let finding = job.ends_well().remove(0);
    assert_eq!((finding.cause, finding.pattern), (Cause::HostOomKill, Some(Pattern::Leak)));
    assert_eq!(finding.location.map(|place| place.line), Some(17));
    assert!(finding.summary.starts_with("the job ended well, but"));
}
