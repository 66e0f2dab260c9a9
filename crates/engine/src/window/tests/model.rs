//! A seeded mix of operations from all ranks, against a sequential model.
//!
//! Each rank's memory has a zone that all add to, and two zones for each origin: one for its
//! accumulates, which are ordered, and one for a put or a get between synchronisations.

use ferrule_base::testing::Random;

use super::{Action, Element, Flavour, Lab, Op, Operation, SUM, Shape, lend};
use crate::datatype::{Builder, Layout};

const RANKS: usize = 5;
const ZONE: usize = 5000;
const WORDS: usize = (1 + 2 * RANKS) * ZONE;

/// A way to place some words in a zone, and the index of each.
fn spread(random: &mut Random, count: usize) -> (Layout, Vec<usize>) {
    let (mut builder, mut places) = (Builder::default(), Vec::new());
    let (longest, mut at) = ([count, 1, 7][random.below(3)], random.below(9));
    while places.len() < count {
        let len =
            if longest == 7 { 1 + random.below(7) } else { longest }.min(count - places.len());
        builder.blocks(4 * at as isize, 4 * len, 1, 0);
        places.extend(at..at + len);
        at += len + 1;
    }
    (builder.finish(4 * at as isize).unwrap(), places)
}

struct Mix {
    lab: Lab,
    random: Random,
    model: Vec<Vec<u32>>,
    /// The buffers of this epoch, and what each must hold at its end.
    buffers: Vec<(Vec<u32>, Vec<u32>)>,
    /// The origins and targets whose zone for puts and gets has been used.
    used: Vec<(usize, usize)>,
}

impl Mix {
    fn operate(&mut self, origin: usize, rank: usize) {
        let random = &mut self.random;
        let is_free = !self.used.contains(&(origin, rank));
        let (action, zone, fetches) = match random.below(8) {
            0 | 1 if is_free => (Action::Put, 2 + 2 * origin, false),
            2 | 3 if is_free => (Action::Get, 2 + 2 * origin, true),
            0 | 2 => (Action::CompareSwap, 1 + 2 * origin, true),
            1 => (Action::Keep, 1 + 2 * origin, true),
            3 | 4 => (SUM, 0, false),
            5 => (Action::Replace, 1 + 2 * origin, random.percent(50)),
            6 => (Action::Reduce(Op::Max, Element::U32), 1 + 2 * origin, random.percent(50)),
            _ => (SUM, 1 + 2 * origin, random.percent(50)),
        };
        self.used.extend((!action.is_atomic()).then_some((origin, rank)));
        let longest =
            if action == Action::CompareSwap { 1 } else { [1, 20, 2400][random.below(3)] };
        let count = 1 + random.below(longest);
        let [there, given, taken] = [(); 3].map(|()| spread(random, count));
        let mut operand: Vec<u32> = (0..ZONE).map(|_| random.below(1 << 32) as u32).collect();
        let (mut result, mut wanted) = (vec![0; ZONE], vec![0; ZONE]);
        let model = &mut self.model[rank][zone * ZONE..];
        if action == Action::CompareSwap && random.percent(50) {
            operand[1] = model[there.1[0]];
        }
        for index in 0..count {
            let (word, new) = (&mut model[there.1[index]], operand[given.1[index]]);
            wanted[taken.1[index]] = if fetches { *word } else { 0 };
            *word = match action {
                Action::Put | Action::Replace => new,
                Action::CompareSwap if *word == operand[1] => operand[0],
                Action::Reduce(Op::Sum, _) => word.wrapping_add(new),
                Action::Reduce(..) => new.max(*word),
                _ => *word,
            };
        }
        let [there, given, taken] =
            [&there, &given, &taken].map(|it| Shape::items(&it.0, 1).unwrap());
        let given = match action {
            Action::CompareSwap => Shape::bytes(8),
            Action::Get | Action::Keep => Shape::bytes(0),
            _ => given,
        };
        let operation = Operation {
            operand: lend(&mut operand, given),
            result: fetches.then(|| lend(&mut result, taken)),
            ..self.lab.operation(action, rank, zone * ZONE, there)
        };
        self.lab.windows[origin].start(operation).unwrap();
        let unchanged = operand.clone();
        self.buffers.extend([(operand, unchanged), (result, wanted)]);
    }

