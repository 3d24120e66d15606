// SPDX-License-Identifier: GPL-2.0

//! Many programs make random calls, while connections are lost, peers restart and memory is short.

use crate::{
    common::{
        owner::{Account, Odds},
        pair::Path,
        Dice, Seed,
    },
    node::{request, Pair, CLOSED_PORT, KINDS},
    program::{Diary, Program},
};
use std::{collections::BTreeSet, rc::Rc};
use tandem_protocol::socket::{Error, State, MIN_BUFFER};

struct Crowd {
    dice: Seed,
    pair: Pair,
    /// Those that have not closed their sockets.
    programs: Vec<Program>,
    diaries: Vec<Diary>,
    accounts: Vec<Rc<Account>>,
    now_ms: u64,
    /// The states and errors that programs had when they closed their sockets.
    outcomes: BTreeSet<String>,
}

impl Crowd {
    fn add(&mut self, program: Program, diary: Diary) {
        self.accounts.push(program.socket.account.clone());
        self.programs.push(program);
        self.diaries.push(diary);
    }

    fn connect(&mut self) {
        let (kind, name) = (self.dice.pick(&KINDS), self.diaries.len());
        let port = CLOSED_PORT + self.dice.roll(16) as u16;
        if let Some(socket) = self.pair.connect(request(kind, name, port)) {
            let program = Program::new(&mut self.dice, socket, name, kind);
            self.add(program, Diary::default());
        }
    }

    /// Starts a program for each new request, and checks all programs.
    fn check(&mut self) {
        while let Some((request, socket)) = self.pair.nodes[1].arrivals.pop_front() {
            let (client, name) = (request.client.ip().to_bits() as usize, self.diaries.len());
            self.diaries[client].is_rough |= socket.is_none();
            if let Some(socket) = socket {
                self.diaries[client].peer = Some(name);
                let program = Program::new(&mut self.dice, socket, name, request.kind);
                let peer = Some(client);
                self.add(
                    program,
                    Diary {
                        peer,
                        ..Diary::default()
                    },
                );
            }
        }
        for program in &self.programs {
            program.check(&self.pair, &self.diaries);
        }
    }

    /// Takes the next step of a program that means well. Returns whether there was one.
    fn work(&mut self, index: usize, reads: bool) -> bool {
        let (program, pair) = (&mut self.programs[index], &mut self.pair);
        let socket = &program.socket;
        if pair.get(socket).state() == State::SynReceived {
            assert!(pair.at(socket).answer(socket.id));
        } else if !socket.account.is_attached.get() {
            pair.attach(socket, true);
        } else if reads {
            return program.read(&mut self.dice, pair, &self.diaries);
        } else {
            return program.write(&mut self.dice, pair, &mut self.diaries[program.name]);
        }
        true
    }

    /// With `lingers`, the first call only starts the wait of `SO_LINGER`.
    fn close(&mut self, index: usize, lingers: bool) {
        let (program, pair) = (&mut self.programs[index], &mut self.pair);
        program.stop_writing(pair);
        let (socket, diary) = (&program.socket, &mut self.diaries[program.name]);
        let it = pair.get(socket);
        let is_attached = socket.account.is_attached.get();
        let is_polite = is_attached && it.is_peer_done() && it.peek().is_none();
        diary.is_rough |= !is_polite || pair.nodes[0].shortage.odds.get().insist != 0;
        diary.has_ended |= is_attached && it.peek().is_none() && !it.is_write_shut();
        self.outcomes.insert(format!("{:?}", it.state()));
        self.outcomes
            .extend(socket.account.error.get().map(|it| format!("{it:?}")));
        if lingers && is_attached && !program.is_lingering {
            pair.at(socket).end(socket.id, true);
            socket
                .account
                .writer_sleeps
                .set(!pair.get(socket).is_delivered());
            program.is_lingering = true;
        } else {
            pair.close(socket);
            self.programs.swap_remove(index);
        }
    }

