//! Choosing a group's 16 centres.
//!
//! Clustering first and rounding the centres to SFP afterwards loses twice. But there are only
//! 255 SFP values, so the centres can be chosen among them directly. The error of the values
//! between two neighbouring centres depends on those two alone, which makes the best table a
//! shortest path of at most 16 stops through the candidate values.
//!
//! Near zero SFP is far finer than a table needs, so candidates are thinned to multiples of a
//! power of two. Every midpoint is then the edge of a histogram bin, and nothing is sorted. If
//! the error shows that the thinning mattered, the search is repeated on a finer grid, and at
//! last on all values. Otherwise each centre moves to the SFP value nearest its cluster's mean.

use packmat_simd::{Extras, Kernel, MAX_LANES, Simd, Target};

use super::{CENTRES, Table};
use crate::floats::power_of_two_below;
use crate::sfp;

/// The first grid is at most the mean magnitude over this.
const GRID_DIVISOR: f32 = 16.0;
/// A grid is fine enough once the mean squared error is this many times its square.
const GRID_MARGIN: f64 = 1.5;
/// 2^-22. Below it, SFP lacks some multiples of a grid.
const FINEST_GRID: f32 = 1.0 / (1 << 22) as f32;
const MAX_BINS: f32 = 8192.0;
/// The costs of reaching this many candidates stand side by side.
const STRIP: usize = MAX_LANES;

/// The SFP byte of each rank from -127 to 127, in order of value.
const fn byte_of(rank: i32) -> u8 {
    rank.unsigned_abs() as u8 | if rank < 0 { 0x80 } else { 0 }
}

#[inline(always)]
fn nearest_rank(x: f32) -> i32 {
    let byte = sfp::nearest(x);
    if byte < 0x80 { byte.into() } else { -i32::from(byte & 0x7F) }
}

/// Weighted sums of 1, x and x² over some values.
#[derive(Clone, Copy, Default)]
struct Moments([f64; 3]);

impl Moments {
    fn of(x: f32, weight: f32) -> Self {
        let x = f64::from(x);
        let weight = f64::from(weight);
        Self([weight, weight * x, weight * x * x])
    }

    fn plus(self, other: Self) -> Self {
        Self([0, 1, 2].map(|power| self.0[power] + other.0[power]))
    }

    /// The sum of `point - x`.
    fn distance(self, point: f64) -> f64 {
        point * self.0[0] - self.0[1]
    }

    /// The sum of `(point - x)²`.
    fn squared_distance(self, point: f64) -> f64 {
        self.0[2] + point * (point * self.0[0] - 2.0 * self.0[1])
    }
}

#[derive(Clone, Copy)]
struct Candidate {
    byte: u8,
    value: f64,
    /// Its distance from the first candidate, in grid steps.
    steps: usize,
    /// The error of the values below it, if they all went to it.
    error_below: f64,
}

/// Fits tables, reusing its memory from group to group.
pub(super) struct Fitter {
    target: Target,
    candidates: Vec<Candidate>,
    /// The moments of the values below each bin edge, or before each sorted value.
    below: Vec<Moments>,
    /// For each bin edge, the summed distance to it of the values below.
    distances: Vec<f64>,
    /// `costs[j / STRIP * candidates + i][j % STRIP]` is the error between neighbours i and j.
    costs: Vec<[f32; STRIP]>,
    /// `paths[k][j]` is the least error below candidate j, with at most k centres before it.
    paths: Box<[[f32; 256]; CENTRES]>,
}

impl Fitter {
    pub(super) fn new(target: Target) -> Self {
        let paths = Box::new([[0.0; 256]; CENTRES]);
        Self { target, candidates: vec![], below: vec![], distances: vec![], costs: vec![], paths }
    }

