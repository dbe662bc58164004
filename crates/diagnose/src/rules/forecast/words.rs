//! A forecast in words, with no more digits than it deserves.

use super::Forecast;
use super::gauges::Gauge;

impl Forecast<'_> {
    pub(super) fn line(&self) -> String {
        let its = if self.gauge.is_count() { "their" } else { "its" };
        let near = if self.is_by_time() { String::new() } else { format!(" {},", self.near()) };
        let (name, time) = (self.gauge.name, duration(self.course.seconds_left()));
        let forecast = format!("{name} will reach {its} limit{near} in about {time}");
        format!("{forecast} ({}){}", self.pace(), self.suspect().unwrap_or_default())
    }

    pub(super) fn in_hindsight(&self) -> String {
        format!(
            "Its use was still rising, {}. It would have got there {}.",
            self.pace(),
            self.near()
        )
    }

    fn near(&self) -> String {
        format!("near {} {}", self.course.axis.unit, rounded(self.course.end(), self.course.left))
    }

    fn pace(&self) -> String {
        let Self { gauge, course, .. } = self;
        let limit =
            if gauge.is_count() { gauge.limit.to_string() } else { gauge.show(gauge.limit as f64) };
        format!("{} more a {}, towards {limit}", gauge.show(course.rate), course.axis.unit)
    }

    fn suspect(&self) -> Option<String> {
        let holder = self.holder?;
        let Some(place) = &holder.location else {
            return Some(format!(". Suspect `{}`", holder.name));
        };
        let file = place.file.rsplit('/').next()?;
        let code = place.code.as_deref().unwrap_or(&holder.name);
        Some(format!(". Suspect {file}:{}: {code}", place.line))
    }
}

pub(super) fn withdrawal(gauge: &Gauge) -> String {
    let has = if gauge.is_count() { "have" } else { "has" };
    format!("{} {has} stopped rising, so that forecast is withdrawn", gauge.name)
}

/// To the second digit of `left`, with commas.
fn rounded(number: f64, left: f64) -> String {
    let unit = 10_f64.powf((left.log10().floor() - 1.0).max(0.0));
    let mut text = format!("{:.0}", (number / unit).round() * unit);
    for at in (1..=text.len().saturating_sub(3)).rev().step_by(3) {
        text.insert(at, ',');
    }
    text
}

fn duration(seconds: f64) -> String {
    let units = [(86_400.0, "day"), (3600.0, "hour"), (60.0, "minute")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= length * 2.0).unwrap_or((1.0, "second"));
    let count = (seconds / length).round().max(1.0);
    format!("{count} {unit}{}", if count > 1.0 { "s" } else { "" })
}
