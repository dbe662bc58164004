//! Chooses the shapes to run. They are spread evenly, and are the same every time.

use super::super::MAX_DIMS;

/// Multiples of these, less their whole parts, fill a cube evenly.
const SPREAD: [f64; MAX_DIMS] = [0.618_033_988_75, 0.414_213_562_37, 0.302_775_637_73];
/// Probes have lengths from this share of the largest.
const SHORT: f64 = 0.1;
const SHORTEST_CHECK: f64 = 1.0 / 64.0;
/// Tensors with an axis of 1 take other paths, and those of 2 or 3 can be mistaken for others.
const LEAST_LENGTH: u32 = 4;
/// The batch sizes of probes, for the longest lengths first.
const BATCHES: [u32; 4] = [2, 3, 5, 7];
/// These probes have round lengths, and round lengths less 1. That is where strides round up or down,
/// and where kernels skip padding.
const ROUND_PROBES: [usize; 2] = [5, 7];
const SHRINK: f64 = 0.6;
const SAMPLES: usize = 400;
const LARGEST_SAMPLED_BATCH: f64 = 2_048.0;
/// What is tried, in turn, if the model refuses a length: the multiple, and the shortest share.
const CONCESSIONS: [(u32, f64); 5] = [(1, 0.25), (8, 0.1), (16, 0.1), (32, 0.1), (64, 0.25)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub batch: u32,
    /// 0 for the dimensions that the profile lacks.
    pub lengths: [u32; MAX_DIMS],
}

/// The lengths that a model takes in one dimension: the multiples of `step` between two.
#[derive(Clone, Debug)]
pub struct Lengths {
    pub name: String,
    pub smallest: u32,
    pub largest: u32,
    pub step: u32,
}

pub(super) struct Shapes {
    dims: Vec<Lengths>,
    /// The dimension that is a padded total of the other two.
    total: Option<usize>,
    /// The share of the largest lengths that probes go up to. It shrinks when one does not fit.
    reach: f64,
    concessions: usize,
}

fn spread(number: usize, dim: usize) -> f64 {
    (0.5 + number as f64 * SPREAD[dim]).fract()
}

impl Shapes {
    pub fn new(dims: Vec<Lengths>) -> Self {
        let is_total = |&at: &usize| {
            let [total, one, other] = [0, 1, 2].map(|next| &dims[(at + next) % MAX_DIMS]);
            let is_between = total.largest > one.largest.max(other.largest)
                && total.largest <= one.largest + other.largest;
            is_between || total.name.contains("total")
        };
        let total = (0..MAX_DIMS).filter(|_| dims.len() == MAX_DIMS).find(is_total);
        Self { dims, total, reach: 1.0, concessions: 0 }
    }

    fn concession(&self) -> (u32, f64) {
        self.concessions.checked_sub(1).map_or((1, 0.0), |last| CONCESSIONS[last])
    }

    /// Returns whether there was another concession to make.
    pub fn concede(&mut self) -> bool {
        let can = self.concessions < CONCESSIONS.len();
        self.concessions += usize::from(can);
        can
    }

    /// Returns whether probes can get any smaller.
    pub fn shrink(&mut self) -> bool {
        let longest = self.at(1, [self.reach; MAX_DIMS]);
        self.reach *= SHRINK;
        longest != self.at(1, [self.reach; MAX_DIMS])
    }

    pub fn steps(&self) -> [u32; MAX_DIMS] {
        std::array::from_fn(|dim| {
            let Some(dim) = self.dims.get(dim) else { return 1 };
            // A dimension too short to have several such multiples is not the one that wants them.
            let wanted =
                Some(self.concession().0).filter(|wanted| dim.largest / wanted >= LEAST_LENGTH);
            wanted.filter(|wanted| wanted.is_multiple_of(dim.step)).unwrap_or(dim.step)
        })
    }

