// SPDX-License-Identifier: GPL-2.0

//! Many streams over one connection after another.
//!
//! A *stream* carries bytes in one direction. It has a number that is never used again, a label, and
//! an [`End`]. Its receiver can stop it. A conversation is a stream and another that answers it.
//!
//! - **Once and in order.** Each end keeps a log of the segments that it has sent. On a new
//!   connection it learns how far the peer got, and continues from there.
//! - **A window for each stream.** A receiver that does not read stops only that stream.
//! - **Fair service.** Streams that can send take turns of [`Config::quantum`] bytes.
//! - **Bounded memory.** The tables have a fixed size, and all streams together never send more than
//!   the receiver has [room](Application::room) for.
//!
//! [`Streams`] holds no data. The [`Application`] above it owns the buffers.

mod allowance;
mod application;
mod carrier;
mod deque;
mod gaps;
mod loans;
mod log;
mod receivers;
mod senders;

pub use crate::wire::segment::{End, Label};
pub use application::{Application, Config, Incoming, Memory, Outgoing, OPEN_COST};
pub use carrier::Carrier;
pub use gaps::Gather;
pub use loans::{Loan, Loans, Place, LOANS};

use crate::{
    flow::{Demand, Traffic},
    wire::{
        frame::{self, Header, Records, ACKNOWLEDGE_NOW, HEADER},
        require,
        seal::Seals,
        segment::{self, Segment, LONGEST, WORD},
        Violation,
    },
};
use allowance::{Allowance, Steps};
use gaps::Gaps;
use log::{Data, Entry, Log};
use receivers::Receivers;
use senders::Senders;

const NO_ROOM: &str = "the peer sent data beyond the advertised limit";

/// [`Application::make_room`] has failed. The peer is not at fault, and the next connection brings the
/// data again.
pub const NO_MEMORY: Violation = Violation("there is no memory for a stream's data");

/// The state of the current connection.
#[derive(Default)]
struct Connection {
    frame_size: usize,
    /// The peer's first frame has said where to continue.
    is_resumed: bool,
    /// The sequence number that the last `ACKNOWLEDGE_NOW` covered.
    asked: u64,
    /// A signalled send is in flight. Small writes wait for its completion, and then share a frame.
    is_batching: bool,
    /// This end has sent segments since it last received any. If it sends again, the traffic is a
    /// stream and not request and reply, so batching pays.
    is_streaming: bool,
    is_signal_due: bool,
    is_acknowledgement_due: bool,
    goodbye: Goodbye,
}

/// Whether either end is leaving the channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Goodbye {
    /// Neither is.
    #[default]
    None,
    /// This end will say so in its next frame.
    Due,
    /// This end has said so.
    Sent,
    /// The peer has said so.
    Received,
}

/// One end's streams in both directions.
pub struct Streams<M: Memory> {
    senders: Senders<M>,
    receivers: Receivers<M>,
    log: Log<M>,
    gaps: Gaps<M>,
    /// The sequence number of the peer's next segment, and the last acknowledgement of it.
    received: u64,
    confirmed: u64,
    /// What all incoming streams together may send.
    allowance: Allowance,
    /// The `limit` of the peer's last frame, extended to 64 bits.
    peer_limit: u64,
    steps: Steps,
    connection: Connection,
}

impl<M: Memory> Streams<M> {
    /// Allocates the tables, or returns `None`. Both ends must have the same `config`.
    pub fn new(config: Config) -> Option<Self> {
        Some(Self {
            senders: Senders::new(&config)?,
            receivers: Receivers::new(&config)?,
            log: Log::new()?,
            gaps: Gaps::new()?,
            received: 0,
            confirmed: 0,
            allowance: Allowance::new(0),
            peer_limit: 0,
            steps: Steps::new(config.room, OPEN_COST),
            connection: Connection::default(),
        })
    }

    /// Forgets every stream, to start again with another peer.
    pub fn reset(&mut self) {
        self.senders.clear();
        self.receivers.clear();
        self.log.clear();
        self.gaps.clear();
        (self.received, self.confirmed, self.peer_limit) = (0, 0, 0);
        (self.allowance, self.connection) = (Allowance::new(0), Connection::default());
    }

