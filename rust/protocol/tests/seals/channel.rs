// SPDX-License-Identifier: GPL-2.0

//! On a channel, only the genuine next frame opens.

use crate::{
    common::{hello, sender::Sender, Dice, Heap, Seed},
    packets::{open, send, Packets},
};
use tandem_protocol::{
    channel::{Access, Channel, Next},
    check::pattern,
    flow::Link,
    wire::{
        frame::HEADER,
        hello::{Hello, Mode},
        seal::{Seals, SEAL},
        segment::WORD,
    },
};

const MTU: usize = 256;
const FRAME_SIZE: usize = 32 << 10;
/// The connection's first frame, and the one that starts the transfer.
const OPENING: usize = 2;

/// The frames in which a channel has sent some messages, and the channel that has yet to get them.
struct Recording {
    frames: Vec<Vec<u8>>,
    receiver: Channel<Heap>,
    link: Link,
}

impl Recording {
    /// After the opening, each message has a frame of its own.
    fn new(messages: &[Vec<u8>], mut seals: Seals) -> Self {
        let hello = Hello {
            frame_size: FRAME_SIZE as u32,
            window: 64,
            ..hello(Mode::Channel)
        };
        let [mut writer, mut receiver] = [1, 2].map(|it| Channel::new(72 << 12, it).unwrap());
        let [mut sender, mut back] = [(); 2].map(|()| Sender::new(&hello, &hello));
        writer.streams.connect(FRAME_SIZE, None);
        receiver.streams.connect(FRAME_SIZE, None);
        let mut frames = vec![send(&mut sender, &mut seals, &mut writer).unwrap()];
        back.send(&mut receiver);
        sender.link.receive(&back.frames[0], &mut writer).unwrap();

        let file = writer.open(Access::Write).unwrap();
        for message in [vec![0]].iter().chain(messages) {
            writer.prepare_write(file).unwrap();
            assert!(writer.has_room(message.len()));
            let mut rest = &message[..];
            while !rest.is_empty() {
                let piece = writer.draft(message.len() - rest.len(), rest.len());
                std::io::Read::read_exact(&mut rest, piece).unwrap();
            }
            writer.commit(file, message.len());
            frames.push(send(&mut sender, &mut seals, &mut writer).unwrap());
            writer.streams.send_completed();
        }
        Self {
            frames,
            receiver,
            link: back.link,
        }
    }

    /// Delivers `frames`, and returns the messages after the opening.
    fn read(mut self, mut seals: Seals) -> Vec<Vec<u8>> {
        for sealed in &self.frames {
            let frame = open(&mut seals, sealed).unwrap();
            self.link.receive(&frame, &mut self.receiver).unwrap();
        }
        let (file, mut messages) = (self.receiver.open(Access::Read).unwrap(), Vec::new());
        while let Some(Next::Bytes(len)) = self.receiver.prepare_read(file).unwrap() {
            messages.push(self.receiver.bytes(0, len).to_vec());
            self.receiver.consume(file, len);
        }
        messages.split_off(1)
    }
}

/// Messages whose sealed frames have these lengths.
fn messages(lengths: &[usize], mtu: usize) -> Vec<Vec<u8>> {
    let message = |(number, len): (u64, &usize)| {
        // A word each announces the data and the message.
        let mut bytes = vec![0; len - len.div_ceil(mtu) * SEAL - HEADER - 2 * WORD];
        pattern::fill(number, 0, &mut bytes);
        bytes
    };
    (0..).zip(lengths).map(message).collect()
}

/// Whether `send` opens after the genuine `earlier` frames.
fn opens(mut seals: Seals, earlier: &[Vec<u8>], send: &[u8]) -> bool {
    assert!(earlier
        .iter()
        .all(|frame| open(&mut seals, frame).is_some()));
    open(&mut seals, send).is_some()
}

/// Tries every SEND of up to four packets in place of each frame. Returns how many there were, and
/// how many opened besides the genuine sequence of packets.
fn forgeries(frames: &[Vec<u8>], seals: fn() -> Seals) -> (usize, usize) {
    let (mut tried, mut opened) = (0, 0);
    Packets::of(frames, MTU).each_send(4, |send| {
        for next in OPENING..=frames.len() {
            tried += 1;
            opened += usize::from(opens(seals(), &frames[..next], send));
        }
    });
    (tried, opened - (frames.len() - OPENING))
}

fn each_packet() -> Seals {
    Seals::for_each_packet(MTU)
}

/// Frames end a word before a packet's end, at it, or as soon after it as they can: a word and a seal.
const LENGTHS: [usize; 8] = [56, 248, 256, 272, 504, 512, 528, 768];

#[test]
fn no_other_sequence_of_the_packets_of_three_frames_opens() {
    let mut total = 0;
    for choice in 0..LENGTHS.len().pow(3) {
        let lengths = [1, 8, 64].map(|place| LENGTHS[choice / place % 8]);
        let plain = messages(&lengths, MTU);
        let frames = Recording::new(&plain, each_packet()).frames;
        assert!(frames[OPENING..].iter().map(Vec::len).eq(lengths));

        // These messages consist of the seals that their own frames get.
        let packets = frames[OPENING..].iter().flat_map(|it| it.chunks(MTU));
        let mut seals = packets.flat_map(|it| &it[it.len() - SEAL..]).cycle();
        let imitate = |message: &Vec<u8>| seals.by_ref().take(message.len()).copied().collect();
        let imitations = plain.iter().map(imitate).collect();

        for messages in [plain, imitations] {
            let recording = Recording::new(&messages, each_packet());
            let (tried, forged) = forgeries(&recording.frames, each_packet);
            assert_eq!(forged, 0, "{lengths:?}");
            assert_eq!(recording.read(each_packet()), messages);
            total += tried;
        }
    }
    println!("{total} SENDs");
}

#[test]
fn no_damaged_long_frame_opens() {
    for seed in 0..100 {
        let dice = &mut Seed(seed);
        let mtu = 256 << dice.roll(5);
        let seals = || Seals::for_each_packet(mtu);
        let usual = 8 * dice.between(mtu / 4, FRAME_SIZE / 8);
        let lengths = [(); 6].map(|()| dice.pick(&[usual, usual, usual - mtu, 2 * mtu, 64]));
        let messages = messages(&lengths, mtu);
        let recording = Recording::new(&messages, seals());
        let frames = &recording.frames;
        let packets = Packets::of(frames, mtu);
        for _ in 0..1000 {
            let [next, other] = [(); 2].map(|()| dice.between(OPENING, frames.len() - 1));
            let send = packets.damage(&frames[next], &frames[other], dice);
            let is_open = opens(seals(), &frames[..next], &send);
            assert_eq!(is_open, send == frames[next], "seed {seed}");
        }
        assert_eq!(recording.read(seals()), messages);
    }
}

#[test]
fn a_trailer_alone_would_give_a_reader_wrong_bytes() {
    let messages = messages(&[768; 2], usize::MAX);
    let mut recording = Recording::new(&messages, Seals::default());
    let frames = &mut recording.frames;
    assert!(forgeries(frames, Seals::default).1 > 0);

    let (first, second) = (frames[OPENING].clone(), &frames[OPENING + 1]);
    let spliced = [&first[..MTU], &second[MTU..]].concat();
    assert!(opens(Seals::default(), &frames[..=OPENING], &spliced));

    // The sequence number would give away that head, but nothing gives away a middle.
    frames[OPENING + 1][MTU..2 * MTU].copy_from_slice(&first[MTU..2 * MTU]);
    let read = recording.read(Seals::default());
    assert!(read[1].len() == messages[1].len() && read[1] != messages[1]);
}