    /// The table with the least weighted squared error. `values` are finite and not empty, and
    /// `weights` are positive and not far from 1.
    pub(super) fn fit(&mut self, values: &[f32], weights: &[f32]) -> Table {
        if let Some(table) = every_value_rounded(values) {
            return table;
        }
        let mut low = f32::MAX;
        let mut high = f32::MIN;
        let mut magnitudes = 0.0;
        for &x in values {
            (low, high) = (if x < low { x } else { low }, if x > high { x } else { high });
            magnitudes += x.abs();
        }
        let coarsest = (magnitudes / values.len() as f32).min(sfp::MAX) / GRID_DIVISOR;
        let mut grid = power_of_two_below(coarsest);
        while grid >= FINEST_GRID && 2.0 * (high - low) <= MAX_BINS * grid {
            self.choose_candidates(
                (low / grid).floor() * grid,
                (high / grid).ceil() * grid,
                Some(grid),
            );
            let all = self.cost_by_histogram(values, weights, grid);
            let (table, error) = self.shortest_path(all);
            if error >= GRID_MARGIN * all.0[0] * f64::from(grid).powi(2) {
                return self.recentred(table, grid, all);
            }
            grid /= 4.0;
        }
        self.choose_candidates(low, high, None);
        let all = self.cost_by_sorting(values, weights);
        self.shortest_path(all).0
    }

    /// The SFP values on the grid, from the last one at or below `low` to the first at or above `high`.
    fn choose_candidates(&mut self, low: f32, high: f32, grid: Option<f32>) {
        let value = |rank| sfp::value(byte_of(rank));
        let mut first = nearest_rank(low);
        let mut last = nearest_rank(high);
        first -= i32::from(first > -127 && value(first) > low);
        last += i32::from(last < 127 && value(last) < high);
        let per_step = grid.map_or(0.0, f32::recip);
        let origin = (value(first) * per_step) as i32;
        self.candidates.clear();
        for rank in first..=last {
            let steps = value(rank) * per_step;
            if steps == steps as i32 as f32 {
                let byte = byte_of(rank);
                let value = value(rank).into();
                let steps = (steps as i32 - origin) as usize;
                self.candidates.push(Candidate { byte, value, steps, error_below: 0.0 });
            }
        }
    }

    /// Fills in the costs, and returns the moments of all values.
    fn cost_by_histogram(&mut self, values: &[f32], weights: &[f32], grid: f32) -> Moments {
        let Self { candidates, below, distances, costs, .. } = self;
        let origin = candidates[0].value;
        let width = f64::from(grid) / 2.0;
        let edges = 2 * candidates[candidates.len() - 1].steps + 1;
        below.clear();
        below.resize(edges + 1, Moments::default());
        for (&x, &weight) in values.iter().zip(weights) {
            let next_edge = ((f64::from(x) - origin) * width.recip() + 1.0) as u32 as usize;
            let bin = &mut below[next_edge.min(edges)];
            *bin = bin.plus(Moments::of(x, weight));
        }
        let mut sum = Moments::default();
        distances.resize(edges + 1, 0.0);
        for (edge, (below, distance)) in below.iter_mut().zip(distances.iter_mut()).enumerate() {
            sum = sum.plus(*below);
            (*below, *distance) = (sum, sum.distance(origin + f64::from(edge as u32) * width));
        }
        for candidate in candidates.iter_mut() {
            candidate.error_below = below[2 * candidate.steps].squared_distance(candidate.value);
        }
        fill_costs(candidates, costs, |a, b| distances[a.steps + b.steps]);
        sum
    }

    fn recentred(&self, mut table: Table, grid: f32, all: Moments) -> Table {
        let edge = |threshold: f32| {
            ((f64::from(threshold) - self.candidates[0].value) * 2.0 / f64::from(grid)) as usize
        };
        let thresholds = table.thresholds();
        let mut before = Moments::default();
        for i in table.unused..CENTRES {
            let through = thresholds.get(i).map_or(all, |&threshold| self.below[edge(threshold)]);
            let weight = through.0[0] - before.0[0];
            let sum = through.0[1] - before.0[1];
            if weight > 0.0 {
                table.centres[i] = sfp::nearest((sum / weight) as f32);
            }
            before = through;
        }
        // Rounding keeps the order, but the mean of a cluster with almost no weight is noise.
        table.centres[table.unused..].sort_by(|&a, &b| sfp::value(a).total_cmp(&sfp::value(b)));
        table
    }

    fn cost_by_sorting(&mut self, values: &[f32], weights: &[f32]) -> Moments {
        let mut sorted: Vec<_> = values.iter().copied().zip(weights.iter().copied()).collect();
        sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut sum = Moments::default();
        self.below.clear();
        self.below.push(sum);
        for &(x, weight) in &sorted {
            sum = sum.plus(Moments::of(x, weight));
            self.below.push(sum);
        }
        let below = |point: f64| self.below[sorted.partition_point(|&(x, _)| f64::from(x) < point)];
        for candidate in &mut self.candidates {
            candidate.error_below = below(candidate.value).squared_distance(candidate.value);
        }
        fill_costs(&self.candidates, &mut self.costs, |a, b| {
            let middle = a.value.midpoint(b.value);
            below(middle).distance(middle)
        });
        sum
    }