    fn shut_down(&mut self, index: usize, read: bool, write: bool) {
        let (program, pair) = (&self.programs[index], &mut self.pair);
        let (socket, diary) = (&program.socket, &mut self.diaries[program.name]);
        let it = pair.get(socket);
        if socket.account.is_attached.get() && it.was_answered() {
            diary.has_ended |= write && !it.is_write_shut();
            diary.is_rough |= read;
            pair.at(socket).shut_down(socket.id, read, write);
        }
    }

    /// Does something that ends a connection, at once or later.
    fn disturb(&mut self, index: usize) {
        let (program, dice) = (&mut self.programs[index], &mut self.dice);
        let (socket, diary) = (&program.socket, &mut self.diaries[program.name]);
        match dice.roll(10) {
            0 => {
                (program.has_aborted, diary.is_rough) = (true, true);
                self.pair.at(socket).abort(socket.id, None);
            }
            1 => {
                diary.is_rough = true;
                self.pair
                    .at(socket)
                    .set_timeout(socket.id, dice.pick(&[0, 1, 5000]));
            }
            choice @ 2..6 => self.close(index, choice == 2),
            choice => self.shut_down(index, choice >= 8, choice <= 8),
        }
    }

    fn fault(&mut self) {
        let choice = self.dice.roll(24);
        if choice == 0 {
            self.diaries.iter_mut().for_each(|it| it.is_rough = true);
            for node in &mut self.pair.nodes {
                node.connections.reset(Error::Reset);
            }
        }
        if choice < 16 {
            return self.pair.reconnect(Path::random(&mut self.dice));
        }
        // It stays below the time for which a closed socket waits for its peer.
        self.now_ms = (self.now_ms + 1000).min(59_000);
        for node in &mut self.pair.nodes {
            let it = &mut node.connections;
            it.ids()
                .for_each(|id| it.tick(id, self.now_ms, choice < 22));
            it.streams().unwrap().acknowledge_soon();
        }
    }

    fn step(&mut self, at_once: usize, calm: usize) {
        let (side, count) = (self.dice.roll(2), self.programs.len());
        let index = self.dice.roll(count.max(1));
        match self.dice.roll(16) {
            0 | 1 => _ = self.pair.send(side),
            2 | 3 => _ = self.pair.deliver(side),
            4 => _ = self.pair.complete(side),
            5 if self.dice.roll(calm) == 0 => self.fault(),
            6 if count < 2 * at_once => self.connect(),
            _ if count == 0 => {}
            7 if self.dice.roll(calm) == 0 => self.disturb(index),
            choice => _ = self.work(index, choice % 2 == 0),
        }
        self.check();
    }

    /// Runs until every program sleeps or is done. Only memory that was refused needs a timer.
    fn run_out(&mut self) {
        let mut is_busy = true;
        while is_busy {
            let is_short = self.pair.nodes[0].shortage.odds.get().insist != 0;
            (0..16)
                .filter(|_| is_short)
                .for_each(|_| self.pair.tick(self.now_ms));
            is_busy = self.pair.flush(0) | self.pair.flush(1);
            self.check();
            for index in 0..self.programs.len() {
                while self.work(index, false) | self.work(index, true) {
                    is_busy = true;
                }
            }
        }
    }

    /// Checks that all writes complete and arrive, and that the idle sockets are small.
    fn deliver_all(&mut self) {
        self.run_out();
        for program in &mut self.programs {
            assert_eq!(program.quota, 0, "a writer is stuck");
            let (it, peer) = (
                self.pair.get(&program.socket),
                self.diaries[program.name].peer,
            );
            if it.state() != State::Closed && !program.is_lingering {
                let written = self.diaries[peer.unwrap()].written;
                assert_eq!(program.read + it.unread(), written, "data is stuck");
            }
            program.low_water = 1;
            program.socket.account.reader_sleeps.set(false);
        }
        self.run_out();
        self.pair.finish();
        self.pair.tick(self.now_ms);
        for Program { socket, .. } in &self.programs {
            if self.pair.get(socket).state() != State::Closed {
                assert_eq!(self.pair.get(socket).unacknowledged(), 0);
                socket.assert_is_small();
            }
        }
    }

