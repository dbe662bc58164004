//! Fits what is no product of axes, such as a workspace, as a sum that covers every probe.

use super::super::formula::{BATCH, LENGTHS, Node, ONE, Scaled, Value};
use super::table::{Series, Table, include};

const MOST_TERMS: usize = 8;
/// How many candidates for the next term are really fitted.
const MOST_TRIED: usize = 8;
/// A term is taken only if it leaves no more than this share of the squared error.
const WORTH_A_TERM: f64 = 0.85;
/// Errors count in proportion to the size, down to this share of the largest.
const LEAST_WEIGHED: f64 = 1.0 / 32.0;
const NEGLIGIBLE: f64 = 1e-12;

/// The terms that sums are made of. The likeliest come first, and win ties.
pub(super) struct Terms(Vec<Value>);

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// The weights of `columns` that come closest to `target`, by Gram-Schmidt, and the
/// orthonormal basis that it made of them.
fn least_squares(columns: &[&[f64]], target: &[f64]) -> Option<(Vec<f64>, Vec<Vec<f64>>)> {
    let (mut basis, mut triangle) = (Vec::<Vec<f64>>::new(), Vec::new());
    for column in columns {
        let (mut rest, mut shares) = (column.to_vec(), Vec::new());
        for unit in &basis {
            let share = dot(unit, &rest);
            rest.iter_mut().zip(unit).for_each(|(rest, unit)| *rest -= share * unit);
            shares.push(share);
        }
        let length = Some(dot(&rest, &rest)).filter(|&square| square > NEGLIGIBLE)?.sqrt();
        shares.push(length);
        triangle.push(shares);
        basis.push(rest.iter().map(|part| part / length).collect());
    }
    let mut weights = vec![0.0; columns.len()];
    for at in (0..columns.len()).rev() {
        let later: f64 =
            (at + 1..columns.len()).map(|next| triangle[next][at] * weights[next]).sum();
        weights[at] = (dot(&basis[at], target) - later) / triangle[at][at];
    }
    Some((weights, basis))
}

/// Some columns, their weights, which are all positive, and what they leave of the target.
struct Fit {
    chosen: Vec<usize>,
    weights: Vec<f64>,
    rest: Vec<f64>,
    basis: Vec<Vec<f64>>,
}

impl Fit {
    fn error(&self) -> f64 {
        dot(&self.rest, &self.rest)
    }

    fn of(mut chosen: Vec<usize>, columns: &[Vec<f64>], target: &[f64]) -> Option<Self> {
        loop {
            let some: Vec<_> = chosen.iter().map(|&at| &columns[at][..]).collect();
            let (weights, basis) = least_squares(&some, target)?;
            let least = (0..chosen.len()).min_by(|&a, &b| weights[a].total_cmp(&weights[b]));
            if let Some(least) = least.filter(|&least| weights[least] <= NEGLIGIBLE) {
                chosen.remove(least);
                continue;
            }
            let fitted =
                |row: usize| some.iter().zip(&weights).map(|(x, w)| x[row] * w).sum::<f64>();
            let rest = (0..target.len()).map(|row| target[row] - fitted(row)).collect();
            return Some(Self { chosen, weights, rest, basis });
        }
    }

    /// With the one more column that helps most.
    fn extended(&self, columns: &[Vec<f64>], target: &[f64]) -> Option<Self> {
        // What each would take off the error, if weights could be negative.
        let promise = |(at, column): (usize, &Vec<f64>)| {
            let along = Some(dot(column, &self.rest)).filter(|&along| along > NEGLIGIBLE)?;
            let known: f64 = self.basis.iter().map(|unit| dot(unit, column).powi(2)).sum();
            // Rounded, so that equals tie.
            (1.0 - known > NEGLIGIBLE).then(|| (at, (along * along / (1.0 - known)) as f32))
        };
        let mut promising: Vec<_> = columns.iter().enumerate().filter_map(promise).collect();
        promising.sort_by(|one, other| other.1.total_cmp(&one.1));
        let with = |(at, _)| Self::of([&self.chosen[..], &[at]].concat(), columns, target);
        let better = |best: Self, other: Self| {
            if other.error() < best.error() - NEGLIGIBLE { other } else { best }
        };
        promising.into_iter().take(MOST_TRIED).filter_map(with).reduce(better)
    }
}

