//! Examples' lengths: one column for each of a profile's dimensions.

use super::PackError;
use super::random::Random;
use crate::profile::Profile;

/// A product such as 0.07 × 100 comes out this little above the whole number that it means.
const FLOAT_ERROR: f64 = 1e-6;

/// `value`, rounded up, unless it is negative, infinite or NaN.
pub fn whole_length(value: f64) -> Option<u32> {
    (0.0..f64::INFINITY).contains(&value).then(|| (value - FLOAT_ERROR).ceil() as u32)
}

pub fn check_columns(profile: &Profile, columns: &[Vec<u32>]) -> Result<(), PackError> {
    let invalid = |message: String| Err(PackError::Invalid(message));
    let dims = profile.dims();
    if columns.len() != dims.len() {
        let (given, needed) = (columns.len(), dims.len());
        return invalid(format!("there are {given} lengths, and the profile has {needed}"));
    }
    let count = columns[0].len();
    if let Some((column, dim)) = columns.iter().zip(dims).find(|(c, _)| c.len() != count) {
        let (first, other, others) = (&dims[0].name, &dim.name, column.len());
        return invalid(format!(
            "{first:?} has {count} lengths and {other:?} has {others}: give one for each example"
        ));
    }
    if u32::try_from(count).is_err() {
        return invalid(format!("there are {count} examples, and the most is {}", u32::MAX));
    }
    Ok(())
}

/// A number that changes with any length, and with their order.
pub fn fingerprint(columns: &[Vec<u32>]) -> u64 {
    let of_column = |(dim, column): (usize, &Vec<u32>)| {
        let random = Random::new(&[dim as u64]);
        let mixed = (0..).zip(column).map(|(at, &length)| random.at(at << 32 | u64::from(length)));
        mixed.fold(0, u64::wrapping_add)
    };
    columns.iter().enumerate().map(of_column).fold(0, u64::wrapping_add)
}
