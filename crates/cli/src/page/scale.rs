//! Axes: round ticks, and figures with their units.

use oomless_diagnose::Bytes;

const MOST_TICKS: f64 = 6.0;
const SIZES: [(f64, &str); 5] = [
    (1.0, " B"),
    (1024.0, " KiB"),
    (1_048_576.0, " MiB"),
    (1_073_741_824.0, " GiB"),
    (1_099_511_627_776.0, " TiB"),
];
const COUNTS: [(f64, &str); 4] = [(1.0, ""), (1e3, "k"), (1e6, "M"), (1e9, "G")];
const TIMES: [(f64, &str); 4] = [(1.0, " s"), (60.0, " min"), (3600.0, " h"), (86_400.0, " d")];

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Bytes,
    Count,
    Seconds,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        let whole = value as u64;
        match self {
            Self::Bytes => Bytes(whole).to_string(),
            Self::Count => count(whole),
            Self::Seconds => match whole {
                ..60 => format!("{value:.1} s"),
                60..3600 => format!("{} min {} s", whole / 60, whole % 60),
                _ => format!("{} h {} min", count(whole / 3600), whole / 60 % 60),
            },
        }
    }
}

/// With its thousands marked.
pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// An axis from zero.
#[derive(Clone, Copy)]
pub struct Scale {
    pub unit: Unit,
    top: f64,
}

impl Scale {
    pub fn new(unit: Unit, top: f64) -> Self {
        let least = if unit == Unit::Seconds { 0.1 } else { 1.0 };
        Self { unit, top: top.max(least).min(u64::MAX as f64) }
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub fn share(self, value: f64) -> f64 {
        (value / self.top).clamp(0.0, 1.0)
    }

    /// Each tick's share and label.
    pub fn ticks(self) -> impl Iterator<Item = (f64, String)> {
        let (units, least): (&[_], _) = match self.unit {
            Unit::Bytes => (&SIZES, 1.0),
            Unit::Count => (&COUNTS, 1.0),
            Unit::Seconds => (&TIMES, 3.0),
        };
        let (size, name) =
            *units.iter().rfind(|(size, _)| size * least <= self.top).unwrap_or(&units[0]);
        let rough = self.top / size / MOST_TICKS;
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|each| each * power >= rough).unwrap_or(10.0);
        let is_whole = self.unit != Unit::Seconds && size == 1.0;
        let step = (step * power).max(if is_whole { 1.0 } else { 0.0 });
        (0..=(self.top / size / step) as u32).map(move |index| {
            let value = (f64::from(index) * step * 1e3).round() / 1e3;
            let label = if index == 0 { "0".into() } else { format!("{value}{name}") };
            (self.share(value * size), label)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(unit: Unit, top: f64) -> String {
        Scale::new(unit, top).ticks().map(|tick| tick.1).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn ticks_are_round_in_the_unit_that_they_show() {
        assert_eq!(labels(Unit::Bytes, 2.3e9), "0, 0.5 GiB, 1 GiB, 1.5 GiB, 2 GiB");
        assert_eq!(labels(Unit::Count, 2.0), "0, 1, 2");
        assert_eq!(labels(Unit::Count, 750_000.0), "0, 200k, 400k, 600k");
        assert_eq!(labels(Unit::Seconds, 4000.0), "0, 20 min, 40 min, 60 min");
        assert_eq!(labels(Unit::Count, f64::NAN), "0, 1");
        assert!(labels(Unit::Seconds, f64::INFINITY).len() < 200);
    }
}
