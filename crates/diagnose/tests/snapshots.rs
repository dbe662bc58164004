//! Snapshots that are written here, from a model of the allocator whose peak is known.

use oomless_diagnose::{Bytes, Evidence, InputError, Snapshot};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const SEGMENT: u64 = 1 << 20;

fn text(text: &str) -> Vec<u8> {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

fn number(number: u64) -> Vec<u8> {
    [&[0x8a, 8][..], &number.to_le_bytes()].concat()
}

fn list(items: &[Vec<u8>]) -> Vec<u8> {
    [b"](".to_vec(), items.concat(), b"e".to_vec()].concat()
}

fn dict(fields: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let fields = fields.iter().flat_map(|(name, value)| [text(name), value.clone()].concat());
    [b"}(".to_vec(), fields.collect(), b"u".to_vec()].concat()
}

fn pickle(root: Vec<u8>) -> Vec<u8> {
    [vec![0x80, 4], root, b".".to_vec()].concat()
}

/// Each move fills or empties one of eight places, each a segment of its own. The history lacks the
/// first `lost` moves. Returns the snapshot, and the most that was held while the history ran.
fn snapshot(moves: &[(usize, u64)], lost: usize) -> (Vec<u8>, u64) {
    let (mut places, mut events, mut peak) = ([None; 8], Vec::new(), 0);
    for (index, &(place, size)) in moves.iter().enumerate() {
        if index == lost {
            (events, peak) = (Vec::new(), places.iter().flatten().sum());
        }
        let (actions, size) = match places[place].take() {
            Some(size) => (["free_requested", "segment_free"], size),
            None => (["segment_alloc", "alloc"], *places[place].insert(size)),
        };
        events.extend(actions.map(|action| {
            let size = if action.starts_with("segment") { SEGMENT } else { size };
            let address = number(place as u64 * SEGMENT);
            dict(&[("action", text(action)), ("addr", address), ("size", number(size))])
        }));
        peak = places.iter().flatten().sum::<u64>().max(peak);
    }
    let segments = places.iter().enumerate().filter_map(|(place, size)| {
        let block = dict(&[("size", number((*size)?)), ("state", text("active_allocated"))]);
        let address = number(place as u64 * SEGMENT);
        Some(dict(&[
            ("address", address),
            ("total_size", number(SEGMENT)),
            ("blocks", list(&[block])),
        ]))
    });
    let segments = list(&segments.collect::<Vec<_>>());
    (pickle(dict(&[("segments", segments), ("device_traces", list(&[list(&events)]))])), peak)
}

fn moves() -> impl Strategy<Value = Vec<(usize, u64)>> {
    prop::collection::vec((0..8usize, 1..SEGMENT), 1..60)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_peak_is_found_wherever_the_history_starts(moves in moves(), lost in 0..60usize) {
        let (bytes, peak) = snapshot(&moves, lost % moves.len());
        let report = Snapshot::read(&bytes).unwrap().explain();
        prop_assert_eq!(report.gpu.peak_allocated_bytes, Some(Bytes(peak)));
        prop_assert_eq!(report.allocations.iter().map(|line| line.bytes.0).sum::<u64>(), peak);
        let pieces = report.snapshot.unwrap().fragmentation;
        prop_assert!(pieces.allocated_bytes + pieces.stranded_bytes <= pieces.reserved_bytes);
        prop_assert!(Some(pieces.reserved_bytes) <= report.gpu.peak_reserved_bytes);
    }

    #[test]
    fn one_that_is_cut_off_is_said_to_be(moves in moves(), at in any::<prop::sample::Index>()) {
        let (bytes, _) = snapshot(&moves, 0);
        let error = Evidence::from_reader(&bytes[..2 + at.index(bytes.len() - 2)]).unwrap_err();
        prop_assert!(error.to_string().contains("cut off"), "{error}");
    }

    #[test]
    fn damage_gives_an_error_or_a_report_that_adds_up(
        moves in moves(),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..6),
    ) {
        let (mut bytes, _) = snapshot(&moves, 0);
        for (at, byte) in changes {
            let at = at.index(bytes.len());
            bytes[at] = byte;
        }
        if let Ok(snapshot) = Snapshot::read(&bytes) {
            let pieces = snapshot.explain().snapshot.map(|it| it.fragmentation).unwrap_or_default();
            prop_assert!(pieces.stranded_bytes <= pieces.reserved_bytes);
        }
    }
}

#[test]
fn a_small_pickle_cannot_stand_for_a_huge_snapshot() {
    let (kept, again) = (vec![0x94], |slot: u8| vec![vec![b'h', slot]; 30_000]);
    let block = [dict(&[("size", number(512))]), kept.clone()].concat();
    let blocks = list(&[vec![block], again(0)].concat());
    let fields = [("address", number(0)), ("total_size", number(SEGMENT)), ("blocks", blocks)];
    let segments = list(&[vec![[dict(&fields), kept].concat()], again(1)].concat());
    let read = Snapshot::read(&pickle(dict(&[("segments", segments)])));
    assert!(matches!(read, Err(InputError::OtherPickle)));
}
