// SPDX-License-Identifier: GPL-2.0

//! Passes each stream's segments to its connection.
//!
//! The streams cannot be called while they call this. So it lists the connections that a frame has
//! changed and the requests that it has brought, and both are handled after the frame.

use super::{
    connection::{Counts, Phase},
    label::Purpose,
    table::Table,
    Connection, Error, Events, Id, Owner, CONFIG,
};
use crate::{
    flow::Traffic,
    stream::{Application, End, Incoming, Label, Memory, Outgoing, Streams},
    wire::Violation,
};
use core::ops::Range;

/// More streams than the largest frame can open.
const MAX_OPENED: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// Its segments are dropped.
    Nowhere,
    To(Id),
    /// It has this index in [`Routes::opened`].
    Opened(u16),
}

/// Where each slot's stream belongs.
pub(super) struct Routes<M: Memory> {
    outgoing: M::Array<Route>,
    incoming: M::Array<Route>,
    /// The current frame's new streams, other than answers. Those in `unhandled` are left.
    opened: M::Array<Option<(Incoming, Label)>>,
    unhandled: core::ops::Range<usize>,
}

pub(super) struct Switch<M: Memory, O: Owner> {
    pub(super) table: Table<O>,
    pub(super) counts: Counts<usize>,
    routes: Option<Routes<M>>,
    changed: Option<Id>,
    /// The frame that is being received, if it can be kept.
    pub(super) frame: Option<O::Frame>,
}

/// Adds the connection `id` to the list that starts at `changed`, and returns it.
#[inline(always)]
fn touch<'a, O: Owner>(
    table: &'a mut Table<O>,
    changed: &mut Option<Id>,
    id: Option<Id>,
) -> Option<&'a mut Connection<O>> {
    let connection = table.get_mut(id?)?;
    if connection.next_changed.is_none() {
        connection.next_changed = Some(core::mem::replace(changed, id));
    }
    Some(connection)
}

impl Counts<usize> {
    #[inline(always)]
    fn update<O: Owner>(&mut self, connection: &mut Connection<O>) {
        let new = connection.counts();
        if new != connection.counted {
            self.replace(core::mem::replace(&mut connection.counted, new), new);
        }
    }

    fn replace(&mut self, old: Counts<bool>, new: Counts<bool>) {
        let step = |total: &mut usize, old, new| {
            *total = *total + usize::from(new) - usize::from(old);
        };
        step(&mut self.active, old.active, new.active);
        step(&mut self.orphans, old.orphans, new.orphans);
        step(&mut self.undelivered, old.undelivered, new.undelivered);
        step(&mut self.timed, old.timed, new.timed);
        step(&mut self.waiting, old.waiting, new.waiting);
    }
}

impl<M: Memory, O: Owner> Switch<M, O> {
    pub(super) fn new() -> Option<Self> {
        let routes = Routes {
            outgoing: M::array(CONFIG.streams.into(), Route::Nowhere)?,
            incoming: M::array(CONFIG.streams.into(), Route::Nowhere)?,
            opened: M::array(MAX_OPENED, None)?,
            unhandled: 0..0,
        };
        Some(Self {
            table: Table::new(),
            counts: Counts::default(),
            routes: Some(routes),
            changed: None,
            frame: None,
        })
    }

    pub(super) fn clear_routes(&mut self) {
        if let Some(routes) = &mut self.routes {
            routes.outgoing.fill(Route::Nowhere);
            routes.incoming.fill(Route::Nowhere);
            routes.unhandled = 0..0;
        }
    }

    pub(super) fn take_routes(&mut self) -> Option<Routes<M>> {
        self.routes.take()
    }

    pub(super) fn route_outgoing(&mut self, stream: Outgoing, id: Id) {
        if let Some(routes) = &mut self.routes {
            routes.outgoing[stream.slot()] = Route::To(id);
        }
    }

    pub(super) fn route_incoming(&mut self, stream: Incoming, id: Option<Id>) {
        if let Some(routes) = &mut self.routes {
            routes.incoming[stream.slot()] = id.map_or(Route::Nowhere, Route::To);
        }
    }

    #[inline(always)]
    fn sender(&self, slot: usize) -> Option<Id> {
        match self.routes.as_ref()?.outgoing.get(slot)? {
            Route::To(id) => Some(*id),
            _ => None,
        }
    }

    #[inline(always)]
    fn receiver(&self, slot: usize) -> Option<Id> {
        match self.routes.as_ref()?.incoming.get(slot)? {
            Route::To(id) => Some(*id),
            _ => None,
        }
    }

    #[inline(always)]
    fn touch(&mut self, id: Option<Id>) -> Option<&mut Connection<O>> {
        touch(&mut self.table, &mut self.changed, id)
    }

    #[inline]
    pub(super) fn next_changed(&mut self) -> Option<Id> {
        let id = self.changed?;
        self.changed = self.table.get_mut(id)?.next_changed.take().flatten();
        Some(id)
    }

    /// Takes the next new stream that belongs to no connection yet.
    #[inline]
    pub(super) fn next_opened(&mut self) -> Option<(Incoming, Label)> {
        let routes = self.routes.as_mut()?;
        let next = routes
            .unhandled
            .find_map(|index| routes.opened[index].take());
        match next {
            Some((stream, _)) => routes.incoming[stream.slot()] = Route::Nowhere,
            None => routes.unhandled = 0..0,
        }
        next
    }