    /// The nearest length that the model takes.
    fn allowed(&self, dim: usize, length: f64) -> u32 {
        let (Lengths { smallest, largest, .. }, step) = (&self.dims[dim], self.steps()[dim]);
        let least = (f64::from(*largest) * self.concession().1) as u32;
        let least = least.max(*smallest).max(LEAST_LENGTH.min(largest.div_ceil(LEAST_LENGTH)));
        let length = (length.round() as u32).max(least).next_multiple_of(step);
        length.min(largest / step * step)
    }

    /// The shortest and longest that the total can be, beside the other two lengths.
    fn bounds(&self, total: usize, lengths: [u32; MAX_DIMS]) -> (u32, u32) {
        let parts = [1, 2].map(|next| (total + next) % MAX_DIMS);
        let largest = self.dims[total].largest;
        // A part that can be longer than the total is in finer units, such as samples.
        let is_alike = |&&part: &&usize| self.dims[part].largest <= largest;
        let least = parts.iter().filter(is_alike).map(|&part| lengths[part]).max().unwrap_or(1);
        (least, (lengths[parts[0]] + lengths[parts[1]]).min(largest))
    }

    /// With each length at this share of its largest.
    fn at(&self, batch: u32, shares: [f64; MAX_DIMS]) -> Shape {
        let length = |dim: usize| {
            self.dims
                .get(dim)
                .map_or(0, |each| self.allowed(dim, f64::from(each.largest) * shares[dim]))
        };
        let mut lengths = std::array::from_fn(length);
        if let Some(total) = self.total {
            let (least, most) = self.bounds(total, lengths);
            let between = f64::from(least) + (f64::from(most) - f64::from(least)) * shares[total];
            lengths[total] = self.allowed(total, between);
        }
        Shape { batch, lengths }
    }

    pub fn warm_up(&self) -> Shape {
        self.at(BATCHES[0], [SHORT * self.reach; MAX_DIMS])
    }

    /// The longer its lengths, the smaller its batch.
    pub fn probe(&self, number: usize) -> Shape {
        let shares: [_; MAX_DIMS] = std::array::from_fn(|dim| spread(number, dim).powf(1.5));
        let longest =
            shares[..self.dims.len()].iter().fold(0.0, |most: f64, &share| most.max(share));
        let choices = (BATCHES.len() as f64 * (1.3 - longest) * self.reach).ceil() as usize;
        let batch = BATCHES[number % choices.clamp(2, BATCHES.len())];
        let mut shape =
            self.at(batch, shares.map(|share| (SHORT + (1.0 - SHORT) * share) * self.reach));
        if let Some(less) = ROUND_PROBES.iter().position(|&round| round == number) {
            for (dim, length) in shape.lengths.iter_mut().enumerate().take(self.dims.len()) {
                let unit = 1 << (*length / 2).max(1).ilog2();
                *length = self.allowed(dim, f64::from((*length / unit * unit) - less as u32));
            }
            if let Some(total) = self.total {
                let (least, most) = self.bounds(total, shape.lengths);
                shape.lengths[total] =
                    self.allowed(total, shape.lengths[total].max(least).min(most).into());
            }
        }
        shape
    }

    pub fn longest(&self, batch: u32) -> Shape {
        self.at(batch, [1.0; MAX_DIMS])
    }

    pub fn middling(&self, batch: u32) -> Shape {
        self.at(batch, [0.37, 0.29, 0.43].map(|share| share * self.reach))
    }

    pub fn shortest(&self) -> Shape {
        self.at(BATCHES[1], [SHORTEST_CHECK; MAX_DIMS])
    }

    /// Shapes of every size, with the corners among them, which are never run.
    pub fn samples(&self) -> Vec<Shape> {
        let sample = |number: usize| {
            let length = |dim: usize| {
                let Some(each) = self.dims.get(dim) else { return 0 };
                let share = (1.2 * spread(number, dim) - 0.1).clamp(0.0, 1.0).powi(2);
                ((f64::from(each.largest) * share) as u32)
                    .max(each.smallest)
                    .next_multiple_of(self.steps()[dim])
            };
            let batch = LARGEST_SAMPLED_BATCH.powf(number as f64 / SAMPLES as f64) as u32;
            Shape { batch, lengths: std::array::from_fn(length) }
        };
        (0..=SAMPLES).map(sample).collect()
    }
}
