//! Profiles of made-up steps, whose true peaks are known at every shape.

use oomless_plan::profile::{
    Dim, Event, Gpu, Lengths, MadeFor, Outcome, Profile, Profiler, Term, Trace,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const FLOOR: u64 = 1 << 20;
const LARGEST: [u32; 2] = [900, 400];

#[derive(Clone, Copy, Debug)]
struct Model {
    stride: u64,
    kernel: u64,
    prompt: u64,
    /// A kernel takes a workspace from this length on.
    switch: u64,
    loops: bool,
}

impl Model {
    /// The step's allocations in order, each with whether it is freed at once.
    fn tensors(self, batch: u32, lengths: &[u32]) -> Vec<(u32, u64, bool)> {
        let (batch, audio, text) = (u64::from(batch), u64::from(lengths[0]), u64::from(lengths[1]));
        let frames = audio.saturating_sub(self.kernel) / self.stride + 1;
        let tokens = text + self.prompt;
        let mut tensors = vec![(1, 320 * batch * audio, false), (2, 2048 * batch * frames, false)];
        tensors.extend((audio >= self.switch).then_some((3, 4096 * batch * frames, true)));
        tensors.extend([(4, 32 * batch * frames * frames, true), (5, 512 * batch * tokens, false)]);
        // A single example keeps a view that a batch copies from.
        tensors.extend((batch == 1).then_some((10, 8192 * audio, false)));
        let rounds = if self.loops { text } else { 1 };
        tensors.extend(
            (0..rounds).flat_map(|_| [(6, 16 * batch * frames, false), (7, 8192 * batch, true)]),
        );
        tensors.extend([(8, 8 * batch * frames * tokens, true), (9, 3 * FLOOR, true)]);
        tensors
    }

    fn trace(self, batch: u32, lengths: &[u32]) -> Trace {
        let mut events = Vec::new();
        for (call, (label, size, is_freed)) in (0..).zip(self.tensors(batch, lengths)) {
            let made = Event { label, call, address: call.into(), size };
            events.push(made);
            events.extend(is_freed.then_some(Event { size: 0, ..made }));
        }
        Trace { floor: FLOOR, events }
    }

    fn peak(self, batch: u32, lengths: &[u32]) -> u64 {
        let (mut live, mut peak) = (FLOOR, 0);
        for (_, size, is_freed) in self.tensors(batch, lengths) {
            peak = peak.max(live + size);
            live += if is_freed { 0 } else { size };
        }
        peak
    }

    fn profile(self, room: Option<u64>) -> (Profile, usize) {
        let lengths = |(name, largest): (&str, u32)| Lengths {
            name: name.into(),
            smallest: 1,
            largest,
            step: 1,
        };
        let dims = ["audio", "text"].into_iter().zip(LARGEST).map(lengths).collect();
        let gpu = room.map(|room| Gpu { room, expandable_segments: false });
        let mut profiler = Profiler::new(dims, gpu).unwrap();
        while let Some(shape) = profiler.shape() {
            let outcome = match self.peak(shape.batch, &shape.lengths) <= room.unwrap_or(u64::MAX) {
                true => Outcome::Ran(self.trace(shape.batch, &shape.lengths)),
                false => Outcome::OutOfMemory,
            };
            assert!(profiler.record(outcome));
        }
        (profiler.finish(MadeFor::default()).unwrap().0, profiler.progress().0)
    }
}

fn models() -> impl Strategy<Value = Model> {
    let strides = prop::sample::select(vec![1, 2, 3, 4, 8, 10, 32]);
    (strides, 1..6_u64, 0..300_u64, 1..900_u64, prop::bool::weighted(0.25)).prop_map(
        |(stride, kernel, prompt, switch, loops)| Model { stride, kernel, prompt, switch, loops },
    )
}

fn shapes() -> impl Strategy<Value = Vec<(u32, [u32; 2])>> {
    prop::collection::vec(
        (prop_oneof![1 => Just(1), 9 => 1..300_u32], [1..=LARGEST[0], 1..=LARGEST[1]]),
        101,
    )
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn a_prediction_is_never_low_and_is_close_at_the_median(model in models(), shapes in shapes()) {
        let (profile, steps) = model.profile(None);
        let ratio = |(batch, lengths): &(u32, [u32; 2])| {
            profile.peak(*batch, lengths) as f64 / model.peak(*batch, lengths) as f64
        };
        let mut ratios: Vec<_> = shapes.iter().map(ratio).collect();
        ratios.sort_by(f64::total_cmp);
        // Below the switch, the workspace is allowed for and not taken.
        let most = if model.switch > 300 { 3.0 } else if model.loops { 1.1 } else { 1.02 };
        assert!(ratios[0] >= 1.0 && ratios[50] <= most, "{model:?}: {} {}", ratios[0], ratios[50]);
        assert!(model.loops || steps <= 20);
    }

    #[test]
    fn a_peak_never_falls_and_the_largest_batch_is_the_last_that_fits(model in models(), shapes in shapes()) {
        let (profile, _) = Model { loops: false, ..model }.profile(Some(24 << 20));
        assert_eq!(Profile::from_json(&profile.to_json()).unwrap(), profile);
        for (batch, [audio, text]) in shapes {
            let peak = profile.peak(batch, &[audio, text]);
            assert!(peak <= profile.peak(batch, &[audio + 1, text]));
            assert!(peak <= profile.peak(batch, &[audio, text + 1]));
            let most = profile.max_batch(peak, &[audio, text]);
            assert!(most >= batch && profile.peak(most, &[audio, text]) <= peak);
            assert!(profile.peak(most + 1, &[audio, text]) > peak);
        }
    }
}

proptest! {
    #![proptest_config(config(2_000))]

    #[test]
    fn a_damaged_file_is_refused_or_still_answers(at: prop::sample::Index, put in "[0-9e.,\\[\\]{}\"-]{0,12}", cut in 0..4_usize) {
        let terms = [Term::new(1e6, 0, &[]), Term::new(4.0, 1, &[2])];
        let mut json = Profile::from_terms(vec![Dim::new("text", 9)], &terms).unwrap().to_json();
        let at = at.index(json.len() - cut);
        json.replace_range(at..at + cut, &put);
        if let Ok(profile) = Profile::from_json(&json) {
            let most = profile.max_batch(1 << 30, &[9]);
            assert!(most == 0 || profile.peak(most, &[9]) <= 1 << 30);
            assert!(profile.peak(2, &[9]) <= profile.peak(u32::MAX, &[u32::MAX]));
        }
    }
}