    /// How many more streams can be opened now.
    #[inline]
    pub fn free(&self) -> usize {
        self.senders.free()
    }

    /// Opens a stream, unless [`Self::free`] is 0. It can send at once.
    pub fn open(&mut self, label: Label) -> Option<Outgoing> {
        self.senders.open(label)
    }

    /// The application has `len` more bytes of `stream`, which is a whole number of words.
    #[inline]
    pub fn write(&mut self, stream: Outgoing, len: u64) {
        self.senders.write(stream, len);
    }

    /// Ends `stream` after the bytes that were written. Only its first end counts.
    pub fn end(&mut self, stream: Outgoing, end: End) {
        self.senders.end(stream, end);
    }

    /// Aborts `stream`, after the bytes that its window already allows. If it has a clean end and
    /// loses no byte, that end stays. It must not be written to again.
    pub fn abort(&mut self, stream: Outgoing) {
        self.senders.abort(stream);
    }

    /// The number of `stream`, as its receiver knows it. It is never 0.
    pub fn number(&self, stream: Outgoing) -> u64 {
        self.senders.number(stream)
    }

    /// Moves the window of `stream` on by `len` bytes. It does nothing once the stream has ended.
    pub fn grant(&mut self, stream: Incoming, len: u64) {
        self.receivers.grant(stream, len);
    }

    /// Tells the sender of `stream` to abort it, and that `used` bytes of it were used. Bytes that are
    /// on their way still arrive. It does nothing once the stream has ended.
    pub fn stop(&mut self, stream: Incoming, used: u64) {
        self.receivers.stop(stream, used);
    }

    /// A number that grows whenever the peer acknowledges something.
    #[inline]
    pub fn acknowledged(&self) -> u64 {
        self.log.acknowledged()
    }

    /// Makes a frame due if anything has arrived since the last acknowledgement.
    pub fn acknowledge_soon(&mut self) {
        self.connection.is_acknowledgement_due |= self.confirmed != self.received;
    }

    /// Tells the peer, in the next frame of this connection, that this end leaves for good.
    pub fn say_goodbye(&mut self) {
        self.connection.goodbye = Goodbye::Due;
        self.connection.is_acknowledgement_due = true;
    }

    /// Whether either end is leaving.
    #[inline]
    pub fn goodbye(&self) -> Goodbye {
        self.connection.goodbye
    }
}

/// The side that faces the connection. The application's [`Payload`](crate::flow::Payload) calls these.
impl<M: Memory> Streams<M> {
    /// Starts a new connection. Its frames have a gap for each run of data of at least `gap` bytes, which
    /// [`Self::fill_gaps`] must fill. With `None`, they have no gaps.
    pub fn connect(&mut self, frame_size: usize, gap: Option<usize>) {
        self.gaps.allow_from(gap.unwrap_or(usize::MAX));
        self.connection = Connection {
            frame_size,
            is_acknowledgement_due: true,
            ..Connection::default()
        };
    }

    /// Whether the frame just written must be posted as signalled. The caller then reports its
    /// completion with [`Self::send_completed`].
    #[inline]
    pub fn take_signal(&mut self) -> bool {
        core::mem::take(&mut self.connection.is_signal_due)
    }

    /// See [`Carrier::has_gaps`].
    #[inline]
    pub fn has_gaps(&self) -> bool {
        self.gaps.are_open()
    }

    /// See [`Carrier::fill_gaps`].
    #[inline]
    pub fn fill_gaps<A: Application>(
        &mut self,
        app: &mut A,
        seals: &Seals,
        out: &mut impl Gather<A::Chunk>,
    ) -> usize {
        self.gaps.fill(app, seals, out)
    }

    /// Notes that a send has completed.
    #[inline]
    pub fn send_completed(&mut self) {
        self.connection.is_batching = false;
    }

    /// How much the peer still has room for.
    #[inline]
    fn credit(&self) -> u64 {
        self.peer_limit - self.senders.charged()
    }

