// SPDX-License-Identifier: GPL-2.0

//! The attack on the sockets' connections, while their programs go on with their calls.

use super::{near, opened_in, FaultyLink};
use crate::common::{
    hello,
    owner::{Account, Odds, Owner, Shortage},
    Dice, Heap,
};
use std::{net::SocketAddrV6, rc::Rc};
use tandem_protocol::{
    socket::{self, Error, Id, Kind, Request, MIN_BUFFER, PAGE},
    wire::{
        frame::padded,
        hello::{Hello, Mode},
        segment::{self, End, Segment, LONGEST, WORD},
        MAX_MESSAGE,
    },
};

type Connections = socket::Connections<Heap, Owner>;

const FRAME: usize = 8000;
/// `SO_SNDBUF` and `SO_RCVBUF`.
const BUFFER: usize = 2 * MIN_BUFFER;

/// What the faulty peer knows of the streams, so that most of its segments are valid.
#[derive(Default)]
struct Forger {
    /// The sequence number after the last segment that it has got.
    received: u64,
    /// The slot and number of the last few streams that it has got.
    incoming: [(u16, u64); 4],
    number: u64,
    /// It sends only the longest records, in full frames.
    is_greedy: bool,
    /// For each of its slots that is open: what is left of the record.
    left: [Option<usize>; 4],
}

impl Forger {
    fn add_segment(&mut self, dice: &mut impl Dice, out: &mut segment::Writer<'_>) {
        let (slot, number) = dice.pick(&self.incoming);
        let (slot, number) = (near(dice, slot.into()) as u16, near(dice, number));
        let amount = dice.pick(&[0, 9, 20_001, u64::MAX]);
        let index = dice.roll(self.left.len());
        let ours = near(dice, index as u64) as u16;
        // After a violation, it may be wrong about its own streams.
        if dice.roll(32) == 31 {
            self.left[index] = self.left[index].xor(Some(0));
        }
        let segment = match (dice.roll(16), &mut self.left[index]) {
            (15, _) if dice.roll(4) == 3 => Segment::Stop {
                slot,
                number,
                used: amount,
            },
            (15, _) => Segment::Window {
                slot,
                number,
                limit: amount,
            },
            (14, left @ Some(_)) => {
                *left = None;
                let end = dice.pick(&[End::Clean, End::Clean, End::Abort, End::Continued]);
                Segment::End { slot: ours, end }
            }
            (_, Some(left)) => return add_data(dice, out, ours, left, self.is_greedy),
            (_, left) => {
                (*left, self.number) = (Some(0), self.number + 1);
                // A request of each kind, an answer, and neither.
                let purpose = dice.pick(&[1, 0x101, 2, 2, 0x201, 0]);
                Segment::Open {
                    slot: ours,
                    number: near(dice, self.number),
                    label: [purpose, slot.into(), number].map(|it| near(dice, it)),
                }
            }
        };
        out.segment(segment);
    }
}

fn add_data(
    dice: &mut impl Dice,
    out: &mut segment::Writer<'_>,
    slot: u16,
    left: &mut usize,
    is_greedy: bool,
) {
    let most = if is_greedy {
        FRAME
    } else {
        dice.pick(&[WORD, 64, 400, FRAME])
    };
    let most = most.min(out.room() - WORD);
    let mut words = Vec::new();
    while words.len() < most && (*left != 0 || words.is_empty() || dice.roll(3) != 0) {
        let mut word = u64::MAX;
        if *left == 0 {
            let longest = dice.pick(&[9, 9, 9, 300, 300, 300, 20_000, MAX_MESSAGE + 1]);
            let len = if is_greedy {
                MAX_MESSAGE
            } else {
                dice.between(0, longest)
            };
            (word, *left) = (near(dice, len as u64), WORD + padded(len));
        }
        *left -= WORD;
        words.extend(word.to_le_bytes());
    }
    let len = words.len();
    out.segment(Segment::Data { slot, len });
    out.data(words.len()).copy_from_slice(&words);
}

