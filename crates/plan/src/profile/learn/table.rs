//! The nodes found so far, with their values at each probe.

use super::super::formula::{BATCH, INPUTS, Node, ONE, Value, inputs};
use super::Shape;

/// A size or a count at some of the probes, by the probe's number.
pub(super) type Series = Vec<(usize, u64)>;

pub(super) struct Table {
    pub nodes: Vec<Node>,
    /// For each probe, every value.
    rows: Vec<Vec<f64>>,
    /// The power of the batch size in each value.
    powers: Vec<u8>,
}

impl Table {
    pub fn new(shapes: &[Shape]) -> Self {
        let rows = shapes.iter().map(|shape| inputs(shape.batch, shape.lengths).to_vec()).collect();
        let powers = (0..INPUTS).map(|value| u8::from(value == BATCH)).collect();
        Self { nodes: Vec::new(), rows, powers }
    }

    pub fn at(&self, probe: usize, value: Value) -> f64 {
        self.rows[probe][value]
    }

    pub fn column(&self, value: Value) -> impl Iterator<Item = f64> {
        self.rows.iter().map(move |row| row[value])
    }

    pub fn power_of_batch(&self, value: Value) -> u8 {
        self.powers[value]
    }

    pub fn add(&mut self, node: Node) -> Value {
        if let Some(known) = self.nodes.iter().position(|known| *known == node) {
            return INPUTS + known;
        }
        self.rows.iter_mut().for_each(|row| row.push(node.at(row)));
        self.powers.push(match &node {
            Node::Floor { of, .. } => self.powers[*of],
            Node::Product(left, right) => self.powers[*left] + self.powers[*right],
            Node::Sum(terms) => terms.iter().map(|term| self.powers[term.1]).max().unwrap_or(0),
            Node::Min([left, right]) | Node::Max([left, right]) => {
                self.powers[left.1].max(self.powers[right.1])
            }
        });
        self.nodes.push(node);
        self.powers.len() - 1
    }

    pub fn product(&mut self, left: Value, right: Value) -> Value {
        match (left.min(right), left.max(right)) {
            (ONE, other) => other,
            (left, right) => self.add(Node::Product(left, right)),
        }
    }

    /// Every value at any shape.
    pub fn values(&self, shape: Shape) -> Vec<f64> {
        let mut values = inputs(shape.batch, shape.lengths).to_vec();
        self.nodes.iter().for_each(|node| values.push(node.at(&values)));
        values
    }
}

/// Adds it to the end, unless it is there.
pub(super) fn include(values: &mut Vec<Value>, value: Value) {
    if !values.contains(&value) {
        values.push(value);
    }
}
