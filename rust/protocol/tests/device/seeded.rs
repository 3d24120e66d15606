// SPDX-License-Identifier: GPL-2.0

//! The simulation, with faults at every point and at random.

use crate::{
    common::{Dice, Seed},
    simulation::{
        faults::Fault,
        tally::Tally,
        workload::{Workload, WORKLOADS},
        Simulation, SMALL_BUFFER,
    },
};
use std::{ops::Range, time::Instant};
use tandem_protocol::channel::BUFFER;

fn chosen_seed() -> Option<u64> {
    std::env::var("SEED").ok().map(|it| it.parse().unwrap())
}

fn seeds(all: Range<u64>) -> Range<u64> {
    chosen_seed().map_or(all, |seed| seed..seed + 1)
}

/// One run of the simulation. If it fails, it prints how to repeat it.
struct Run<'a> {
    workload: Workload,
    seed: u64,
    buffer: usize,
    programs: usize,
    /// Each fault, after the number of events that precede it.
    faults: &'a [(usize, Fault)],
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!(
                "seed {}, {:?}, faults {:?}",
                self.seed, self.workload, self.faults
            );
        }
    }
}

impl Run<'_> {
    /// Adds to `tally`. Returns how many events followed the last fault.
    fn run(self, tally: &mut Tally) -> usize {
        let dice = &mut Seed(self.seed);
        let mut simulation = Simulation::new(dice, self.workload, self.buffer, self.programs);
        (simulation.tally, simulation.is_traced) = (*tally, chosen_seed().is_some());
        for &(events, fault) in self.faults {
            if (0..events).all(|_| simulation.step(dice)) && !simulation.is_at_rest() {
                simulation.inject(fault);
            }
        }
        let events = (0..100_000).take_while(|_| simulation.step(dice)).count();
        *tally = simulation.finish(dice);
        events
    }
}

fn short_run(workload: Workload, seed: u64, programs: usize, faults: &[(usize, Fault)]) -> usize {
    let buffer = SMALL_BUFFER;
    Run {
        workload,
        seed,
        buffer,
        programs,
        faults,
    }
    .run(&mut Tally::default())
}

/// Runs with many faults in quick succession, with a few, or with none.
fn random_run(workload: Workload, seed: u64, tally: &mut Tally) {
    let dice = &mut Seed(!seed);
    let (gap, buffer) = (
        dice.pick(&[6, 20, 60]),
        dice.pick(&[1, 1, 4]) * SMALL_BUFFER,
    );
    let faults: Vec<_> = (0..dice.roll(40))
        .map(|_| (dice.roll(gap), Fault::any(dice)))
        .collect();
    Run {
        workload,
        seed,
        buffer,
        programs: 20,
        faults: &faults,
    }
    .run(tally);
}

fn random_runs(workload: Workload) {
    let mut tally = Tally::default();
    seeds(0..1000).for_each(|seed| random_run(workload, seed, &mut tally));
    assert!(tally.rarest() > 100 || chosen_seed().is_some(), "{tally:?}");
}

#[test]
fn random_faults_in_transfers() {
    random_runs(Workload::Transfers);
}

#[test]
fn random_faults_in_a_service() {
    random_runs(Workload::Service);
}

#[test]
fn random_faults_in_any_calls() {
    random_runs(Workload::Anything);
}

#[test]
fn one_fault_at_every_point() {
    let others = [
        Fault::Cut,
        Fault::Reset,
        Fault::Reload(0),
        Fault::Reload(1),
        Fault::Goodbye,
    ];
    for seed in seeds(0..9) {
        let workload = WORKLOADS[seed as usize % 3];
        for point in 0..short_run(workload, seed, 4, &[]) {
            for fault in (0..5).map(Fault::Kill).chain(others) {
                short_run(workload, seed, 4, &[(point, fault)]);
            }
        }
    }
}

#[test]
fn two_cuts_at_every_pair_of_points() {
    for seed in seeds(0..4) {
        let workload = WORKLOADS[seed as usize % 2];
        for first in (0..short_run(workload, seed, 2, &[])).map(|it| (it, Fault::Cut)) {
            for second in 0..short_run(workload, seed, 2, &[first]) {
                short_run(workload, seed, 2, &[first, (second, Fault::Cut)]);
            }
        }
    }
}

#[test]
fn the_real_buffers_carry_the_largest_messages() {
    for seed in seeds(0..6) {
        let (workload, dice) = (WORKLOADS[seed as usize % 3], &mut Seed(!seed));
        let faults = &[(); 6].map(|()| (dice.roll(400), Fault::any(dice)));
        Run {
            workload,
            seed,
            buffer: BUFFER,
            programs: 6,
            faults,
        }
        .run(&mut Tally::default());
    }
}

#[test]
fn offers_do_not_disturb_a_channel_and_the_last_arrives() {
    for seed in seeds(0..300) {
        let (workload, dice) = (WORKLOADS[seed as usize % 3], &mut Seed(seed));
        let mut simulation = Simulation::new(dice, workload, SMALL_BUFFER, 6);
        simulation.is_traced = chosen_seed().is_some();
        simulation.network.connect(dice);
        for number in 0..=9 {
            (0..dice.roll(20)).all(|_| simulation.step(dice));
            simulation.network.ends[0].link.offer([[number; 16]; 2]);
            simulation.network.ends[0].pump();
        }
        while simulation.step(dice) {}
        let offered = simulation.network.ends[1].link.take_offer();
        assert_eq!(offered, Some([[9; 16]; 2]), "seed {seed}");
        simulation.finish(dice);
    }
}

#[test]
#[ignore = "make soak runs it"]
fn a_million_faults() {
    const FAULTS: u64 = 1_000_000;
    let (started, mut tally, mut runs) = (Instant::now(), Tally::default(), 0);
    for seed in seeds(10_000..10_000 + FAULTS) {
        random_run(WORKLOADS[seed as usize % 3], seed, &mut tally);
        runs += 1;
        if tally.faults() >= FAULTS {
            break;
        }
    }
    let (faults, time) = (tally.faults(), started.elapsed());
    println!("{faults} faults in {runs} runs and {time:.0?}: {tally:?}");
    assert!(faults >= FAULTS || chosen_seed().is_some());
}
