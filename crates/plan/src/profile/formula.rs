//! What a profile computes. Every part of it rises with its inputs, so the whole does.

use serde::{Deserialize, Serialize};

use super::blocks::{Blocks, allowance};
use super::{MAX_DIMS, Term};

/// A place in the list of values: 1, the batch size, the lengths, and then each node's.
pub(super) type Value = usize;
pub(super) const ONE: Value = 0;
pub(super) const BATCH: Value = 1;
pub(super) const LENGTHS: Value = 2;
pub(super) const INPUTS: usize = LENGTHS + MAX_DIMS;

/// Up to this many values are kept on the stack.
const FEW_VALUES: usize = 96;
const MOST_PARTS: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Node {
    /// `(of + offset) / stride`, rounded down, and at least 1.
    Floor {
        of: Value,
        offset: i32,
        stride: u32,
    },
    Product(Value, Value),
    Sum(Vec<Scaled>),
    Min([Scaled; 2]),
    Max([Scaled; 2]),
}

/// A number times a value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Scaled(pub f64, pub Value);

impl Scaled {
    pub fn at(self, values: &[f64]) -> f64 {
        self.0 * values[self.1]
    }
}

fn sum(terms: &[Scaled], values: &[f64]) -> f64 {
    terms.iter().map(|term| term.at(values)).sum()
}

impl Node {
    pub fn at(&self, values: &[f64]) -> f64 {
        match self {
            // The cast rounds down, and is quicker than `floor` without SSE 4.1.
            &Self::Floor { of, offset, stride } => {
                (((values[of] + f64::from(offset)) / f64::from(stride)) as i64).max(1) as f64
            }
            &Self::Product(left, right) => values[left] * values[right],
            Self::Sum(terms) => sum(terms, values),
            Self::Min([left, right]) => left.at(values).min(right.at(values)),
            Self::Max([left, right]) => left.at(values).max(right.at(values)),
        }
    }

    fn inputs(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Floor { of, .. } => vec![of],
            Self::Product(left, right) => vec![left, right],
            Self::Sum(terms) => terms.iter_mut().map(|term| &mut term.1).collect(),
            Self::Min([left, right]) | Self::Max([left, right]) => vec![&mut left.1, &mut right.1],
        }
    }
}

/// A point in the step that is the peak for some shapes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Moment {
    pub bytes: Vec<Scaled>,
    #[serde(default)]
    pub blocks: Vec<Blocks>,
}

impl Moment {
    pub fn at(&self, values: &[f64]) -> f64 {
        sum(&self.bytes, values) + allowance(&self.blocks, values)
    }

