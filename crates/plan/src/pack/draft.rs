//! One packing of the examples, before it is dealt out to ranks.

use std::collections::BinaryHeap;
use std::iter::once;
use std::sync::Mutex;
use std::thread;

use super::cut::Cutter;
use super::epoch::{Epoch, Span};
use super::outliers::Outlier;
use super::random::{Random, scaled};
use super::shape::{Example, Limit, Shape, padded};

/// Examples are cut in random groups of about this many, which bounds the working memory.
const GROUP: usize = 1 << 19;
const THREADS: usize = 8;
/// The last batches are made even to within this share of the limit.
const EVENNESS: u64 = 1024;

pub(super) struct Draft<'a> {
    limit: Limit<'a>,
    columns: &'a [Vec<u32>],
    indices: Vec<u32>,
    /// In the order of `indices`. All are full but the last.
    batches: Vec<Span>,
}

impl<'a> Draft<'a> {
    /// Packs every example but the `outliers`.
    pub fn new(
        limit: Limit<'a>,
        columns: &'a [Vec<u32>],
        outliers: &[Outlier],
        mut random: Random,
    ) -> Self {
        let (mut indices, ends) = grouped(columns[0].len(), outliers, random.fork());
        let starts: Vec<_> = once(0).chain(ends).collect();
        let cuts = cut_groups(limit, columns, &mut indices, &starts, &mut random);
        let (mut batches, mut rest, mut done) = (Vec::new(), Vec::new(), 0);
        for (cut, bounds) in cuts.into_iter().zip(starts.windows(2)) {
            let end = bounds[0] + cut.iter().map(|span| span.count as usize).sum::<usize>();
            rest.extend_from_slice(&indices[end..bounds[1]]);
            indices.copy_within(bounds[0]..end, done);
            batches.extend(cut.into_iter().map(|span| span.moved(done)));
            done += end - bounds[0];
        }
        let (cut, last) = cut_group(limit, columns, &mut rest, random.fork());
        batches.extend(cut.into_iter().chain(last).map(|span| span.moved(done)));
        indices[done..].copy_from_slice(&rest);
        Self { limit, columns, indices, batches }
    }

    pub fn len(&self) -> usize {
        self.batches.len()
    }

    /// Cuts the last batches afresh, into even pieces, so that there are `total` batches.
    /// There must be that many examples, and no more batches than that.
    pub fn stretch(&mut self, total: usize, ranks: usize) {
        let extra = total - self.len();
        let mut pieces = (2 * extra + 2).next_multiple_of(ranks).min(total);
        let start_of = |pieces: usize| self.batches[total - pieces].start as usize;
        while pieces > 0 && self.indices.len() - start_of(pieces) < pieces {
            pieces = (pieces + ranks).min(total);
        }
        if pieces == 0 {
            return;
        }
        let start = start_of(pieces);
        let read = |&index: &u32| Example::read(self.columns, index);
        let examples: Vec<_> = self.indices[start..].iter().map(read).collect();
        self.batches.truncate(total - pieces);
        let even = even_pieces(self.limit, &examples, pieces);
        self.batches.extend(even.map(|span| span.moved(start)));
    }

    /// Gives each of `outliers` a batch of its own.
    pub fn add_alone(&mut self, outliers: &[Outlier]) {
        for outlier in outliers {
            let shape = Example::read(self.columns, outlier.index).lengths;
            self.batches.push(Span::new(self.limit, self.indices.len(), 1, shape));
            self.indices.push(outlier.index);
        }
    }

    /// Takes away `count` batches at random, and returns their examples.
    pub fn hold_back(&mut self, count: usize, random: &mut Random) -> Vec<u32> {
        random.shuffle(&mut self.batches);
        let held = self.batches.split_off(self.len().saturating_sub(count));
        held.iter().flat_map(|span| span.of(&self.indices)).copied().collect()
    }

    pub fn deal(self, ranks: usize, random: Random) -> Epoch {
        Epoch::deal(self.indices, self.batches, self.limit, ranks, random)
    }
}

