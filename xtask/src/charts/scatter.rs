//! Scatter charts as SVG, with a logarithmic vertical axis.

use std::ops::Range;

const PANEL_WIDTH: f64 = 480.0;
const HEIGHT: f64 = 460.0;
/// Where the points lie within a panel.
const ACROSS: Range<f64> = 56.0..PANEL_WIDTH - 16.0;
const DOWN: Range<f64> = 44.0..HEIGHT - 48.0;
const RADIUS: f64 = 4.0;
/// The room that a character of a label takes.
const CHARACTER: [f64; 2] = [7.0, 11.0];

pub(crate) struct Point {
    pub(crate) label: String,
    pub(crate) x: f64,
    pub(crate) y: f64,
}

#[derive(Clone, Copy)]
pub(crate) struct Style {
    pub(crate) legend: Option<&'static str>,
    pub(crate) colour: &'static str,
    /// Whether a line runs through the points.
    pub(crate) joined: bool,
}

pub(crate) struct Panel {
    /// What the horizontal axis shows.
    pub(crate) axis: &'static str,
    pub(crate) series: Vec<(Style, Vec<Point>)>,
}

/// Maps values to pixels.
struct Axis {
    values: Range<f64>,
    pixels: Range<f64>,
}

impl Axis {
    /// With a margin around the values.
    fn around(values: impl Iterator<Item = f64> + Clone, pixels: Range<f64>) -> Self {
        let least = values.clone().fold(f64::INFINITY, f64::min);
        let most = values.fold(f64::NEG_INFINITY, f64::max);
        let margin = 0.07 * (most - least);
        Self { values: least - margin..most + margin, pixels }
    }

    fn pixel(&self, value: f64) -> f64 {
        let share = (value - self.values.start) / (self.values.end - self.values.start);
        self.pixels.start + share * (self.pixels.end - self.pixels.start)
    }

    fn multiples_of(&self, step: f64) -> impl Iterator<Item = f64> {
        let first = (self.values.start / step).ceil();
        let last = (self.values.end / step).floor();
        (first as i64..=last as i64).map(move |multiple| multiple as f64 * step)
    }

    /// The least of 1, 2, 5, 10, 20, … that gives at most eight marks.
    fn round_step(&self) -> f64 {
        let mut steps = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|x| x * 10f64.powi(power)));
        steps.find(|&step| self.multiples_of(step).count() <= 8).unwrap_or(1.0)
    }
}

#[derive(Clone, Copy)]
struct Area {
    centre: [f64; 2],
    size: [f64; 2],
}

impl Area {
    fn overlap(self, other: Self) -> f64 {
        let along = |axis: usize| {
            let reach = (self.size[axis] + other.size[axis]) / 2.0;
            let apart = (self.centre[axis] - other.centre[axis]).abs();
            (reach - apart).clamp(0.0, self.size[axis].min(other.size[axis]))
        };
        along(0) * along(1)
    }
}

/// The place beside a point where its label covers least, and stays within the panel.
fn place_label(label: &str, [x, y]: [f64; 2], taken: &[Area]) -> Area {
    let size = [CHARACTER[0] * label.len() as f64, CHARACTER[1]];
    let [across, down] = size.map(|length| length / 2.0 + RADIUS + 2.0);
    let sides = [(1.0, 0.0), (-1.0, 0.0), (0.0, -1.0), (0.0, 1.0)];
    let corners = [(0.9, -0.7), (0.9, 0.7), (-0.9, -0.7), (-0.9, 0.7)];
    let places = (sides.into_iter().chain(corners))
        .map(|(right, below)| Area { centre: [x + right * across, y + below * down], size });
    let cost = |place: &Area| {
        let fits = ACROSS.start < place.centre[0] - size[0] / 2.0
            && place.centre[0] + size[0] / 2.0 < PANEL_WIDTH;
        if fits { taken.iter().map(|&other| place.overlap(other)).sum() } else { f64::INFINITY }
    };
    places.min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("there are eight places")
}