    /// Whether the application has made enough room to justify a frame. Reading can make no other
    /// frame due, unless it calls [`Self::grant`] or [`Self::stop`].
    #[inline(always)]
    pub fn is_update_due(&self, app: &impl Application) -> bool {
        self.allowance.is_due(app.room(), &self.steps)
    }

    #[inline(always)]
    fn needs_acknowledgement(&self, app: &impl Application) -> bool {
        (app.is_waiting() || self.log.is_filling())
            && self.connection.is_resumed
            && self.connection.asked.max(self.log.acknowledged()) < self.log.sent()
    }

    /// Whether there is a segment to send now.
    #[inline(always)]
    fn can_send(&self) -> bool {
        let is_new = self.receivers.has_work() || self.senders.can_send(|| self.credit());
        (is_new && !self.log.is_full() || self.log.has_unsent()) && self.connection.is_resumed
    }

    /// Whether a write can have made a frame due. If not, it need not ask for the demand.
    #[inline(always)]
    pub fn is_write_urgent(&self) -> bool {
        !self.connection.is_batching || self.senders.sendable() >= self.connection.frame_size as u64
    }

    /// See [`Payload::demand`](crate::flow::Payload::demand).
    #[inline(always)]
    pub fn demand(&self, app: &impl Application) -> Demand {
        let (connection, can_send) = (&self.connection, self.can_send());
        let is_ready = if can_send {
            !connection.is_batching
                || self.senders.sendable().min(self.credit()) >= connection.frame_size as u64
                || self.log.has_unsent()
        } else {
            // While more can be sent, the peer acknowledges anyway when it returns the credits.
            self.needs_acknowledgement(app)
        };
        if is_ready || connection.is_acknowledgement_due || self.is_update_due(app) {
            Demand::Ready
        } else if !can_send && self.senders.unsent() != 0 && connection.is_resumed {
            Demand::Blocked
        } else {
            Demand::Idle
        }
    }

    /// Sends the next data, if data is what comes next and has never been sent. `room` is the most
    /// that fits.
    #[inline(always)]
    fn send_new_data(
        &mut self,
        app: &mut impl Application,
        room: usize,
        traffic: &mut Traffic,
    ) -> Option<Data> {
        if self.log.has_unsent() || self.log.is_full() || self.receivers.has_work() {
            return None;
        }
        let data = self.senders.next_data(self.credit(), room)?;
        app.sent(Outgoing(data.slot), data.offset + data.len as u64, traffic);
        self.log.push_sent(data);
        Some(data)
    }

    /// Sends the next segment that is replayed, or that is not data.
    #[inline(never)]
    fn send_other(&mut self, room: usize) -> Option<Entry> {
        if !self.log.has_unsent() && !self.log.is_full() {
            // Windows and stops go first, so that no stream's data holds up another stream.
            let credit = self.credit();
            let next = self.receivers.next();
            match next.or_else(|| self.senders.next_control(credit)) {
                Some(segment) => self.log.push(segment),
                None => return None,
            }
        }
        self.log.send(room)
    }

    /// See [`Payload::fill`](crate::flow::Payload::fill).
    #[inline(always)]
    pub fn fill(
        &mut self,
        app: &mut impl Application,
        frame: &mut frame::Writer<'_>,
        traffic: &mut Traffic,
    ) {
        frame.header.sequence = self.log.sent().into();
        let mut out = segment::Writer::new(frame.space());
        let size = HEADER + out.room();
        if self.connection.goodbye == Goodbye::Due {
            out.segment(Segment::Goodbye);
            self.connection.goodbye = Goodbye::Sent;
        }
        while out.room() >= LONGEST && self.can_send() {
            let room = out.room() - WORD;
            let data = match self.send_new_data(app, room, traffic) {
                Some(data) => data,
                None => match self.send_other(room) {
                    Some(Entry::Data(data)) => data,
                    Some(Entry::Control(segment)) => {
                        out.segment(segment);
                        continue;
                    }
                    // A window was due for a stream that has ended since.
                    None => break,
                },
            };
            let Data { slot, len, .. } = data;
            out.segment(Segment::Data { slot, len });
            let (at, space) = (size - out.room(), out.data(len));
            if !self.gaps.leave(at, data) {
                gaps::copy(app, data, space);
            }
        }
        let unused = out.room();
        frame.leave(unused);

        if self.needs_acknowledgement(app) && !self.can_send() {
            self.connection.asked = self.log.sent();
            frame.header.flags = ACKNOWLEDGE_NOW.into();
        }
        let connection = &mut self.connection;
        if !frame.is_empty() {
            // A lone message goes unsignalled, which keeps a round trip cheap.
            connection.is_signal_due = connection.is_streaming && !connection.is_batching;
            connection.is_batching |= connection.is_signal_due;
            connection.is_streaming = true;
        }
    }

