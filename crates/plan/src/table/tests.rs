use std::fmt::Write as _;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Layout;
use crate::pack::{Allocator, Budget, Settings};
use crate::profile::{Dim, Profile, Term};
use crate::survey::{Request, Survey, Task};

const BUDGET: u64 = 400_000;

fn profile() -> Profile {
    let dims = vec![Dim::new("audio", 2100), Dim::new("text", 400)];
    let terms = [Term::new(10.0, 1, &[1, 0]), Term::new(0.2, 1, &[1, 1])];
    Profile::from_terms(dims, &terms).unwrap()
}

/// `rows` have milliseconds and tokens.
fn survey(folder: &Path, rows: &[(u32, u32)], task: Task) -> Result<Survey, String> {
    let mut csv = "duration,text\n".to_owned();
    for &(duration, text) in rows {
        writeln!(csv, "{},{text}", f64::from(duration) / 1000.0).unwrap();
    }
    std::fs::write(folder.join("rows.csv"), csv).unwrap();
    let request = Request {
        manifests: vec![folder.join("rows.csv")],
        lengths: vec!["audio=duration*100".into()],
        tokenizer: None,
        token_seconds: None,
        budget: Budget::new(BUDGET, Allocator::Expandable),
        settings: Settings::default(),
        task,
    };
    request.survey(&profile()).map_err(|error| error.to_string())
}

fn audit(config: &str, rows: &[(u32, u32)]) -> Result<Survey, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config"), config).unwrap();
    survey(folder.path(), rows, Task::Audit(folder.path().join("config")))
}

fn dropped(config: &str, rows: &[(u32, u32)]) -> Vec<(u64, &'static str)> {
    let examples = audit(config, rows).unwrap().table.unwrap().dropped_examples;
    examples.iter().map(|named| (named.example.line - 2, named.dropped_by.unwrap())).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_written_table_covers_every_example_and_fits(
        rows in prop::collection::vec((6..20_000u32, 0..400u32), 1..60),
        layout in prop::sample::select(&[Layout::Durations, Layout::DurationsAndTokens, Layout::TotalTokens][..]),
        buckets in 1..20usize,
    ) {
        let folder = tempfile::tempdir().unwrap();
        let task = Task::Export { layout: Some(layout), buckets: Some(buckets) };
        let table = survey(folder.path(), &rows, task).unwrap().table.unwrap();
        prop_assert!(table.bucket_batch_size.len() <= buckets);
        // NeMo may measure the audio itself, and find it a little longer or shorter.
        let strict = table.yaml.unwrap().replace("strict_mode: false", "strict_mode: true");
        for shift in [0, 4, -4] {
            let moved: Vec<_> = rows.iter().map(|&(ms, text)| (ms.saturating_add_signed(shift), text)).collect();
            let judged = audit(&strict, &moved).unwrap();
            let is_whole = judged.table.as_ref().is_some_and(|table| table.audit.dropped == 0);
            prop_assert!(judged.fits || (is_whole && shift > 0 && layout == Layout::TotalTokens), "{judged:?}");
        }
    }
}

#[test]
fn a_bin_takes_its_own_edge_and_what_is_beyond_the_last_is_dropped() {
    let printed = "The final profile is:\n\x1b[1m\tbucket_duration_bins=[5.0,10.0]\x1b[0m\n\tbucket_batch_size=[4,2]\n";
    assert_eq!(dropped(printed, &[(10_000, 9), (10_001, 9)]), [(1, "bucket_duration_bins")]);
}

#[test]
fn only_strict_mode_drops_an_example_with_too_much_text_for_its_duration() {
    let config =
        "bucket_duration_bins: [[10, 5], [10, 10], [20, 12]]\nbucket_batch_size: [2, 2, 2]\n";
    let rows = [(8000, 10), (8000, 11), (8000, 13)];
    assert_eq!(dropped(config, &rows).len(), 2);
    let lenient = format!("{config}bucketing_2d_strict_mode: false");
    assert_eq!(dropped(&lenient, &rows), [(2, "bucket_duration_bins")]);
    let ratios = format!("{config}max_tps: [1, 1, 1]");
    assert_eq!(dropped(&ratios, &rows)[0], (0, "max_tps"));
}

#[test]
fn the_training_table_is_read_with_its_filters() {
    let config = "
limit: 15
model:
  validation_ds: {bucket_duration_bins: [1], bucket_batch_size: [1]}
  train_ds:
    max_duration: ${limit}
    min_duration: 0.1  # shorter is noise
    max_tps: null
    bucket_duration_bins:
      - 20.0
    bucket_batch_size:
      - 2
";
    let rows = [(50, 1), (15_000, 1), (16_000, 1)];
    assert_eq!(dropped(config, &rows), [(0, "min_duration"), (2, "max_duration")]);
    let hydra = "python train.py \\\n ++model.train_ds.bucket_duration_bins='[20]' \\\n \
        ++model.train_ds.bucket_batch_size=[2] model.train_ds.max_duration=15";
    assert_eq!(dropped(hydra, &rows), [(2, "max_duration")]);
}

#[test]
fn a_table_that_nemo_would_refuse_is_refused() {
    let aliases = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let huge = format!("a0: &a0 [1]\n{}bucket_batch_size: [1]", aliases.collect::<String>());
    for (config, why) in [
        ("bucket_duration_bins: [1, 2]\nbucket_batch_size: [1]", "2 bins and 1 batch sizes"),
        ("bucket_duration_bins: [2, 1]\nbucket_batch_size: [1, 1]", "do not rise"),
        ("bucket_duration_bins: [1]\nbucket_batch_size: [0]", "above 0"),
        ("bucket_duration_bins: ${bins}\nbucket_batch_size: [1]", "only Hydra"),
        ("batch_duration: 600", "has no bucket_batch_size"),
        (&huge, "too large"),
    ] {
        let error = audit(config, &[(1000, 1)]).unwrap_err();
        assert!(error.contains(why), "{error}");
    }
}
