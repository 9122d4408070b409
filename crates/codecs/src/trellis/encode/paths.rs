//! The four paths of Viterbi's algorithm, for a vector of rows.
//!
//! A sequence is in one of four states: whether its even steps are negated, and whether its odd
//! ones are. A step leaves its own half of the state alone, and flips the other if its number is
//! odd. So each state has two ways on, by the nearest even number and by the nearest odd one, and
//! two ways in, of which only the cheaper survives.

use std::ops::Range;

use packmat_simd::Simd;

use crate::feedback::SIDE;
use crate::trellis::MIDDLE;
use crate::trellis::levels::Levels;

/// Bit 0 of a state is for the even steps, and bit 1 for the odd ones.
pub(super) const STATES: usize = 4;

/// The levels that one way on from a state can reach.
pub(super) struct Choices {
    lowest: f32,
    /// For each further one: from where on it is the nearest, and its value.
    higher: Vec<[f32; 2]>,
}

/// By whether the step is negated, and then by the number's lowest bit.
pub(super) type AllChoices = [[Choices; 2]; 2];

impl Choices {
    pub(super) fn all(levels: &Levels) -> AllChoices {
        [false, true].map(|is_negated| [0, 1].map(|bit| Self::new(levels, is_negated, bit)))
    }

    fn new(levels: &Levels, is_negated: bool, lowest_bit: usize) -> Self {
        let value = |number| f32::from(levels.level(number, is_negated)) - MIDDLE;
        let mut values: Vec<f32> = (lowest_bit..levels.numbers()).step_by(2).map(value).collect();
        values.sort_by(f32::total_cmp);
        let higher = values.windows(2).map(|pair| [pair[0].midpoint(pair[1]), pair[1]]).collect();
        Self { lowest: values[0], higher }
    }

    #[inline(always)]
    fn nearest<S: Simd>(&self, s: S, targets: [S::F32; 2]) -> [S::F32; 2] {
        let mut nearest = [s.splat(self.lowest); 2];
        for &[from, value] in &self.higher {
            for path in 0..2 {
                let is_nearer = s.less(s.splat(from), targets[path]);
                nearest[path] = choose(s, is_nearer, s.splat(value), nearest[path]);
            }
        }
        nearest
    }
}

#[inline(always)]
fn choose<S: Simd>(s: S, mask: S::Int, yes: S::F32, no: S::F32) -> S::F32 {
    s.as_f32(s.select(mask, s.as_int(yes), s.as_int(no)))
}

/// One column.
pub(super) struct Step<S: Simd> {
    /// Where it lies in its block.
    pub(super) place: usize,
    pub(super) weight: S::F32,
    /// What each path would best round to.
    pub(super) targets: [S::F32; STATES],
    /// The cost of missing that by 1.
    pub(super) cost: f32,
}

impl<S: Simd> Step<S> {
    #[inline(always)]
    fn cost_of(&self, s: S, target: S::F32, level: S::F32) -> S::F32 {
        let miss = s.sub(target, level);
        s.mul(s.splat(self.cost), s.mul(miss, miss))
    }
}

/// The surviving path into each state.
#[derive(Clone)]
pub(super) struct Paths<S: Simd> {
    /// What they all have cost, and what each has cost beyond that.
    pub(super) settled_cost: S::F32,
    costs: [S::F32; STATES],
    /// Those of the last [`SIDE`] columns, each at its place in its block.
    errors: [[S::F32; STATES]; SIDE],
}

impl<S: Simd> Paths<S> {
    #[inline(always)]
    pub(super) fn new(s: S) -> Self {
        let zeros = [s.splat(0.0); STATES];
        Self { settled_cost: zeros[0], costs: zeros, errors: [zeros; SIDE] }
    }

    /// Starts a sequence. It is in state 0, and inherits the errors of the cheapest path.
    #[inline(always)]
    pub(super) fn restart(&mut self, s: S) {
        for place in 0..SIDE {
            self.errors[place][0] = self.of_cheapest(s, self.errors[place]);
        }
        self.settled_cost = s.add(self.settled_cost, self.of_cheapest(s, self.costs));
        self.costs = [s.splat(f32::INFINITY); STATES];
        self.costs[0] = s.splat(0.0);
    }

    /// Adds to each path's target its shares of the errors that it carries at `places`.
    #[inline(always)]
    pub(super) fn add_shares(
        &self,
        s: S,
        shares: &[f32; SIDE],
        places: Range<usize>,
        targets: &mut [S::F32; STATES],
    ) {
        for (&share, errors) in shares[places.clone()].iter().zip(&self.errors[places]) {
            for state in 0..STATES {
                targets[state] = s.add(targets[state], s.mul(s.splat(share), errors[state]));
            }
        }
    }

    /// The error at `place` as the cheapest path has it. Paths that disagree are dropped.
    #[inline(always)]
    pub(super) fn settle(&mut self, s: S, place: usize) -> S::F32 {
        let settled = self.of_cheapest(s, self.errors[place]);
        let least = self.of_cheapest(s, self.costs);
        self.settled_cost = s.add(self.settled_cost, least);
        for (cost, &error) in self.costs.iter_mut().zip(&self.errors[place]) {
            let disagrees = s.or(s.less(error, settled), s.less(settled, error));
            // Costs that stay small keep their precision.
            *cost = choose(s, disagrees, s.splat(f32::INFINITY), s.sub(*cost, least));
        }
        settled
    }

    /// Takes one step. Its errors replace those at its place, which must be settled.
    #[inline(always)]
    pub(super) fn extend(&mut self, s: S, choices: &AllChoices, step: &Step<S>) {
        let pairs = if step.place.is_multiple_of(2) { [[0, 2], [1, 3]] } else { [[0, 1], [2, 3]] };
        for (pair, choices) in pairs.into_iter().zip(choices) {
            self.extend_pair(s, pair, choices, step);
        }
    }

    /// For two states that differ only in the half that the step can flip. An even number keeps
    /// each where it is, and an odd one leads to the other.
    #[inline(always)]
    fn extend_pair(&mut self, s: S, pair: [usize; 2], [even, odd]: &[Choices; 2], step: &Step<S>) {
        let targets = [step.targets[pair[0]], step.targets[pair[1]]];
        let costs = [self.costs[pair[0]], self.costs[pair[1]]];
        let staying = even.nearest(s, targets);
        let crossing = odd.nearest(s, targets);
        let mut crosses = [s.splat_u8(0); 2];
        let mut errors = [step.weight; 2];
        for to in 0..2 {
            let from = 1 - to;
            let stay = s.add(costs[to], step.cost_of(s, targets[to], staying[to]));
            let cross = s.add(costs[from], step.cost_of(s, targets[from], crossing[from]));
            crosses[to] = s.less(cross, stay);
            self.costs[pair[to]] = s.min(cross, stay);
            errors[to] = s.sub(step.weight, choose(s, crosses[to], crossing[from], staying[to]));
        }
        for carried in &mut self.errors {
            let old = [carried[pair[0]], carried[pair[1]]];
            for to in 0..2 {
                carried[pair[to]] = choose(s, crosses[to], old[1 - to], old[to]);
            }
        }
        for to in 0..2 {
            self.errors[step.place][pair[to]] = errors[to];
        }
    }

    /// The one of `values` that belongs to the cheapest path.
    #[inline(always)]
    fn of_cheapest(&self, s: S, values: [S::F32; STATES]) -> S::F32 {
        let mut least = self.costs[0];
        let mut value = values[0];
        for state in 1..STATES {
            value = choose(s, s.less(self.costs[state], least), values[state], value);
            least = s.min(self.costs[state], least);
        }
        value
    }
}
