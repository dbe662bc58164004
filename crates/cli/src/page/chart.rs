//! Draws figures through a run as SVG. Only the curves stretch with the page, so text stays legible.

use std::collections::BTreeMap;

use maud::{Markup, html};
use oomless_diagnose::record::Point;

use super::percent;
use super::scale::{Scale, Unit, count};

/// Curves are drawn in a square with sides this long.
const SIDE: f64 = 1000.0;
const HEADROOM: f64 = 1.1;
/// A limit further above the data than this would flatten them, so only the legend gives it.
const FARTHEST_LIMIT: f64 = 5.0;
/// Labels of marks are at least this share of the width apart.
const LABEL_ROOM: f64 = 0.22;

#[derive(Clone, Copy, PartialEq)]
pub enum Along {
    Steps,
    Time,
}

impl Along {
    fn of(self, step: u64, seconds: f64) -> f64 {
        if self == Self::Steps { step as f64 } else { seconds }
    }
}

#[derive(Clone, Copy)]
pub struct Spot {
    pub step: u64,
    pub seconds: f64,
    pub value: u64,
}

/// How a curve looks. Each is a class in style.css.
#[derive(Clone, Copy, PartialEq)]
pub enum Look {
    Peak,
    /// The one look that keeps the lowest of the spots that share a column.
    Floor,
    Around,
    Second,
    Other,
}

impl Look {
    fn class(self) -> &'static str {
        ["peak", "floor", "around", "second", "other"][self as usize]
    }
}

pub struct Curve {
    pub name: String,
    pub look: Look,
    /// It breaks between these, as between attempts.
    pub pieces: Vec<Vec<Spot>>,
}

impl Curve {
    pub fn new<'a>(
        name: &str,
        look: Look,
        pieces: impl IntoIterator<Item = &'a Vec<Point>>,
        value: impl Fn(&Point) -> Option<u64>,
    ) -> Self {
        let spot =
            |it: &Point| Some(Spot { step: it.step, seconds: it.seconds, value: value(it)? });
        let pieces = pieces.into_iter().map(|points| points.iter().filter_map(spot).collect());
        Self { name: name.into(), look, pieces: pieces.collect() }
    }

    fn spots(&self) -> impl Iterator<Item = &Spot> {
        self.pieces.iter().flatten()
    }

    /// The most extreme spot in each of so many columns, so that none of its spikes is lost.
    fn columns<'a>(
        &self,
        spots: impl IntoIterator<Item = &'a Spot>,
        share: impl Fn(&Spot) -> f64,
        columns: u32,
    ) -> BTreeMap<u32, Spot> {
        let mut best = BTreeMap::new();
        for spot in spots {
            let column = ((share(spot) * f64::from(columns)) as u32).min(columns - 1);
            let known: &mut Spot = best.entry(column).or_insert(*spot);
            if (spot.value < known.value) == (self.look == Look::Floor) {
                *known = *spot;
            }
        }
        best
    }
}

/// Something that happened at one moment.
#[derive(Clone)]
pub struct Mark {
    pub step: u64,
    pub seconds: f64,
    pub class: &'static str,
    pub label: String,
}

pub struct Chart {
    pub unit: Unit,
    /// The first is the one that matters most.
    pub curves: Vec<Curve>,
    pub limit: Option<(String, u64)>,
    /// The one that matters most comes first.
    pub marks: Vec<Mark>,
    /// The run's last step and second.
    pub end: (u64, f64),
    /// How many columns the curves have.
    pub detail: u32,
}

/// The axis for values up to `most`, and the limit if it is on that axis.
pub fn up_to(unit: Unit, most: u64, limit: Option<u64>) -> (Scale, Option<u64>) {
    let limit = limit.filter(|&limit| limit as f64 <= most as f64 * FARTHEST_LIMIT);
    (Scale::new(unit, most.max(limit.unwrap_or(0)) as f64 * HEADROOM), limit)
}

/// Axes, a grid and a limit, around a drawing and under what can be pointed at.
pub fn frame(
    (x, caption): (Scale, &str),
    (y, limit): (Scale, Option<u64>),
    drawing: Markup,
    targets: Markup,
) -> Markup {
    html! {
        figure {
            div.plot {
                svg role="img" aria-label=(caption) {
                    @for (share, label) in y.ticks() {
                        @let at = percent(1.0 - share);
                        line.grid x2="100%" y1=(at) y2=(at) {}
                        text.y x="-8" y=(at) { (label) }
                    }
                    @for (share, label) in x.ticks() {
                        text.x x=(percent(share)) y="100%" dy="18" { (label) }
                    }
                    (drawing)
                    @if let Some(limit) = limit {
                        @let at = percent(1.0 - y.share(limit as f64));
                        line.limit x2="100%" y1=(at) y2=(at) {}
                        text.limit x="2" y=(at) dy="-5" { (y.unit.show(limit as f64)) }
                    }
                }
                (targets)
            }
            figcaption { (caption) }
        }
    }
}

impl Chart {
    pub fn most(&self) -> u64 {
        self.curves.iter().flat_map(Curve::spots).map(|spot| spot.value).max().unwrap_or(0)
    }

    /// The highest of the first curve.
    pub fn peak(&self) -> u64 {
        self.curves.iter().take(1).flat_map(Curve::spots).map(|spot| spot.value).max().unwrap_or(0)
    }

    fn y(&self) -> (Scale, Option<u64>) {
        up_to(self.unit, self.most(), self.limit.as_ref().map(|limit| limit.1))
    }

