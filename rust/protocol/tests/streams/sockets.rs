// SPDX-License-Identifier: GPL-2.0

//! An application with a buffer for each stream. It checks each call that it gets.

use std::ops::Range;
use tandem_protocol::{
    flow::Traffic,
    stream::{Application, Config, End, Incoming, Label, Outgoing, OPEN_COST},
    wire::Violation,
};

pub struct Sending {
    pub stream: Outgoing,
    /// The bytes from `acknowledged` to `written`.
    pub kept: Vec<u8>,
    pub acknowledged: u64,
    pub sent: u64,
    pub written: u64,
    pub end: Option<End>,
    /// How many bytes the receiver had used when it stopped the stream.
    pub stopped: Option<u64>,
    pub is_finished: bool,
}

pub struct Receiving {
    pub stream: Incoming,
    pub label: Label,
    pub unread: Vec<u8>,
    pub received: u64,
    pub end: Option<End>,
    /// How many bytes were used when this end stopped the stream.
    pub stopped: Option<u64>,
}

/// A stream's *ID* is its index in `sending` at one end, and in `receiving` at the other.
pub struct Sockets {
    config: Config,
    pub sending: Vec<Sending>,
    pub receiving: Vec<Receiving>,
    /// The ID of each slot's stream.
    pub outgoing: Vec<Option<usize>>,
    incoming: Vec<Option<usize>>,
    /// How many incoming streams have not ended.
    pub open: usize,
    /// How much of the room is taken, and the most that ever was.
    pub held: u64,
    pub most_held: u64,
    pub is_waiting: bool,
    /// How many more pieces of data there is memory for, before one finds none.
    pub shortage_in: Option<usize>,
    /// The ID and length of each piece of data, in the order of arrival.
    pub arrivals: Vec<(usize, usize)>,
}

impl Sockets {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            sending: Vec::new(),
            receiving: Vec::new(),
            outgoing: vec![None; config.streams.into()],
            incoming: vec![None; config.streams.into()],
            open: 0,
            held: 0,
            most_held: 0,
            is_waiting: false,
            shortage_in: None,
            arrivals: Vec::new(),
        }
    }

    fn sender(&mut self, stream: Outgoing) -> &mut Sending {
        &mut self.sending[self.outgoing[stream.slot()].unwrap()]
    }

    fn hold(&mut self, len: u64) {
        self.held += len;
        self.most_held = self.most_held.max(self.held);
        assert!(self.held <= self.config.room, "the room is exceeded");
    }
}

impl Application for Sockets {
    type Chunk = Vec<u8>;

    fn piece(
        &mut self,
        stream: Outgoing,
        offset: u64,
        len: usize,
    ) -> Option<(&mut Vec<u8>, Range<usize>)> {
        let sender = self.sender(stream);
        assert!(offset >= sender.acknowledged && offset + len as u64 <= sender.sent);
        let start = (offset - sender.acknowledged) as usize;
        Some((&mut sender.kept, start..start + len.min(3000)))
    }

    fn sent(&mut self, stream: Outgoing, offset: u64, _: &mut Traffic) {
        let sender = self.sender(stream);
        assert!(sender.sent < offset && offset <= sender.written);
        assert_eq!(sender.stopped, None, "a stopped stream sends new bytes");
        sender.sent = offset;
    }

    fn acknowledged(&mut self, stream: Outgoing, offset: u64) {
        let sender = self.sender(stream);
        assert!(sender.acknowledged < offset && offset <= sender.sent);
        sender.kept.drain(..(offset - sender.acknowledged) as usize);
        sender.acknowledged = offset;
    }

    fn stopped(&mut self, stream: Outgoing, used: u64) {
        assert_eq!(self.sender(stream).stopped.replace(used), None);
    }

    fn finished(&mut self, stream: Outgoing) {
        let sender = self.sender(stream);
        assert_eq!(sender.acknowledged, sender.sent);
        (sender.is_finished, sender.kept) = (true, Vec::new());
        self.outgoing[stream.slot()] = None;
    }

    fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    fn room(&self) -> u64 {
        self.config.room - self.held
    }

    fn opened(&mut self, stream: Incoming, label: Label) -> Result<(), Violation> {
        let id = self.receiving.len();
        assert_eq!(self.incoming[stream.slot()].replace(id), None);
        self.receiving.push(Receiving {
            stream,
            label,
            unread: Vec::new(),
            received: 0,
            end: None,
            stopped: None,
        });
        self.open += 1;
        self.hold(OPEN_COST);
        Ok(())
    }

    fn make_room(&mut self, _: usize, _: usize) -> bool {
        let left = self.shortage_in;
        self.shortage_in = left.and_then(|it| it.checked_sub(1));
        left != Some(0)
    }

    fn received(
        &mut self,
        stream: Incoming,
        data: &[u8],
        _: &mut Traffic,
    ) -> Result<(), Violation> {
        let id = self.incoming[stream.slot()].unwrap();
        let receiver = &mut self.receiving[id];
        assert_eq!(receiver.stream, stream);
        let (start, len) = (receiver.unread.len(), data.len());
        assert!(
            (start + len) as u64 <= self.config.window,
            "a window is exceeded"
        );
        receiver.unread.extend(data);
        receiver.received += len as u64;
        self.arrivals.push((id, len));
        self.hold(len as u64);
        Ok(())
    }

    fn ended(&mut self, stream: Incoming, end: End) -> Result<(), Violation> {
        let receiver = &mut self.receiving[self.incoming[stream.slot()].take().unwrap()];
        assert_eq!(receiver.stream, stream);
        receiver.end = Some(end);
        self.open -= 1;
        Ok(())
    }
}
