//! A size in bytes, parsed and printed in one place.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Mul, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const UNITS: [&str; 7] = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Arithmetic saturates, since figures come from logs and may be garbage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// Reads a size as an error message prints it. There "GB" means 2^30 bytes too.
    pub fn from_message(text: &str) -> Option<Self> {
        let (number, unit) = split_unit(text);
        let number: f64 = number.replace(',', "").parse().ok()?;
        Some(Self((number * scale(unit)?).round() as u64))
    }

    /// This size as a share of `whole`.
    pub fn of(self, whole: Self) -> f64 {
        self.0 as f64 / whole.0.max(1) as f64
    }
}

fn split_unit(text: &str) -> (&str, &str) {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim(), unit)
}

/// The bytes in one `unit`, going by its first letter.
fn scale(unit: &str) -> Option<f64> {
    let letter = unit.chars().next().unwrap_or('b').to_ascii_lowercase();
    Some(1024f64.powi("bkmgtpe".find(letter)? as i32))
}

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a size: write one such as 24GiB, 11.5GB or 8192MiB, or a number of bytes")]
pub struct SizeError(String);

/// Reads a size as a user types it. G and GB mean GiB, since memory is sold that way.
impl FromStr for Bytes {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let lowercase = text.trim().to_ascii_lowercase();
        let (number, unit) = split_unit(&lowercase);
        let in_bytes = matches!(unit, "" | "b" | "byte" | "bytes");
        let prefixed = !unit.starts_with('b') && matches!(unit.get(1..), Some("" | "b" | "ib"));
        // No comma: "1,5GB" is one and a half to some and fifteen to `from_message`.
        let plain = number.chars().all(|c| c.is_ascii_digit() || (c == '.' && !in_bytes));
        Self::from_message(&lowercase)
            .filter(|size| plain && (in_bytes || prefixed) && size.0 < u64::MAX)
            .ok_or_else(|| SizeError(text.into()))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10) as usize;
        let value = self.0 as f64 / 1024f64.powi(power as i32);
        let decimals = usize::from(power > 0 && value < if power > 2 { 100.0 } else { 10.0 });
        write!(f, "{value:.decimals$} {}", UNITS[power])
    }
}

impl Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<f64> for Bytes {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor) as u64)
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self(0), Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::Bytes;

    #[test]
    fn sizes_read_as_messages_print_them() {
        assert_eq!(Bytes::from_message("7.20 GiB"), Some(Bytes(7_730_941_133)));
        assert_eq!(Bytes::from_message("1,024bytes"), Some(Bytes(1024)));
        assert_eq!(Bytes::from_message("2gb"), Some(Bytes::mib(2048)));
        assert_eq!(Bytes::from_message("3 apples"), None);
    }

    #[test]
    fn sizes_read_as_users_type_them() {
        for text in ["24GiB", "24 GB", "24g", " 24.0gb ", "24576MiB", "25769803776", "25769803776B"]
        {
            assert_eq!(text.parse(), Ok(Bytes::mib(24 << 10)), "{text}");
        }
        assert_eq!("11.5gb".parse(), Ok(Bytes::mib(11_776)));
    }

    #[test]
    fn a_mistyped_size_is_refused_with_an_example() {
        let numbers = ["", "GiB", "-1GiB", "NaN", "inf", "1e9", "1,5GB", "1.2.3G", "11.5", "99EiB"];
        for text in numbers.into_iter().chain(["3 goats", "2GiB2", "2bb", "2é", "2Gé"]) {
            let error = text.parse::<Bytes>().unwrap_err().to_string();
            assert!(error.contains(text) && error.contains("24GiB"), "{error}");
        }
    }

    #[test]
    fn sizes_print_with_the_digits_that_matter() {
        let printed = [0, 4 << 20, 423 << 20, 80 << 30, u64::MAX].map(|n| Bytes(n).to_string());
        assert_eq!(printed, ["0 bytes", "4.0 MiB", "423 MiB", "80.0 GiB", "16.0 EiB"]);
    }
}