    /// Operations between random ranks, while frames arrive or do not.
    fn stir(&mut self, passive: bool) {
        for _ in 0..40 {
            let (origin, rank) = (self.random.below(RANKS), self.random.below(RANKS));
            self.operate(origin, rank);
            let window = &self.lab.windows[origin];
            match self.random.below(10) {
                0 if passive => {
                    window.flush(rank, false).unwrap();
                    self.used.retain(|&it| it != (origin, rank));
                }
                1 if passive => {
                    window.flush(rank, true).unwrap();
                    let [(operand, _), (result, wanted)] = self.buffers.last_chunk_mut().unwrap();
                    assert!(result == wanted, "a local flush left a result behind");
                    operand.fill(0xdead);
                    self.buffers.truncate(self.buffers.len() - 2);
                }
                2 => _ = window.all.progress(|_, _| unreachable!()),
                3 => (0..self.random.below(20)).for_each(|_| _ = self.lab.job.step()),
                _ => {}
            }
        }
    }

    fn each(
        &self,
        call: impl Fn(&super::Window<super::Route<super::Simulated>>) -> super::super::Result,
    ) {
        self.lab.windows.iter().try_for_each(call).unwrap();
    }

    fn epoch(&mut self) {
        let everyone: Vec<usize> = (0..RANKS).collect();
        match self.random.below(5) {
            0 => {
                self.each(|it| it.fence(false, || ()));
                self.stir(false);
                self.each(|it| it.fence(true, || ()));
            }
            1 => {
                self.each(|it| it.post(&everyone, true));
                self.each(|it| it.access(&everyone, true));
                self.stir(false);
                self.each(|it| it.complete());
                self.each(|it| it.wait());
            }
            2 => {
                let checked = self.random.percent(70);
                self.each(|it| it.lock_all(checked));
                self.stir(true);
                self.each(|it| it.unlock_all());
            }
            3 => {
                self.each(|it| (0..RANKS).try_for_each(|rank| it.lock(rank, false, true)));
                self.stir(true);
                self.each(|it| (0..RANKS).try_for_each(|rank| it.unlock(rank)));
            }
            _ => {
                for _ in 0..20 {
                    let (origin, rank) = (self.random.below(RANKS), self.random.below(RANKS));
                    self.lab.windows[origin].lock(rank, true, true).unwrap();
                    (0..self.random.below(4)).for_each(|_| self.operate(origin, rank));
                    self.lab.windows[origin].unlock(rank).unwrap();
                }
            }
        }
        self.used.clear();
        assert!(self.buffers.drain(..).all(|(got, wanted)| got == wanted), "a result is wrong");
        assert!((0..RANKS).all(|it| self.lab.memory(it) == self.model[it]), "a window is wrong");
    }
}

fn agrees_with_the_model(flavour: Flavour) {
    let seeds = std::env::var("FERRULE_SEEDS").map_or(3, |it| it.parse().unwrap());
    for seed in 1..=seeds {
        println!("seed {seed}");
        let (lab, model) = (Lab::new(flavour, RANKS, WORDS, seed), vec![vec![0; WORDS]; RANKS]);
        let mut mix =
            Mix { lab, random: Random(seed), model, buffers: Vec::new(), used: Vec::new() };
        (0..10).for_each(|_| mix.epoch());
    }
}

#[test]
fn a_created_window_agrees_with_the_model() {
    agrees_with_the_model(Flavour::Created);
}

#[test]
fn an_allocated_window_agrees_with_the_model() {
    agrees_with_the_model(Flavour::Allocated);
}

#[test]
fn a_dynamic_window_agrees_with_the_model() {
    agrees_with_the_model(Flavour::Dynamic);
}