    /// See [`Payload::acknowledge`](crate::flow::Payload::acknowledge).
    #[inline]
    pub fn acknowledge(&mut self, app: &impl Application, header: &mut Header) {
        header.limit = (self.allowance.advertise(app.room()) as u32).into();
        header.acknowledged = self.received.into();
        self.confirmed = self.received;
        // A frame that costs no credit cannot carry the goodbye.
        self.connection.is_acknowledgement_due = self.connection.goodbye == Goodbye::Due;
    }

    /// See [`Payload::receive`](crate::flow::Payload::receive).
    #[inline(always)]
    pub fn receive(
        &mut self,
        app: &mut impl Application,
        header: &Header,
        records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.connection.is_acknowledgement_due |= header.flags.get() & ACKNOWLEDGE_NOW != 0;
        // Segments go first: a stop must reach its stream before the acknowledgement finishes that.
        if !records.is_empty() {
            self.connection.is_streaming = false;
            let is_next = header.sequence.get() == self.received;
            let mut segments = segment::Reader::new(records.content())?;
            while let Some(segment) = segments.segment()? {
                require(
                    is_next || matches!(segment, Segment::Goodbye),
                    "a frame has the wrong sequence number",
                )?;
                match segment {
                    Segment::Data { slot, len } => {
                        require(app.make_room(slot.into(), len), NO_MEMORY.0)?;
                        require(self.allowance.spend(len as u64), NO_ROOM)?;
                        let stream = self.receivers.receive(slot, len as u64)?;
                        app.received(stream, segments.data(len), traffic)?;
                        self.received += (len / WORD) as u64;
                    }
                    _ => self.take_control(app, segment)?,
                }
            }
        }

        let raised = header.limit.get().wrapping_sub(self.peer_limit as u32);
        require(raised <= u32::MAX / 2, "the peer's limit went down")?;
        if !self.connection.is_resumed {
            self.log.resume(header.acknowledged.get())?;
            self.connection.is_resumed = true;
            self.gaps.restore_all(app);
        }
        self.peer_limit = self.peer_limit.saturating_add(raised.into());
        self.log.acknowledge(header.acknowledged.get())?;
        while let Some(entry) = self.log.pop_acknowledged() {
            match *entry {
                Entry::Data(Data { slot, offset, len }) => {
                    self.gaps.restore(app, slot, offset + len as u64);
                    app.acknowledged(Outgoing(slot), offset + len as u64)
                }
                Entry::Control(Segment::End { slot, .. }) => {
                    self.senders.release(slot);
                    app.finished(Outgoing(slot));
                }
                Entry::Control(_) => {}
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn take_control(
        &mut self,
        app: &mut impl Application,
        segment: Segment,
    ) -> Result<(), Violation> {
        match segment {
            Segment::Open {
                slot,
                number,
                label,
            } => {
                require(self.allowance.spend(OPEN_COST), NO_ROOM)?;
                app.opened(self.receivers.open(slot, number)?, label)?;
            }
            Segment::End { slot, end } => app.ended(self.receivers.close(slot)?, end)?,
            Segment::Window {
                slot,
                number,
                limit,
            } => self.senders.widen(slot, number, limit),
            Segment::Stop { slot, number, used } => {
                if self.senders.stop(slot, number) {
                    app.stopped(Outgoing(slot), used);
                }
            }
            // Neither counts as one sequence number, and the caller takes data.
            Segment::Goodbye | Segment::Data { .. } => {
                self.connection.goodbye = Goodbye::Received;
                return Ok(());
            }
        }
        self.received += 1;
        Ok(())
    }
}
