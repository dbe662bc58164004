use oomless_plan::pack::{OnOutlier, PackError, Packer, Settings, fingerprint};
use oomless_plan::profile::{Dim, Profile, Term};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const FIXED: u64 = 1000;

/// Linear in each length, with a product of the first and the last.
fn profile(dims: usize, largest: u32) -> Profile {
    let mut terms = vec![Term::new(FIXED as f64, 0, &[]), Term::new(1.0, 1, &[])];
    for dim in 0..dims {
        let mut powers = vec![0; dims];
        powers[dim] = 1;
        terms.push(Term::new(1.0 + dim as f64, 1, &powers));
    }
    let mut product = vec![0; dims];
    product[0] += 1;
    product[dims - 1] += 1;
    terms.push(Term::new(0.01, 1, &product));
    let dims = ["audio", "text", "total"][..dims].iter().map(|name| Dim::new(name, largest));
    Profile::from_terms(dims.collect(), &terms).unwrap()
}

fn columns() -> impl Strategy<Value = Vec<Vec<u32>>> {
    let length = |most: u32| prop_oneof![30 => 0..=most, 1 => 0..1200u32, 1 => Just(most)];
    (1..=3usize, 0..300usize, 0..300u32).prop_flat_map(move |(dims, count, most)| {
        prop::collection::vec(prop::collection::vec(length(most), count), dims)
    })
}

fn settings() -> impl Strategy<Value = Settings> {
    let outliers = prop_oneof![Just(OnOutlier::Skip), Just(OnOutlier::Alone)];
    (any::<u64>(), 1..9usize, prop::option::weighted(0.3, 1..40u32), outliers).prop_map(
        |(seed, ranks, max_batch, outliers)| Settings { seed, ranks, max_batch, outliers },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 120, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_example_comes_once_in_a_batch_that_fits(
        columns in columns(),
        settings in settings(),
        room in prop_oneof![0..3000u64, 0..100_000u64],
    ) {
        let (profile, live) = (profile(columns.len(), 1000), FIXED + room);
        let lengths = |index: u32| columns.iter().map(|c| c[index as usize]).collect::<Vec<_>>();
        let odd = |&index: &u32| !profile.covers(&lengths(index)) || profile.peak(1, &lengths(index)) > live;
        let all = 0..columns[0].len() as u32;
        let wanted: Vec<_> = all.filter(|i| settings.outliers == OnOutlier::Alone || !odd(i)).collect();
        let packer = match Packer::new(profile.clone(), columns.clone(), live, settings) {
            Err(PackError::TooFewForRanks { examples, batches, ranks }) => {
                prop_assert!(examples == wanted.len() && batches.next_multiple_of(ranks) > examples);
                return Ok(());
            }
            other => other.unwrap(),
        };
        let window = Packer::window(profile.clone(), columns.clone(), live, settings).unwrap();
        for (epoch, held) in [(packer.epoch(0), None), (packer.epoch(1), None), (window.0, Some(window.1))] {
            prop_assert!(held.is_some() || epoch.steps() == packer.steps());
            prop_assert_eq!(epoch.batches().len(), epoch.steps() * settings.ranks);
            let mut seen = held.unwrap_or_default();
            for batch in epoch.batches() {
                let count = batch.indices.len() as u32;
                let longest = |c: &Vec<u32>| batch.indices.iter().map(|&i| c[i as usize]).max();
                prop_assert_eq!(columns.iter().map(longest).collect::<Option<Vec<_>>>(), Some(batch.shape.to_vec()));
                prop_assert_eq!(batch.peak, profile.peak(count, batch.shape));
                prop_assert!(count <= settings.max_batch.unwrap_or(count));
                let fits = if batch.indices.iter().any(odd) { count == 1 } else { batch.peak <= live };
                prop_assert!(fits);
                seen.extend(batch.indices);
            }
            seen.sort_unstable();
            prop_assert_eq!(&seen, &wanted);
        }
    }
}

/// A saved state resumes only if this holds. To change it, raise the sampler's state version.
#[test]
fn the_order_is_the_same_on_every_machine() {
    let column = |step: u32, most: u32| (0..2000).map(|at| at * step % most).collect();
    let columns = vec![column(7919, 701), column(104_729, 97)];
    let settings = Settings { seed: 5, ranks: 3, ..Settings::default() };
    let packer = Packer::new(profile(2, 1000), columns, 20_000, settings).unwrap();
    let order = packer.epoch(2).batches().map(|batch| batch.indices.to_vec()).collect::<Vec<_>>();
    assert_eq!((packer.steps(), fingerprint(&order)), (26, 8512843571616464907));
}
