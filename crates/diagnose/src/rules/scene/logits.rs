//! The request is a score for every word of the vocabulary at every token.

use super::{Account, Scene, too_big};
use crate::{Bytes, Finding, Pattern, Phase};

const SMALLEST_VOCABULARY: u64 = 8000;
/// The embedding, the head and perhaps a decoder's. A layer's weight is there in every layer.
const MOST_ALIKE: u64 = 3;
/// The logits, their log-softmax and the gradient of each are there at once.
const COPIES: f64 = 3.0;
/// Copies that take less of the card are not the cause.
const LARGE: f64 = 0.2;
/// The allocator rounds a large request up to this.
const ROUNDING: Bytes = Bytes::mib(2);

pub(super) fn logits(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let refusal = scene.refusal;
    let (tokens, words, evidence) = vocabularies(scene).find_map(|words| {
        let asked = token_counts(scene).find_map(|tokens| {
            let size = |each: u64| Bytes(tokens.saturating_mul(words).saturating_mul(each));
            let is_it =
                |each: &u64| (size(*each)..=size(*each) + ROUNDING).contains(&refusal.requested);
            let each = [4, 2].into_iter().find(is_it)?;
            Some((
                tokens,
                words,
                format!(
                    "That request is the logits: {tokens} tokens x {words} words x {each} bytes."
                ),
            ))
        });
        asked.or_else(|| {
            let mut held = refusal.shapes.iter().filter_map(|shape| shape.split_last());
            let (_, rows) = held.find(|(last, _)| **last == words)?;
            let tokens = rows.iter().fold(1, |all: u64, &size| all.saturating_mul(size));
            matches!(scene.phase, Phase::Loss | Phase::Backward).then(|| {
                (tokens, words, format!("The logits are {tokens} tokens x {words} words."))
            })
        })
    })?;
    let in_floats = Bytes(tokens.saturating_mul(words).saturating_mul(4));
    let all = in_floats * COPIES;
    if all.of(scene.usable()) < LARGE || too_big::fixed_need(scene) > scene.usable() {
        return None;
    }
    // Each chunk's copies get a tenth of what the model leaves.
    let room = (scene.usable() - too_big::fixed_need(scene)) * 0.1;
    let chunk = 1 << ((tokens as f64 * room.of(all).min(0.25)) as u64).max(1).ilog2();
    let finding = finding
        .pattern(Pattern::LargeLogits)
        .figure("tokens", tokens)
        .figure("vocabulary", words)
        .because(evidence)
        .because(format!("A loss and its backward pass hold about three copies, {all} in float32."))
        .fix(format!(
            "compute the head and the loss over chunks of {chunk} tokens, each under torch.utils.checkpoint, or use a fused linear cross-entropy: saves about {}",
            all * (1.0 - chunk as f64 / tokens as f64)
        ))
        .fix_if(too_big::smaller_batch(scene, all).map(|batch| format!("or try {batch}")));
    Some(Account { finding, excess: all })
}

/// The heights of weights that no other weight takes as its input, as a hidden layer's would be.
fn vocabularies<'a>(scene: &Scene<'a>) -> impl Iterator<Item = u64> + use<'a> {
    let matrices = &scene.refusal.matrices;
    let heads = matrices.iter().filter(move |&&[rows, columns, count]| {
        rows >= SMALLEST_VOCABULARY.max(columns.saturating_mul(3))
            && count <= MOST_ALIKE
            && matrices.iter().all(|other| other[1] != rows)
    });
    heads.map(|matrix| matrix[0])
}

/// How many tokens the job's tensors could have, with and without a shift by one.
fn token_counts<'a>(scene: &Scene<'a>) -> impl Iterator<Item = u64> + use<'a> {
    let batches = scene.process.batches.recent.iter().rev().take(2);
    let shapes = batches.flat_map(|batch| &batch.shapes).chain(&scene.refusal.shapes);
    shapes.flat_map(|shape| {
        let products = shape.iter().scan(1, |before: &mut u64, &size| {
            let both = [size, size.saturating_sub(1)].map(|size| before.saturating_mul(size));
            *before = both[0];
            Some(both)
        });
        products.flatten()
    })
}
