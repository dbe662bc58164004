use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// One camera, whose slots hold the number of their frame.
struct Run {
    cache: Cache<Row>,
    window: Vec<i64>,
    episode: Row,
    group: Row,
    slots: usize,
}

impl Run {
    fn new(episode: Row, group: Row, window: &[i64], slots: usize) -> Self {
        let cache = Cache::new(window.to_vec(), vec![Row::MAX; slots]);
        Self { cache, window: window.to_vec(), episode, group, slots }
    }

    /// Serves an order, checks every frame, and counts the groups that were decoded.
    fn serve(&mut self, horizon: &Horizon) -> usize {
        let mut decodes = 0;
        for (&sample, turn) in horizon.current.samples().iter().zip(0..) {
            self.cache.advance(horizon, turn);
            let start = sample - sample % self.episode;
            let episode = start..start + self.episode;
            let rows = self.window.iter().map(|&delta| shifted(sample, delta, &episode).0);
            let found: Vec<_> = rows.map(|row| (row, self.cache.get(row))).collect();
            let missed = found.iter().filter(|(_, hit)| hit.is_none());
            let keys: BTreeSet<_> =
                missed.map(|(row, _)| row - (row - start) % self.group).collect();
            for key in keys {
                decodes += 1;
                let rows = key..episode.end.min(key + self.group);
                for (row, _) in self.cache.admit(&Group { rows, episode: episode.clone() }, turn) {
                    self.cache.fill(row, row);
                }
            }
            assert!(found.iter().all(|(row, hit)| hit.as_ref().is_none_or(|slot| **slot == *row)));
            assert_eq!(self.cache.entries.len() + self.cache.free.len(), self.slots);
            assert_eq!(self.cache.entries.len(), self.cache.by_need.len());
        }
        decodes
    }
}

fn shuffled(rows: Row, epoch: u32) -> Vec<Row> {
    let mut samples: Vec<_> = (0..rows).collect();
    samples.sort_by_cached_key(|row| {
        let mut hasher = std::hash::DefaultHasher::new();
        std::hash::Hash::hash(&(epoch, row), &mut hasher);
        std::hash::Hasher::finish(&hasher)
    });
    samples
}

/// Decodes for each sample of the third epoch, when one of `ranks` takes its part of each.
fn decodes(group: Row, share: f64, sees_next: bool, ranks: usize) -> f64 {
    const ROWS: Row = 4000;
    let part = |epoch| shuffled(ROWS, epoch).into_iter().step_by(ranks).collect();
    let orders: Vec<_> = (0..4).map(|epoch| Arc::new(Order::new(part(epoch)))).collect();
    let mut run = Run::new(200, group, &[0], (f64::from(ROWS) * share) as usize);
    let counts: Vec<_> = (orders.windows(2))
        .map(|pair| Horizon { current: pair[0].clone(), next: sees_next.then(|| pair[1].clone()) })
        .map(|horizon| run.serve(&horizon))
        .collect();
    counts[2] as f64 / orders[2].samples().len() as f64
}

#[test]
fn with_pairs_of_frames_half_the_data_saves_seven_decodes_in_ten() {
    assert!(decodes(2, 0.5, true, 1) < 0.3);
    assert!(decodes(2, 0.5, false, 1) < 0.3);
    assert!(decodes(2, 0.1, true, 1) < 0.62);
    assert_eq!(decodes(2, 1.0, true, 1), 0.0);
    assert_eq!(decodes(2, 0.0, true, 1), 1.0);
}

#[test]
fn a_rank_keeps_the_frames_that_it_will_be_given_next_epoch() {
    assert!(decodes(2, 0.2, true, 4) < 0.85 * decodes(2, 0.2, false, 4));
}

#[test]
fn in_order_and_with_windows_a_few_slots_decode_each_group_once() {
    let horizon = Horizon { current: Arc::new(Order::new((0..400).collect())), next: None };
    assert_eq!(Run::new(100, 10, &[-3, 0, 2], 16).serve(&horizon), 40);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_order_gets_a_wrong_frame_or_loses_a_slot(
        orders in prop::collection::vec(prop::collection::vec(0..36u32, 0..60), 3),
        window in prop::collection::vec(-15..15i64, 1..4),
        group in 1..9u32,
        slots in 0..40usize,
    ) {
        let orders: Vec<_> = orders.into_iter().map(|rows| Arc::new(Order::new(rows))).collect();
        let mut run = Run::new(12, group, &window, slots);
        let mut decodes = 0;
        for (current, next) in [(0, Some(1)), (1, None), (1, Some(2)), (0, None)] {
            let next = next.map(|next: usize| orders[next].clone());
            decodes += run.serve(&Horizon { current: orders[current].clone(), next });
        }
        prop_assert!(slots < 36 || decodes <= 3 * 12usize.div_ceil(group as usize));
    }

    #[test]
    fn a_frame_is_needed_exactly_when_a_window_holds_it(
        samples in prop::collection::vec(0..24u32, 0..40),
        window in prop::collection::vec(-15..15i64, 1..4),
        length in 1..9u32,
        row in 0..24u32,
    ) {
        let start = row - row % length;
        let episode = start..start + length;
        let holds = |sample| window.iter().any(|&delta| shifted(sample, delta, &episode).0 == row);
        let expected: BTreeSet<_> = (samples.iter().zip(0..))
            .filter(|&(sample, _)| episode.contains(sample) && holds(*sample))
            .map(|(_, turn)| turn)
            .collect();
        let order = Order::new(samples);
        prop_assert_eq!(order.uses(row, &episode, &window).collect::<BTreeSet<_>>(), expected);
    }
}
