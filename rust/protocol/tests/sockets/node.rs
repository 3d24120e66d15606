// SPDX-License-Identifier: GPL-2.0

//! The two ends of a channel, and the system calls on their sockets. Node 0 has the clients.

use crate::common::{
    adapter::Frame,
    owner::{Account, Counted, Odds, Owner, Shortage},
    pair::{self, Path},
    Heap,
};
use std::{collections::VecDeque, net::SocketAddrV6, rc::Rc};
use tandem_protocol::{
    flow::{Demand, Payload, Traffic},
    socket::{self, Connection, Error, Id, Kind, Request, State},
    stream::{Carrier, Gather, Memory, Streams},
    wire::{
        frame::{Header, Records, Writer},
        seal::Seals,
        Violation,
    },
};

pub type Connections = socket::Connections<Heap, Owner>;
pub type Pair = pair::Pair<Node>;

pub const KINDS: [Kind; 2] = [Kind::Stream, Kind::SeqPacket];
/// The default of `SO_SNDBUF` and `SO_RCVBUF`.
pub const BUFFER: usize = 1 << 20;
/// Requests for this port are refused.
pub const CLOSED_PORT: u16 = 0;

pub struct Socket {
    pub side: usize,
    pub id: Id,
    pub account: Rc<Account>,
    /// The part of the account's items that belongs to the channel's table.
    pub table_items: usize,
}

impl Socket {
    fn new(side: usize, id: Id, account: Rc<Account>) -> Self {
        let table_items = account.items.get();
        Self {
            side,
            id,
            account,
            table_items,
        }
    }

    /// Checks that it holds at most one page and a small index in each direction.
    pub fn assert_is_small(&self) {
        let (pages, items) = (self.account.pages.get(), self.account.items.get());
        assert!(pages <= 2, "an idle socket has {pages} pages");
        assert!(
            items - self.table_items <= 2 * 64,
            "an idle socket has {items} items"
        );
    }
}

pub struct Node {
    pub connections: Connections,
    pub shortage: Rc<Shortage>,
    /// The requests that have arrived, each with its unanswered socket unless it was refused.
    pub arrivals: VecDeque<(Request, Option<Socket>)>,
}

impl Node {
    /// How many connections are active, orphans and undelivered.
    pub fn counts(&self) -> [usize; 3] {
        let it = &self.connections;
        [it.active(), it.orphans(), it.undelivered()]
    }
}

impl pair::Peer for Node {
    fn streams(&mut self) -> &mut Streams<impl Memory> {
        self.connections.streams().unwrap()
    }

    fn after_frame(&mut self) {
        while let Some((stream, request)) = self.connections.next_request() {
            let owner = Owner::new(&self.shortage, false);
            let (account, mut id) = (owner.account.clone(), None);
            match request.port {
                CLOSED_PORT => self.connections.refuse(stream),
                _ => id = self.connections.admit(stream, request, owner),
            }
            let socket = id.map(|id| Socket::new(1, id, account));
            self.arrivals.push_back((request, socket));
        }
    }
}

impl Payload for Node {
    fn demand(&self) -> Demand {
        self.connections.demand()
    }

    fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic) {
        self.connections.fill(frame, traffic);
    }

    fn acknowledge(&mut self, header: &mut Header) {
        self.connections.acknowledge(header);
    }

    fn receive(
        &mut self,
        header: &Header,
        records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.connections.receive(header, records, traffic)
    }
}

impl Carrier for Node {
    type Chunk = Counted<[u8]>;
    type Frame = Frame;

    fn take_signal(&mut self) -> bool {
        self.connections.take_signal()
    }

    fn has_gaps(&self) -> bool {
        self.connections.has_gaps()
    }

    fn fill_gaps(&mut self, seals: &Seals, out: &mut impl Gather<Self::Chunk>) -> usize {
        self.connections.fill_gaps(seals, out)
    }

    fn lend(&mut self, frame: Option<Frame>) {
        self.connections.lend(frame);
    }
}

/// A request whose client has `number` as its address.
pub fn request(kind: Kind, number: usize, port: u16) -> Request {
    let client = SocketAddrV6::new((number as u128).into(), 40_000, 0, 0);
    Request { kind, client, port }
}

impl Pair {
    pub fn new() -> Self {
        Self::on(Path::USUAL, 0)
    }

    pub fn on(path: Path, seed: u64) -> Self {
        let nodes = [seed, !seed].map(|seed| Node {
            connections: Connections::new().unwrap(),
            shortage: Shortage::new(seed),
            arrivals: VecDeque::new(),
        });
        Self::of(nodes, path)
    }

    pub fn set_odds(&self, odds: Odds) {
        self.nodes.iter().for_each(|it| it.shortage.odds.set(odds));
    }

    /// Lets every connection see the time, as the kernel's timer does.
    pub fn tick(&mut self, now_ms: u64) {
        for Node { connections, .. } in &mut self.nodes {
            for id in connections.ids() {
                while connections.return_frame(id) {}
                connections.tick(id, now_ms, true);
            }
        }
    }