/// Orders `indices` into full batches, and a last one that need not be.
fn cut_group(
    limit: Limit,
    columns: &[Vec<u32>],
    indices: &mut [u32],
    random: Random,
) -> (Vec<Span>, Option<Span>) {
    let mut examples: Vec<_> = indices.iter().map(|&index| Example::read(columns, index)).collect();
    let mut cutter = Cutter::new(limit, random);
    let full = cutter.cut(&mut examples);
    indices.iter_mut().zip(&examples).for_each(|(slot, example)| *slot = example.index);
    let mut done = 0;
    let mut span = |(count, shape)| {
        done += count;
        Span::new(limit, done - count, count, shape)
    };
    let (batches, rest) = (cutter.batches.into_iter().map(&mut span).collect(), &examples[full..]);
    (batches, (!rest.is_empty()).then(|| span((rest.len(), padded(Shape::default(), rest)))))
}

/// Each group's full batches. The threads end with the call, since a pool would not survive a fork.
fn cut_groups(
    limit: Limit,
    columns: &[Vec<u32>],
    mut indices: &mut [u32],
    starts: &[usize],
    random: &mut Random,
) -> Vec<Vec<Span>> {
    let mut cuts = vec![Vec::new(); starts.len() - 1];
    let helpers = match cuts.len() {
        0 | 1 => 0,
        groups => {
            thread::available_parallelism().map_or(1, usize::from).min(groups).min(THREADS) - 1
        }
    };
    let jobs = Mutex::new(starts.windows(2).zip(&mut cuts).map(|(bounds, cut)| {
        let group =
            indices.split_off_mut(..bounds[1] - bounds[0]).expect("groups fill the indices");
        (group, random.fork(), cut)
    }));
    let next = || jobs.lock().ok()?.next();
    let work = || {
        while let Some((group, random, cut)) = next() {
            *cut = cut_group(limit, columns, group, random).0;
        }
    };
    thread::scope(|scope| {
        // If a thread cannot start, this one does its share.
        (0..helpers).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    cuts
}

/// The indices below `count`, without the `outliers`, in random groups, and where each group ends.
fn grouped(count: usize, outliers: &[Outlier], random: Random) -> (Vec<u32>, Vec<usize>) {
    let groups = count.div_ceil(GROUP);
    let members = || {
        let mut skipped = outliers.iter().map(|outlier| outlier.index).peekable();
        let kept = (0..count as u32).filter(move |index| skipped.next_if_eq(index).is_none());
        kept.map(|index| (scaled(random.at(index.into()), groups as u64) as usize, index))
    };
    let mut cursors = vec![0; groups];
    members().for_each(|(group, _)| cursors[group] += 1);
    let mut total = 0;
    for cursor in &mut cursors {
        total += std::mem::replace(cursor, total);
    }
    let mut indices = vec![0; total];
    for (group, index) in members() {
        indices[cursors[group]] = index;
        cursors[group] += 1;
    }
    (indices, cursors)
}

/// Cuts `examples`, which fit `pieces` batches as they stand, into that many of like peaks.
fn even_pieces(limit: Limit, examples: &[Example], pieces: usize) -> impl Iterator<Item = Span> {
    let cut = |bytes: u64| {
        let (lower, mut spans, mut done) = (Limit { bytes, ..limit }, Vec::new(), 0);
        while done < examples.len() && spans.len() < pieces {
            let (count, shape) = lower.first_batch(&examples[done..], 1);
            spans.push(Span::new(limit, done, count, shape));
            done += count;
        }
        (done == examples.len()).then_some(spans)
    };
    let (mut fails, mut fits) = (0, limit.bytes);
    while fits - fails > (fits / EVENNESS).max(1) {
        let bytes = fails.midpoint(fits);
        *(if cut(bytes).is_some() { &mut fits } else { &mut fails }) = bytes;
    }
    let spans = cut(fits).expect("the batches that they came from fit the whole limit");
    let ranked = |span: Span| (span.count > 1, span.peak, span);
    let mut costliest: BinaryHeap<_> = spans.into_iter().map(ranked).collect();
    while costliest.len() < pieces {
        let (.., span) = costliest.pop().expect("there is an example for each piece");
        let (start, count) = (span.start as usize, span.count as usize);
        for (start, count) in [(start, count / 2), (start + count / 2, count - count / 2)] {
            let shape = padded(Shape::default(), &examples[start..start + count]);
            costliest.push(ranked(Span::new(limit, start, count, shape)));
        }
    }
    costliest.into_sorted_vec().into_iter().map(|(.., span)| span)
}