fn text([x, y]: [f64; 2], attributes: &str, content: &str) -> String {
    format!("<text x=\"{x:.0}\" y=\"{y:.0}\" {attributes}>{content}</text>\n")
}

fn line(points: impl IntoIterator<Item = [f64; 2]>, colour: &str) -> String {
    let points: Vec<String> = points.into_iter().map(|[x, y]| format!("{x:.0},{y:.0}")).collect();
    format!("<polyline points=\"{}\" fill=\"none\" stroke=\"{colour}\"/>\n", points.join(" "))
}

fn dot([x, y]: [f64; 2], colour: &str) -> String {
    format!("<circle cx=\"{x:.0}\" cy=\"{y:.0}\" r=\"{RADIUS}\" fill=\"{colour}\"/>\n")
}

impl Panel {
    fn grid(&self, across: &Axis, powers_of_ten: &Axis) -> String {
        const GREY: &str = "#e4e8ec";
        const CENTRED: &str = "text-anchor=\"middle\"";
        let mut svg = text([ACROSS.start.midpoint(ACROSS.end), HEIGHT - 10.0], CENTRED, self.axis);
        for value in across.multiples_of(across.round_step()) {
            let x = across.pixel(value);
            svg += &line([[x, DOWN.start], [x, DOWN.end]], GREY);
            svg += &text([x, DOWN.end + 16.0], CENTRED, &value.to_string());
        }
        for power in powers_of_ten.multiples_of(1.0) {
            let y = powers_of_ten.pixel(power);
            let value = format!("{:.*}", -power as usize, 10f64.powf(power));
            svg += &line([[ACROSS.start, y], [ACROSS.end, y]], GREY);
            svg += &text([ACROSS.start - 6.0, y + 4.0], "text-anchor=\"end\"", &value);
        }
        svg
    }

    fn draw(&self) -> String {
        let points = || self.series.iter().flat_map(|(_, points)| points);
        let across = Axis::around(points().map(|point| point.x), ACROSS);
        let up = Axis::around(points().map(|point| point.y.log10()), DOWN.end..DOWN.start);
        let pixel = |point: &Point| [across.pixel(point.x), up.pixel(point.y.log10())];

        let mut svg = self.grid(&across, &up);
        let mut taken: Vec<Area> =
            points().map(|point| Area { centre: pixel(point), size: [2.0 * RADIUS; 2] }).collect();
        for (Style { colour, joined, .. }, points) in &self.series {
            if *joined {
                svg += &line(points.iter().map(pixel), colour);
            }
            for point in points {
                let place = place_label(&point.label, pixel(point), &taken);
                let look = format!("text-anchor=\"middle\" font-size=\"11\" fill=\"{colour}\"");
                svg += &dot(pixel(point), colour);
                svg += &text([place.centre[0], place.centre[1] + 4.0], &look, &point.label);
                taken.push(place);
            }
        }
        svg
    }
}

/// Panels side by side, under one title and the first panel's legend.
pub(crate) fn draw(title: &str, panels: &[Panel]) -> String {
    let width = PANEL_WIDTH * panels.len() as f64;
    let mut svg = text([10.0, 24.0], "font-weight=\"bold\"", title);
    let styles = panels.iter().take(1).flat_map(|panel| &panel.series);
    let legend = styles.filter_map(|(style, _)| Some((style.legend?, style.colour)));
    for (index, (name, colour)) in legend.enumerate() {
        let x = width - 340.0 + 110.0 * index as f64;
        svg += &dot([x, 20.0], colour);
        svg += &text([x + 10.0, 24.0], &format!("fill=\"{colour}\""), name);
    }
    for (index, panel) in panels.iter().enumerate() {
        let left = PANEL_WIDTH * index as f64;
        svg += &format!("<g transform=\"translate({left})\">\n{}</g>\n", panel.draw());
    }
    super::svg(width, HEIGHT, &svg)
}