/// Makes a call that the kernel could make now. Returns whether it read anything.
fn call(dice: &mut impl Dice, end: &mut Connections, id: Id) -> bool {
    let it = end.get(id).unwrap();
    let account = it.owner.account.clone();
    match (dice.roll(32), it.peek()) {
        _ if !it.was_answered() => _ = end.answer(id),
        // Some sockets stay in the backlog.
        _ if !account.is_attached.get() && it.request.client.port() % 2 == 1 => {}
        _ if !account.is_attached.get() => end.edit_owner(id, |_| account.is_attached.set(true)),
        (0..16, Some(len)) => {
            assert!(len <= it.unread() && (len == 0 || it.bytes(len - 1, 1).len() == 1));
            end.consume(id, dice.between(0, len), BUFFER);
            return true;
        }
        (16..28, _) if !it.is_write_shut() => {
            let len = dice.between(1, 3000);
            let len = len.min(end.room(id, len, BUFFER));
            if len != 0 && end.draft(id, len, |piece| piece.len()).is_some() {
                end.commit(id);
            }
        }
        (28, _) => end.want(id, dice.pick(&[0, BUFFER, usize::MAX])),
        (29, _) => end.shut_down(id, dice.roll(2) == 1, dice.roll(2) == 1),
        _ => {}
    }
    false
}

/// Attacks a channel's connections, as their server and their client at once. After each violation it
/// reconnects, and sometimes resets the channel first. Returns how many reads got something.
pub fn sockets(dice: &mut impl Dice, steps: usize) -> usize {
    let hello = Hello {
        frame_size: FRAME as u32,
        ..hello(Mode::Sockets)
    };
    let (mut link, mut forger, mut reads) = (FaultyLink::new(&hello), Forger::default(), 0);
    let (mut end, shortage) = (Connections::new().unwrap(), Shortage::new(0));
    let (mut held, mut accounts) = (Vec::<Id>::new(), Vec::<Rc<Account>>::new());
    let [allocate, reserve, insist] = [(); 3].map(|()| dice.pick(&[0, 0, 10]));
    shortage.odds.set(Odds {
        allocate,
        reserve,
        insist,
    });
    forger.is_greedy = dice.roll(4) == 3;
    end.streams().unwrap().connect(FRAME, None);
    for _ in 0..steps {
        for frame in link.drain(&mut end) {
            for (slot, number, _) in opened_in(&frame, &mut forger.received) {
                forger.incoming[number as usize % 4] = (slot, number);
            }
        }
        let index = dice.roll(8);
        match (dice.roll(32), held.get(index)) {
            (0..10, _) => {
                let is_accepted =
                    link.send(dice, &mut end, (1 << 30, forger.received), |dice, frame| {
                        let mut out = segment::Writer::new(frame.space());
                        for _ in 0..dice.roll(3) {
                            if out.room() >= LONGEST {
                                forger.add_segment(dice, &mut out);
                            }
                        }
                        let unused = out.room();
                        frame.leave(unused);
                    });
                while let Some((stream, mut request)) = end.next_request() {
                    request.client.set_port(dice.pick(&[0, 0, 1]));
                    let owner = Owner::new(&shortage, false);
                    accounts.push(owner.account.clone());
                    let id = end.admit(stream, request, owner);
                    id.filter(|_| dice.roll(4) != 3).map(|id| end.answer(id));
                    held.extend(id);
                }
                if !is_accepted {
                    if dice.roll(32) == 31 {
                        end.reset(Error::Reset);
                        forger = Forger::default();
                    }
                    link = FaultyLink::new(&hello);
                    end.streams().unwrap().connect(FRAME, None);
                }
            }
            (10, None) => {
                let client = SocketAddrV6::new(1.into(), 2, 0, 0);
                let kind = dice.pick(&[Kind::Stream, Kind::SeqPacket]);
                let owner = Owner::new(&shortage, true);
                accounts.push(owner.account.clone());
                held.extend(end.connect(
                    owner,
                    Request {
                        kind,
                        client,
                        port: 3,
                    },
                ));
            }
            (10, Some(_)) => end.release(held.remove(index)),
            (11, _) => end.streams().unwrap().send_completed(),
            (_, Some(&id)) => reads += usize::from(call(dice, &mut end, id)),
            (_, None) => {}
        }
        accounts.retain(|it| it.boxes.get() + it.pages.get() != 0);
        for it in &accounts {
            // A frame's pages are allocated before its window is checked.
            let most = match it.is_attached.get() {
                true => MAX_MESSAGE + BUFFER + 4 * PAGE,
                false => MIN_BUFFER,
            };
            assert!(it.pages.get() <= (most + FRAME).div_ceil(PAGE));
        }
    }
    drop(end.close(Error::Reset));
    held.into_iter().for_each(|id| end.release(id));
    assert_eq!([end.active(), end.orphans(), end.undelivered()], [0; 3]);
    assert!(accounts
        .iter()
        .all(|it| it.boxes.get() + it.pages.get() == 0));
    reads
}