    fn shortest_path(&mut self, all: Moments) -> (Table, f64) {
        let count = self.candidates.len();
        for (path, candidate) in self.paths[0].iter_mut().zip(&self.candidates) {
            *path = candidate.error_below as f32;
        }
        self.target.run(ExtendPaths { costs: &self.costs, count, paths: &mut self.paths });

        let total = |j: usize| {
            let last = self.candidates[j];
            f64::from(self.paths[CENTRES - 1][j])
                + (all.squared_distance(last.value) - last.error_below)
        };
        let (error, mut at) = (0..count)
            .map(|j| (total(j), j))
            .fold((f64::MAX, 0), |a, b| if b.0 < a.0 { b } else { a });
        let mut rising = [0; CENTRES];
        let mut first = CENTRES - 1;
        rising[first] = self.candidates[at].byte;
        for k in (1..CENTRES).rev() {
            let via =
                |i: usize| self.paths[k - 1][i] + self.costs[at / STRIP * count + i][at % STRIP];
            let before = (0..=at).rev().find(|&i| via(i) == self.paths[k][at]).unwrap_or(at);
            if before != at {
                (at, first) = (before, first - 1);
                rising[first] = self.candidates[at].byte;
            }
        }
        (Table::new(&rising[first..]), error)
    }
}

/// The best table there is, if the values round to no more than 16 SFP bytes.
fn every_value_rounded(values: &[f32]) -> Option<Table> {
    let mut ranks = [0; CENTRES];
    let mut count = 0;
    for &x in values {
        let rank = nearest_rank(x);
        if !ranks[..count].contains(&rank) {
            *ranks.get_mut(count)? = rank;
            count += 1;
        }
    }
    ranks[..count].sort_unstable();
    Some(Table::new(&ranks.map(byte_of)[..count]))
}

/// `distance_to_middle` sums, over the values below the middle of two candidates, their distance to it.
fn fill_costs(
    candidates: &[Candidate],
    costs: &mut Vec<[f32; STRIP]>,
    distance_to_middle: impl Fn(&Candidate, &Candidate) -> f64,
) {
    costs.resize(candidates.len().div_ceil(STRIP) * candidates.len(), [0.0; STRIP]);
    for (index, (strip, costs)) in
        candidates.chunks(STRIP).zip(costs.chunks_mut(candidates.len())).enumerate()
    {
        let start = index * STRIP;
        for (i, (a, costs)) in candidates[..start + strip.len()].iter().zip(costs).enumerate() {
            for (b, cost) in strip.iter().zip(costs.iter_mut()) {
                // The differences cancel heavily, so they are taken in f64. What is left is the
                // local error, which f32 can add up.
                *cost = (b.error_below
                    - a.error_below
                    - 2.0 * (b.value - a.value) * distance_to_middle(a, b))
                    as f32;
            }
            // A path may stay where it is, at no cost, but never go back.
            costs[..i.saturating_sub(start)].fill(f32::INFINITY);
        }
    }
}

struct ExtendPaths<'a> {
    costs: &'a [[f32; STRIP]],
    count: usize,
    paths: &'a mut [[f32; 256]; CENTRES],
}

impl Kernel for ExtendPaths<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for k in 1..CENTRES {
            let (shorter, longer) = self.paths.split_at_mut(k);
            for strip in 0..self.count.div_ceil(STRIP) {
                let costs =
                    &self.costs[strip * self.count..][..self.count.min((strip + 1) * STRIP)];
                // Two running minima take turns, to hide the latency of each.
                let mut least = [s.splat(f32::INFINITY); STRIP];
                let mut other = least;
                for (costs, &path) in costs.iter().zip(&shorter[k - 1]) {
                    for v in 0..STRIP / S::LANES {
                        let via = s.add(s.splat(path), s.load(&costs[v * S::LANES..]));
                        (least[v], other[v]) = (other[v], s.min(via, least[v]));
                    }
                }
                for v in 0..STRIP / S::LANES {
                    s.store(
                        s.min(least[v], other[v]),
                        &mut longer[0][strip * STRIP + v * S::LANES..],
                    );
                }
            }
        }
    }
}