    fn terms(&mut self) -> impl Iterator<Item = &mut Scaled> {
        let blocks = self.blocks.iter_mut().flat_map(|each| [&mut each.count, &mut each.size]);
        self.bytes.iter_mut().chain(blocks)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Formula {
    /// Each length is first rounded up to a multiple of its step.
    pub steps: [u32; MAX_DIMS],
    pub nodes: Vec<Node>,
    pub moments: Vec<Moment>,
    /// The fullest moment is multiplied by this.
    pub margin: f64,
}

/// The first values.
pub(super) fn inputs(batch: u32, lengths: [u32; MAX_DIMS]) -> [f64; INPUTS] {
    let [first, second, third] = lengths.map(f64::from);
    [1.0, batch.into(), first, second, third]
}

impl Formula {
    pub fn of_terms(terms: &[Term]) -> Self {
        let mut nodes = Vec::new();
        let mut scaled = |term: &Term| {
            let powers = (BATCH..).zip([term.batch].into_iter().chain(term.lengths));
            let factors =
                powers.flat_map(|(input, power)| std::iter::repeat_n(input, power.into()));
            let product = factors.reduce(|left, right| {
                nodes.push(Node::Product(left, right));
                INPUTS + nodes.len() - 1
            });
            Scaled(term.bytes, product.unwrap_or(ONE))
        };
        let moment = Moment { bytes: terms.iter().map(&mut scaled).collect(), blocks: Vec::new() };
        Self { steps: [1; MAX_DIMS], nodes, moments: vec![moment], margin: 1.0 }
    }

    pub fn at(&self, batch: u32, lengths: &[u32]) -> f64 {
        self.most(batch, lengths, Moment::at) * self.margin
    }

    pub fn requested(&self, batch: u32, lengths: &[u32]) -> f64 {
        self.most(batch, lengths, |moment, values| sum(&moment.bytes, values)) * self.margin
    }

    pub fn largest_block(&self, batch: u32, lengths: &[u32]) -> f64 {
        self.most(batch, lengths, |moment, values| {
            moment.blocks.iter().map(|blocks| blocks.size.at(values)).fold(0.0, f64::max)
        })
    }

    /// The greatest `size` of any moment.
    fn most(&self, batch: u32, lengths: &[u32], size: impl Fn(&Moment, &[f64]) -> f64) -> f64 {
        let lengths = std::array::from_fn(|dim| match (lengths.get(dim), self.steps[dim]) {
            (None, _) => 0,
            (Some(&length), 1) => length,
            (Some(length), step) => length.checked_next_multiple_of(step).unwrap_or(u32::MAX),
        });
        let fullest = |values: &mut [f64]| {
            values[..INPUTS].copy_from_slice(&inputs(batch, lengths));
            for (place, node) in (INPUTS..).zip(&self.nodes) {
                values[place] = node.at(values);
            }
            self.moments.iter().map(|moment| size(moment, values)).fold(0.0, f64::max)
        };
        match INPUTS + self.nodes.len() {
            ..=FEW_VALUES => fullest(&mut [0.0; FEW_VALUES]),
            many => fullest(&mut vec![0.0; many]),
        }
    }

    /// With the moments of `other` too, as they are for one example, whatever the batch.
    pub fn or_single(mut self, mut other: Self) -> Self {
        let known = self.nodes.len();
        let renumber = |value: &mut Value| match *value {
            BATCH => *value = ONE,
            INPUTS.. => *value += known,
            _ => {}
        };
        other.nodes.iter_mut().flat_map(Node::inputs).for_each(renumber);
        other.moments.iter_mut().flat_map(Moment::terms).for_each(|term| renumber(&mut term.1));
        self.nodes.extend(other.nodes);
        self.moments.extend(other.moments);
        self
    }

    /// Without the nodes that no moment needs.
    pub fn trimmed(mut self) -> Self {
        let mut needed: Vec<_> = (0..INPUTS + self.nodes.len()).map(|at| at < INPUTS).collect();
        self.moments.iter_mut().flat_map(Moment::terms).for_each(|term| needed[term.1] = true);
        for (at, node) in self.nodes.iter_mut().enumerate().rev() {
            if needed[INPUTS + at] {
                node.inputs().into_iter().for_each(|input| needed[*input] = true);
            }
        }
        let mut kept = needed[INPUTS..].iter();
        self.nodes.retain(|_| kept.next() == Some(&true));
        let renumber =
            |value: &mut Value| *value = needed[..*value].iter().filter(|&&is| is).count();
        self.nodes.iter_mut().flat_map(Node::inputs).for_each(renumber);
        self.moments.iter_mut().flat_map(Moment::terms).for_each(|term| renumber(&mut term.1));
        self
    }

    /// Why it cannot be computed, or could fall as a shape grows.
    pub fn fault(&self) -> Option<&'static str> {
        let mut formula = self.clone();
        let mut terms: Vec<_> =
            formula.moments.iter_mut().flat_map(Moment::terms).map(|x| *x).collect();
        for (place, node) in (INPUTS..).zip(&mut formula.nodes) {
            match node {
                Node::Floor { stride: 0, .. } => return Some("a stride is 0"),
                Node::Sum(more) => terms.extend(more.iter()),
                Node::Min(more) | Node::Max(more) => terms.extend(more.iter()),
                _ => {}
            }
            if node.inputs().into_iter().any(|input| *input >= place) {
                return Some("a node uses a later one");
            }
        }
        if self.nodes.len() + self.moments.len() + terms.len() > MOST_PARTS {
            return Some("it has too many parts");
        }
        if terms.iter().any(|term| term.1 >= INPUTS + self.nodes.len()) {
            return Some("a term uses a node that is not there");
        }
        if !terms.iter().all(|term| term.0 >= 0.0 && term.0.is_finite()) {
            return Some("a term is negative or not a number");
        }
        if self.steps.contains(&0) || self.margin < 1.0 {
            return Some("a step or the margin is below 1");
        }
        // `max` would pass over a moment that is not a number.
        let mut values = inputs(u32::MAX, [u32::MAX; MAX_DIMS]).to_vec();
        self.nodes.iter().for_each(|node| values.push(node.at(&values)));
        let moments = self.moments.iter().map(|moment| moment.at(&values));
        if !moments.chain(values.iter().copied()).all(f64::is_finite) {
            return Some("its figures overflow");
        }
        (self.at(u32::MAX, &[u32::MAX; MAX_DIMS]) == 0.0).then_some("it needs no memory at all")
    }
}
