//! What PyTorch's CUDA allocator gives beyond what was asked for.
//!
//! It rounds each request up a little. Without expandable segments, it also hands out a large block
//! whole if at most 1 MiB would be left over. That depends on what is in its cache, so the allowance
//! is the usual waste, and a spread on top. Tensors of one size may all be unlucky together.

use serde::{Deserialize, Serialize};

use super::formula::Scaled;

pub(super) const GRAIN: f64 = 512.0;
/// Only a request above this can waste more than a grain, and no request wastes more than this.
pub(super) const SMALL: f64 = 1_048_576.0;
/// From this size on, a request gets a segment of its own, and may waste the most.
const LARGE: f64 = 10.0 * SMALL;
/// Below it, blocks share segments, and waste up to this share of their size between them.
const SHARE_IN_A_SEGMENT: f64 = 0.06;
/// The usual waste, as a share of the most.
const USUAL: f64 = 0.25;
/// What one tensor may add by chance. It is several times the standard deviation.
const SPREAD: f64 = 1.25 * SMALL;

/// Tensors of one size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Blocks {
    pub count: Scaled,
    pub size: Scaled,
}

/// The most that many tensors of this size waste each, beyond a grain.
pub(super) fn most_waste(size: f64) -> f64 {
    match size {
        ..=SMALL => 0.0,
        ..LARGE => size * SHARE_IN_A_SEGMENT,
        _ => SMALL,
    }
}

/// It rises with every count and size.
pub(super) fn allowance(blocks: &[Blocks], values: &[f64]) -> f64 {
    let (mut tensors, mut most, mut squares) = (0.0, 0.0, 0.0);
    for Blocks { count, size } in blocks {
        let (count, each) = (count.at(values), most_waste(size.at(values)));
        if each > 0.0 {
            tensors += count;
            most += count * each;
            // Each by itself, and each with the others of its size.
            let together = (count - 1.0).max(0.0) * ((1.0 - USUAL) * each).powi(2);
            squares += count * (SPREAD * SPREAD + together);
        }
    }
    (USUAL * most + squares.sqrt()).min(tensors * SMALL)
}