impl Terms {
    /// Polynomials of the second degree in the lengths, and the `products` that tensors have.
    pub fn new(table: &mut Table, dims: usize, products: &[Value], has_loop: bool) -> Self {
        let mut lengths: Vec<_> = (LENGTHS..LENGTHS + dims).collect();
        // With these, positive weights can give a length less a constant.
        for of in lengths.clone() {
            let shortest = table.column(of).fold(f64::MAX, f64::min);
            lengths.push(table.add(Node::Floor { of, offset: 1 - shortest as i32, stride: 1 }));
        }
        let mut shapes = lengths.clone();
        for some in lengths.chunks(dims) {
            for (at, &length) in some.iter().enumerate() {
                some[at..].iter().for_each(|&other| shapes.push(table.product(length, other)));
            }
        }
        for &product in products {
            if table.power_of_batch(product) == 0 {
                include(&mut shapes, product);
                // A loop over one length keeps tensors that have another.
                for &length in lengths[dims..].iter().filter(|_| has_loop) {
                    include(&mut shapes, table.product(product, length));
                }
            }
        }
        let mut terms: Vec<_> = shapes.iter().map(|&shape| table.product(BATCH, shape)).collect();
        terms.extend(shapes);
        Self(terms)
    }

    pub fn fit(&self, table: &Table, series: &Series) -> Vec<Scaled> {
        let largest = series.iter().map(|&(_, size)| size).max().unwrap_or(0) as f64;
        if largest == 0.0 {
            return Vec::new();
        }
        let unit = |size: u64| (size as f64).max(largest * LEAST_WEIGHED);
        let target: Vec<_> = series.iter().map(|&(_, size)| size as f64 / unit(size)).collect();
        let column = |&term: &Value| {
            let column: Vec<_> =
                series.iter().map(|&(probe, size)| table.at(probe, term) / unit(size)).collect();
            let length = dot(&column, &column).sqrt();
            (column.iter().map(|part| part / length).collect::<Vec<_>>(), length)
        };
        let (columns, lengths): (Vec<_>, Vec<_>) = self.0.iter().map(column).unzip();

        let most = (series.len() / 3).clamp(1, MOST_TERMS);
        let mut fit = Fit {
            chosen: Vec::new(),
            weights: Vec::new(),
            rest: target.clone(),
            basis: Vec::new(),
        };
        while let Some(next) = fit.extended(&columns, &target) {
            let is_better = fit.chosen.is_empty() || next.error() < fit.error() * WORTH_A_TERM;
            if next.chosen.len() > most || !is_better {
                break;
            }
            fit = next;
        }
        let term = |(&at, weight): (&usize, &f64)| Scaled(weight / lengths[at], self.0[at]);
        let mut terms: Vec<_> = fit.chosen.iter().zip(&fit.weights).map(term).collect();

        // Raise it over every probe, and by its usual error again for the shapes in between.
        let fitted = |terms: &[Scaled], probe| {
            terms.iter().map(|term| term.0 * table.at(probe, term.1)).sum::<f64>()
        };
        let worst = fit.rest.iter().fold(0.0, |worst: f64, &rest| worst.max(rest));
        let usual = (fit.error() / series.len() as f64).sqrt();
        terms.iter_mut().for_each(|term| term.0 *= 1.0 + worst + usual);
        let short = series.iter().map(|&(probe, size)| size as f64 - fitted(&terms, probe));
        terms.extend(
            short.reduce(f64::max).filter(|&short| short > 0.0).map(|short| Scaled(short, ONE)),
        );
        terms
    }
}