    pub fn at(&mut self, socket: &Socket) -> &mut Connections {
        &mut self.nodes[socket.side].connections
    }

    pub fn get(&self, socket: &Socket) -> &Connection<Owner> {
        self.nodes[socket.side].connections.get(socket.id).unwrap()
    }

    pub fn status(&self, socket: &Socket) -> (State, Option<Error>) {
        (self.get(socket).state(), socket.account.error.get())
    }

    pub fn connect(&mut self, request: Request) -> Option<Socket> {
        let owner = Owner::new(&self.nodes[0].shortage, true);
        let account = owner.account.clone();
        let id = self.nodes[0].connections.connect(owner, request)?;
        Some(Socket::new(0, id, account))
    }

    /// A client and its server, which has not answered.
    pub fn ask(&mut self, kind: Kind) -> [Socket; 2] {
        let client = self.connect(request(kind, 1, 80)).unwrap();
        self.settle();
        [client, self.arrival()]
    }

    pub fn arrival(&mut self) -> Socket {
        self.nodes[1].arrivals.pop_front().unwrap().1.unwrap()
    }

    pub fn attach(&mut self, socket: &Socket, is_attached: bool) {
        let edit = |it: &mut Owner| it.account.is_attached.set(is_attached);
        self.at(socket).edit_owner(socket.id, edit);
    }

    /// A client and its server, which has accepted it.
    pub fn establish(&mut self, kind: Kind) -> [Socket; 2] {
        let [client, server] = self.ask(kind);
        assert!(self.at(&server).answer(server.id));
        self.attach(&server, true);
        self.finish();
        [client, server]
    }

    pub fn shut_write(&mut self, socket: &Socket) {
        self.at(socket).shut_down(socket.id, false, true);
    }

    pub fn close(&mut self, socket: &Socket) {
        if !socket.account.is_attached.get() {
            self.at(socket).abort(socket.id, None);
        }
        self.attach(socket, false);
        self.at(socket).release(socket.id);
    }

    /// How many of `len` bytes the next record may have, or `None` if the writer must sleep.
    pub fn room(
        &mut self,
        socket: &Socket,
        len: usize,
        limit: usize,
    ) -> Result<Option<usize>, Error> {
        let has_messages = self.get(socket).request.kind == Kind::SeqPacket;
        match self.at(socket).room(socket.id, len, limit) {
            0 => Ok(None),
            room if has_messages && len > room => {
                self.at(socket).stretch(socket.id, len).map(|()| Some(len))
            }
            room => Ok(Some(len.min(room))),
        }
    }

    /// Drafts up to `len` bytes, of which only `bytes` can be copied. Returns how many were, or `None`
    /// if it has supplied a page instead.
    pub fn draft(
        &mut self,
        socket: &Socket,
        len: usize,
        mut bytes: &[u8],
    ) -> Result<Option<usize>, Error> {
        let fill = |piece: &mut [u8]| std::io::Read::read(&mut bytes, piece).unwrap();
        let added = self.at(socket).draft(socket.id, len, fill);
        if added.is_none() {
            let page = socket.account.page(socket::PAGE);
            self.at(socket).supply(socket.id, page)?;
        }
        Ok(added)
    }

    /// Writes one record, unless that would block. Returns its length.
    pub fn write(&mut self, socket: &Socket, bytes: &[u8]) -> Option<usize> {
        let len = self.room(socket, bytes.len(), BUFFER).unwrap()?;
        assert_eq!(self.draft(socket, len, bytes), Ok(Some(len)));
        self.at(socket).commit(socket.id);
        Some(len)
    }

    /// Up to `len` bytes of the next message, or of the stream.
    pub fn peek(&self, socket: &Socket, len: usize) -> Option<Vec<u8>> {
        let (len, mut bytes) = (self.get(socket).peek()?.min(len), Vec::new());
        while bytes.len() < len {
            let piece = self.get(socket).bytes(bytes.len(), len - bytes.len());
            assert!(!piece.is_empty());
            bytes.extend_from_slice(piece);
        }
        Some(bytes)
    }

    pub fn read(&mut self, socket: &Socket, len: usize) -> Option<Vec<u8>> {
        let bytes = self.peek(socket, len)?;
        self.at(socket).consume(socket.id, bytes.len(), BUFFER);
        Some(bytes)
    }

    /// Checks that a heartbeat leaves no connection and no stream.
    pub fn assert_is_empty(&mut self) {
        self.finish();
        self.finish();
        let free = Connections::new().unwrap().streams().unwrap().free();
        for node in &mut self.nodes {
            assert_eq!(node.counts(), [0; 3]);
            let it = &mut node.connections;
            assert!(it.ids().all(|id| it.get(id).is_none()) && !it.has_timeouts());
            assert_eq!(it.streams().unwrap().free(), free);
        }
    }
}
