//! Timelines stay small, and keep what matters.

use oomless_diagnose::Bytes;
use oomless_diagnose::record::{Event, Pair, Point, Process, Record, Timeline};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn start(record: &mut Record, pid: u32, steps: u64) {
    let ended = Some(pid.into()).filter(|_| steps == 0);
    record.apply(Event::Process(Box::new(Process { pid, steps, ended, ..Process::default() })));
}

fn point(step: u64, floor: u64, peak: u64) -> Point {
    let (held, peak) = (Bytes::mib(floor), Bytes::mib(peak));
    Point { seconds: step as f64 / 100.0, step, held, peak, is_floor: true, ..Point::default() }
}

fn feed(record: &mut Record, pid: u32, points: impl Iterator<Item = Point>) {
    for gpu in points.collect::<Vec<_>>().chunks(500) {
        record.apply(Event::Timeline(Timeline { pid, gpu: gpu.into(), ..Timeline::default() }));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn every_spike_and_dip_of_a_long_run_is_kept(offset in 1..4000u64, noise in 2..90u64) {
        let mut record = Record::default();
        start(&mut record, 1, 1);
        let odd = |step: u64| step % 4001 == offset;
        feed(&mut record, 1, (1..=200_000).map(|step| match odd(step) {
            true => point(step, 10, 900 + step % 50),
            false => point(step, 100 + step * 31 % noise, 300 + step * 17 % noise),
        }));
        let kept = &record.timelines[&1].gpu;
        prop_assert!(kept.len() <= 4096 && kept.is_sorted_by_key(|point| point.step));
        prop_assert_eq!(kept.iter().filter(|point| odd(point.step)).count(), (1..=200_000).filter(|&step| odd(step)).count());
        prop_assert_eq!((kept[0].step, kept[kept.len() - 1].step), (1, 200_000));
    }
}

#[test]
fn many_ranks_and_short_lived_children_leave_it_small() {
    let mut record = Record::default();
    for rank in 0..64 {
        start(&mut record, rank, 1);
        let peak = |step| if step == 777 { 900 } else { 300 + step % 7 };
        feed(&mut record, rank, (1..1500).map(|step| point(step, 100 + step % 5, peak(step))));
    }
    for child in 100..10_100 {
        start(&mut record, child, 0);
        feed(&mut record, child, (1..3).map(|step| point(step, 1, 1)));
    }
    assert!(record.timelines.len() <= 256);
    assert!(record.timelines.values().map(|timeline| timeline.gpu.len()).sum::<usize>() < 26_000);
    assert!((0..64).all(|rank| record.timelines[&rank].gpu.iter().any(|point| point.step == 777)));
}

#[test]
fn the_largest_batch_and_the_highest_peak_outlast_thinning() {
    let pair = |step: u64| Pair {
        step,
        bytes: Bytes::kib(if step == 50 { 5000 } else { 100 + step * 7919 % 4000 }),
        peak: Bytes::mib(if step == 60 { 900 } else { 100 + step % 300 }),
        ..Pair::default()
    };
    let mut timeline = Timeline { pairs: (1..20_000).map(pair).collect(), ..Timeline::default() };
    timeline.thin(4096);
    assert!((100..=512).contains(&timeline.pairs.len()), "{}", timeline.pairs.len());
    assert!([50, 60].iter().all(|&step| timeline.pairs.contains(&pair(step))));
}