    /// Checks that every reader is woken for its end and every close completes, and that nothing leaks.
    fn close_all(&mut self) {
        let is_open = |pair: &Pair, it: &Program| !pair.get(&it.socket).is_read_shut();
        for side in 0..2 {
            for index in 0..self.programs.len() {
                if self.programs[index].socket.side == side {
                    self.shut_down(index, false, true);
                }
            }
            let readers: Vec<_> = (self.programs.iter())
                .filter(|it| it.socket.side != side && is_open(&self.pair, it))
                .map(|it| it.socket.account.clone())
                .collect();
            self.pair.settle();
            assert!(
                readers.iter().all(|it| !it.reader_sleeps.get()),
                "lost wake-up"
            );
            self.run_out();
        }
        for index in (0..self.programs.len()).rev() {
            assert!(
                !is_open(&self.pair, &self.programs[index]),
                "an end is stuck"
            );
            self.close(index, true);
        }
        self.run_out();
        while let Some(program) = self.programs.first() {
            assert!(
                !program.socket.account.writer_sleeps.get(),
                "a close is stuck"
            );
            self.close(0, false);
        }
        self.pair.assert_is_empty();
        for it in &self.accounts {
            assert_eq!([it.boxes.get(), it.pages.get()], [0; 2]);
            // What an orphan has insisted on goes back with its owner.
            assert!([0, MIN_BUFFER].contains(&it.reserved.get()));
        }
    }
}

fn simulate(seed: u64) -> Crowd {
    let mut dice = Seed(seed);
    let pair = Pair::on(Path::random(&mut dice), seed);
    pair.set_odds(Odds {
        allocate: dice.pick(&[0, 0, 1, 10]),
        reserve: dice.pick(&[0, 50, 100]),
        insist: dice.pick(&[0, 0, 30]),
    });
    let (at_once, calm) = (dice.pick(&[1, 3, 10, 30]), dice.pick(&[1, 4, 30]));
    let mut crowd = Crowd {
        dice,
        pair,
        programs: Vec::new(),
        diaries: Vec::new(),
        accounts: Vec::new(),
        now_ms: 0,
        outcomes: BTreeSet::new(),
    };
    for _ in 0..3 {
        (0..crowd.dice.roll(4000)).for_each(|_| crowd.step(at_once, calm));
        crowd.deliver_all();
    }
    crowd.close_all();
    crowd
}

fn simulate_each(seeds: std::ops::Range<u64>) {
    let (mut outcomes, mut sockets, mut bytes, mut shortages) = (BTreeSet::new(), 0, 0, 0);
    for seed in seeds {
        let crowd = std::panic::catch_unwind(|| simulate(seed));
        let crowd = crowd.unwrap_or_else(|_| panic!("seed {seed}"));
        outcomes.extend(crowd.outcomes);
        sockets += crowd.diaries.len();
        bytes += crowd.diaries.iter().map(|it| it.written).sum::<usize>();
        shortages += crowd.pair.shortages;
    }
    println!("{sockets} sockets, {bytes} bytes, {shortages} frames without memory");
    // Every state, and each of the four errors that the connections raise themselves.
    assert!(outcomes.len() == 8 + 4 && shortages > 100, "{outcomes:?}");
}

#[test]
fn random_calls_and_faults_lose_nothing() {
    simulate_each(0..300);
}

#[test]
#[ignore = "takes over 10 s"]
fn random_calls_and_faults_lose_nothing_for_many_seeds() {
    simulate_each(300..6000);
}