    fn x(&self, along: Along) -> Scale {
        let unit = if along == Along::Steps { Unit::Count } else { Unit::Seconds };
        Scale::new(unit, along.of(self.end.0, self.end.1))
    }

    /// The legend, and the chart by step and by time.
    pub fn render(&self, steps_caption: &str) -> Markup {
        let mut curves: Vec<_> =
            self.curves.iter().filter(|it| it.spots().next().is_some()).collect();
        curves.dedup_by_key(|curve| &curve.name);
        html! {
            ul.legend {
                @for curve in curves { li class=(curve.look.class()) { (curve.name) } }
                @if let Some((name, limit)) = &self.limit {
                    li.limit {
                        (name) ", " (self.unit.show(*limit as f64))
                        @if self.y().1.is_none() { " (far above)" }
                    }
                }
            }
            div.pair {
                @if self.end.0 > 1 { (self.draw(Along::Steps, steps_caption)) }
                (self.draw(Along::Time, "time"))
            }
        }
    }

    /// The first curve alone, by time, to go in a row of a table.
    pub fn sparkline(&self, most: u64) -> Markup {
        let y = Scale::new(self.unit, most as f64 * HEADROOM);
        html! { span.spark { (self.paths(self.curves.iter().take(1), Along::Time, y, 60)) } }
    }

    fn draw(&self, along: Along, caption: &str) -> Markup {
        let (x, y) = (self.x(along), self.y());
        let mut labelled: Vec<f64> = Vec::new();
        let marks = self.marks.iter().map(|mark| {
            let share = x.share(along.of(mark.step, mark.seconds));
            let has_room = labelled.iter().all(|other| (other - share).abs() > LABEL_ROOM);
            labelled.extend(has_room.then_some(share));
            let side = match share {
                ..0.1 => "start",
                0.9.. => "end",
                _ => "middle",
            };
            html! {
                g class=(mark.class) {
                    line x1=(percent(share)) x2=(percent(share)) y2="100%" {}
                    @if has_room {
                        text x=(percent(share)) y="-6" text-anchor=(side) { (mark.label) }
                    }
                }
            }
        });
        let drawing = html! {
            @for mark in marks { (mark) }
            (self.paths(self.curves.iter(), along, y.0, self.detail))
        };
        frame((x, caption), y, drawing, self.readouts(along))
    }

    fn paths<'a>(
        &self,
        curves: impl DoubleEndedIterator<Item = &'a Curve>,
        along: Along,
        y: Scale,
        detail: u32,
    ) -> Markup {
        let x = self.x(along);
        let share = |spot: &Spot| x.share(along.of(spot.step, spot.seconds));
        let path = |curve: &Curve, piece: &[Spot]| {
            let detail = if curve.look == Look::Other { detail / 3 } else { detail };
            let corners: Vec<_> = curve
                .columns(piece, share, detail)
                .values()
                .map(|spot| (share(spot) * SIDE, (1.0 - y.share(spot.value as f64)) * SIDE))
                .collect();
            let (first, last) = corners.first().zip(corners.last())?;
            let line: String = corners.iter().map(|(x, y)| format!("L{x:.0} {y:.0}")).collect();
            let class = curve.look.class();
            Some(html! {
                @if matches!(curve.look, Look::Peak | Look::Floor) {
                    path class={ "under " (class) } d=(format!("M{:.0} {SIDE}{line}L{:.0} {SIDE}", first.0, last.0)) {}
                }
                // It starts with a stroke of no length, so that a lone spot shows as a dot.
                path.(class).lone[corners.len() == 1] d=(format!("M{:.0} {:.0}{line}", first.0, first.1)) {}
            })
        };
        html! {
            svg viewBox={ "0 0 " (SIDE) " " (SIDE) } preserveAspectRatio="none" {
                @for curve in curves.rev() {
                    @for path in curve.pieces.iter().filter_map(|piece| path(curve, piece)) { (path) }
                }
            }
        }
    }

    /// Strips that show their figures when they are pointed at.
    fn readouts(&self, along: Along) -> Markup {
        let (x, strips) = (self.x(along), self.detail / 8);
        let share = |spot: &Spot| x.share(along.of(spot.step, spot.seconds));
        let mut tips: BTreeMap<u32, (Spot, String)> = BTreeMap::new();
        for curve in self.curves.iter().filter(|curve| curve.look != Look::Other) {
            for (strip, spot) in curve.columns(curve.spots(), share, strips) {
                let (highest, lines) = tips.entry(strip).or_insert((spot, String::new()));
                if curve.look == Look::Second && spot.value > highest.value {
                    *highest = spot;
                }
                *lines += &format!("\n{}: {}", curve.name, self.unit.show(spot.value as f64));
            }
        }
        let centres: Vec<_> = tips.values().map(|(spot, _)| share(spot)).collect();
        // Each reaches halfway to the next.
        let edge = |index: usize| match (index.checked_sub(1), centres.get(index)) {
            (None, _) => 0.0,
            (_, None) => 1.0,
            (Some(before), Some(centre)) => (centres[before] + centre) / 2.0,
        };
        html! {
            @for (index, (spot, lines)) in tips.values().enumerate() {
                @let (left, width) = (edge(index), edge(index + 1) - edge(index));
                @let within = (centres[index] - left) / width.max(f64::EPSILON);
                @let step = if self.end.0 > 1 { format!("step {}, ", count(spot.step)) } else { String::new() };
                i.strip.late[centres[index] > 0.5]
                    style={ "left:" (percent(left)) ";width:" (percent(width)) ";--at:" (percent(within)) }
                    data-tip={ (step) (Unit::Seconds.show(spot.seconds)) (lines) } {}
            }
        }
    }
}
