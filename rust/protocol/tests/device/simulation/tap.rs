// SPDX-License-Identifier: GPL-2.0

//! Decodes the frames of one direction, so that the checks know what has arrived without asking the
//! channel.

use tandem_protocol::wire::{
    frame::{self, padded, ALTERNATE},
    segment::{Reader, Segment, WORD},
};

pub enum Arrival {
    Open,
    Message(Vec<u8>),
    End,
}

#[derive(Default)]
pub struct Tap {
    /// The start of the next message.
    fragment: Vec<u8>,
}

impl Tap {
    pub fn decode(&mut self, frame: &[u8]) -> Vec<Arrival> {
        let (header, records) = frame::parse(frame).unwrap();
        let mut arrivals = Vec::new();
        if header.flags.get() & ALTERNATE != 0 {
            return arrivals;
        }
        let mut segments = Reader::new(records.content()).unwrap();
        while let Some(segment) = segments.segment().unwrap() {
            match segment {
                Segment::Open { .. } => {
                    self.fragment.clear();
                    arrivals.push(Arrival::Open);
                }
                Segment::Data { len, .. } => {
                    self.fragment.extend(segments.data(len));
                    arrivals.extend(std::iter::from_fn(|| self.message()).map(Arrival::Message));
                }
                Segment::End { .. } => arrivals.push(Arrival::End),
                _ => {}
            }
        }
        arrivals
    }

    fn message(&mut self) -> Option<Vec<u8>> {
        let (len, rest) = self.fragment.split_first_chunk()?;
        let len = u64::from_le_bytes(*len) as usize;
        let (message, padding) = rest.get(..padded(len))?.split_at(len);
        assert!(padding.iter().all(|&it| it == 0), "padding holds old data");
        let message = message.to_vec();
        self.fragment.drain(..WORD + padded(len));
        Some(message)
    }
}