    /// Does what is due for the connection `id`, and frees it if nothing needs it any more.
    #[inline(never)]
    pub(super) fn settle(&mut self, id: Id, streams: Option<&mut Streams<M>>) {
        let Some(connection) = self.table.get_mut(id) else {
            return;
        };
        let incoming = connection.incoming;
        connection.settle(streams);
        self.counts.update(connection);
        let is_over = connection.is_released && !connection.counted.active;
        if let (Some(stopped), None) = (incoming, connection.incoming) {
            self.route_incoming(stopped, None);
        }
        if is_over {
            self.table.remove(id);
        }
    }

    /// Gives the answer `stream` to the request in `slot`, if that has `number` and still waits.
    fn answered(&mut self, stream: Incoming, slot: usize, number: u64) -> Option<()> {
        let id = self.sender(slot);
        let connection = self.touch(id)?;
        (connection.is_asking() && connection.number == number).then_some(())?;
        (connection.phase, connection.incoming) = (Phase::Open, Some(stream));
        (connection.was_answered, connection.events) = (true, Events::ALL);
        self.route_incoming(stream, id);
        Some(())
    }

    /// The entry of a new stream that is not handled yet.
    fn opened_as(&mut self, stream: Incoming) -> Option<&mut Option<(Incoming, Label)>> {
        let routes = self.routes.as_mut()?;
        match routes.incoming[stream.slot()] {
            Route::Opened(index) => routes.opened.get_mut(usize::from(index)),
            _ => None,
        }
    }
}

impl<M: Memory, O: Owner> Application for Switch<M, O> {
    type Chunk = O::Page;

    #[inline(always)]
    fn piece(
        &mut self,
        stream: Outgoing,
        offset: u64,
        len: usize,
    ) -> Option<(&mut O::Page, Range<usize>)> {
        let id = self.sender(stream.slot())?;
        self.table.get_mut(id)?.outbox.piece(offset, len)
    }

    #[inline(always)]
    fn sent(&mut self, stream: Outgoing, offset: u64, traffic: &mut Traffic) {
        let id = self.sender(stream.slot());
        if let Some(connection) = id.and_then(|id| self.table.get_mut(id)) {
            connection.outbox.send(offset, traffic);
            self.counts.update(connection);
        }
    }

    #[inline(always)]
    fn acknowledged(&mut self, stream: Outgoing, offset: u64) {
        if let Some(connection) = self.touch(self.sender(stream.slot())) {
            connection.outbox.acknowledge(offset);
        }
    }

    fn stopped(&mut self, stream: Outgoing, _used: u64) {
        if let Some(connection) = self.touch(self.sender(stream.slot())) {
            connection.fail(Error::Reset);
        }
    }

    fn finished(&mut self, stream: Outgoing) {
        if let Some(connection) = self.touch(self.sender(stream.slot())) {
            connection.finished();
        }
        if let Some(routes) = &mut self.routes {
            routes.outgoing[stream.slot()] = Route::Nowhere;
        }
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.counts.waiting != 0
    }

    #[inline]
    fn room(&self) -> u64 {
        CONFIG.room
    }

    fn opened(&mut self, stream: Incoming, label: Label) -> Result<(), Violation> {
        if let Purpose::Answer(slot, number) = label.into() {
            if self.answered(stream, slot, number).is_some() {
                return Ok(());
            }
        }
        let Some(routes) = &mut self.routes else {
            return Ok(());
        };
        let index = routes.unhandled.end;
        let place = routes.opened.get_mut(index);
        *place.ok_or(Violation("a frame opens too many streams"))? = Some((stream, label));
        routes.incoming[stream.slot()] = Route::Opened(index as u16);
        routes.unhandled.end += 1;
        Ok(())
    }

    #[inline(always)]
    fn make_room(&mut self, slot: usize, len: usize) -> bool {
        let connection = self.receiver(slot).and_then(|id| self.table.get_mut(id));
        connection.is_none_or(|it| !it.takes_data() || it.inbox.reserve(&it.owner, len))
    }

    #[inline(always)]
    fn received(
        &mut self,
        stream: Incoming,
        data: &[u8],
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        let id = self.receiver(stream.slot());
        match touch(&mut self.table, &mut self.changed, id) {
            Some(connection) if connection.takes_data() => {
                connection.events |= Events::READABLE;
                let frame = self.frame.as_ref();
                if !connection
                    .inbox
                    .receive(&connection.owner, data, frame, traffic)
                {
                    connection.fail(Error::Reset);
                }
            }
            Some(connection) => connection.fail(Error::Reset),
            // A request must wait for its answer. Without its label, this one will be refused.
            None => {
                if let Some(Some((_, label))) = self.opened_as(stream) {
                    *label = Label::default();
                }
            }
        }
        Ok(())
    }

    fn ended(&mut self, stream: Incoming, end: End) -> Result<(), Violation> {
        if let Some(connection) = self.touch(self.receiver(stream.slot())) {
            connection.ended(end);
        }
        self.opened_as(stream).map(Option::take);
        self.route_incoming(stream, None);
        Ok(())
    }
}
