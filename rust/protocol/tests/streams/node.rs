// SPDX-License-Identifier: GPL-2.0

//! One end of a channel, with the calls that a program makes on its sockets.

use crate::{
    common::{adapter::Frame, Heap},
    sockets::{Sending, Sockets},
};
use tandem_protocol::{
    check::pattern,
    flow::{Demand, Payload, Traffic},
    stream::{Carrier, Config, End, Gather, Memory, Streams, OPEN_COST},
    wire::{
        frame::{Header, Records, Writer},
        seal::Seals,
        Violation,
    },
};

pub struct Node<M: Memory = Heap> {
    pub streams: Streams<M>,
    pub sockets: Sockets,
    side: usize,
}

impl<M: Memory> Node<M> {
    pub fn new(side: usize, config: Config) -> Self {
        Self {
            streams: Streams::new(config).unwrap(),
            sockets: Sockets::new(config),
            side,
        }
    }

    /// Opens a stream, which may answer one of the peer's. Returns its ID.
    pub fn open(&mut self, answers: Option<usize>) -> usize {
        let id = self.sockets.sending.len();
        // The label's first word selects the stream's bytes.
        let name = (2 * id + self.side) as u64;
        let label = [name, answers.map_or(0, |id| id as u64 + 1), !name];
        let stream = self.streams.open(label).unwrap();
        assert_eq!(self.sockets.outgoing[stream.slot()].replace(id), None);
        self.sockets.sending.push(Sending {
            stream,
            kept: Vec::new(),
            acknowledged: 0,
            sent: 0,
            written: 0,
            end: None,
            stopped: None,
            is_finished: false,
        });
        id
    }

    /// Writes bytes that no other stream or offset has.
    pub fn write(&mut self, id: usize, len: usize) {
        let sender = &mut self.sockets.sending[id];
        let (name, start) = ((2 * id + self.side) as u64, sender.kept.len());
        sender.kept.resize(start + len, 0);
        pattern::fill(name, sender.written as usize, &mut sender.kept[start..]);
        sender.written += len as u64;
        self.streams.write(sender.stream, len as u64);
    }

    pub fn end(&mut self, id: usize, end: End) {
        let sender = &mut self.sockets.sending[id];
        sender.end = sender.end.or(Some(end));
        self.streams.end(sender.stream, end);
    }

    /// Opens a stream, writes `len` bytes and ends it.
    pub fn send(&mut self, len: usize) -> usize {
        let id = self.open(None);
        self.write(id, len);
        self.end(id, End::Clean);
        id
    }

    /// Reads and verifies up to `len` bytes, and grants as many. Returns how many there were.
    pub fn read(&mut self, id: usize, len: usize) -> usize {
        let receiver = &mut self.sockets.receiving[id];
        let name = (2 * id + 1 - self.side) as u64;
        assert_eq!([receiver.label[0], !receiver.label[2]], [name; 2]);
        let offset = receiver.received as usize - receiver.unread.len();
        let len = len.min(receiver.unread.len());
        pattern::verify(name, offset, &receiver.unread[..len]).unwrap();
        receiver.unread.drain(..len);
        self.sockets.held -= len as u64;
        self.streams.grant(receiver.stream, len as u64);
        len
    }

    pub fn stop(&mut self, id: usize) {
        let receiver = &mut self.sockets.receiving[id];
        let used = receiver.received - receiver.unread.len() as u64;
        receiver.stopped = receiver.stopped.or(Some(used));
        self.streams.stop(receiver.stream, used);
    }

    /// If the stream is read to its end, gives back its room. Returns whether it was.
    pub fn close(&mut self, id: usize) -> bool {
        let receiver = &self.sockets.receiving[id];
        let is_over = receiver.end.is_some() && receiver.unread.is_empty();
        self.sockets.held -= if is_over { OPEN_COST } else { 0 };
        is_over
    }
}

impl<M: Memory> Payload for Node<M> {
    fn demand(&self) -> Demand {
        self.streams.demand(&self.sockets)
    }

    fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic) {
        self.streams.fill(&mut self.sockets, frame, traffic);
    }

    fn acknowledge(&mut self, header: &mut Header) {
        self.streams.acknowledge(&self.sockets, header);
    }

    fn receive(
        &mut self,
        header: &Header,
        records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.streams
            .receive(&mut self.sockets, header, records, traffic)
    }
}

impl<M: Memory> Carrier for Node<M> {
    type Chunk = Vec<u8>;
    type Frame = Frame;

    fn take_signal(&mut self) -> bool {
        self.streams.take_signal()
    }

    fn has_gaps(&self) -> bool {
        self.streams.has_gaps()
    }

    fn fill_gaps(&mut self, seals: &Seals, out: &mut impl Gather<Self::Chunk>) -> usize {
        self.streams.fill_gaps(&mut self.sockets, seals, out)
    }

    fn lend(&mut self, _: Option<Frame>) {}
}
