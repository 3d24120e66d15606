// SPDX-License-Identifier: GPL-2.0

//! One NVMe queue: the way of a command from its capsule to its response.
//!
//! A Read goes to the disk, then its pages go to the host, and the response follows them. A Write's data is
//! fetched from the host unless it came in the capsule, then goes to the disk, and the response follows
//! the disk's. The same pages pass from one device to the other, and whoever holds them owns them.

use crate::{
    admin::{Admin, Answer},
    spec::{self, opcode, Command, Data, Status},
    subsystem::{Controller, OnDisk, Subsystem},
};
use core::net::{IpAddr, SocketAddr};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{
    block::{Mode, Operation},
    io::{self, Context, OwnedPages, Payload, Received, Refused},
    memory::Remote,
    Cause, Text,
};

pub(crate) const IN_CAPSULE_SIZE: usize = 4096;
/// How much memory a queue keeps for its next commands. Fresh pages would have to be zeroed.
const SPARE_BYTES: usize = 4 << 20;
/// How long a connection may stay without a Connect command.
const CONNECT_TIMEOUT: Delta = Delta::from_secs(30);

/// What the connection's request and its adapter have settled.
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    /// 0 for the admin queue.
    pub(crate) id: u16,
    pub(crate) size: usize,
    pub(crate) max_size: usize,
    pub(crate) max_transfer: usize,
    pub(crate) local: SocketAddr,
    pub(crate) peer: IpAddr,
}

/// What a command needs from the adapter next.
pub(crate) enum Step {
    /// An RDMA READ of the host's data.
    Fetch(Command, OwnedPages, Remote),
    /// An RDMA WRITE of the data for the host, and then a response.
    Deliver(Command, OwnedPages, Remote),
    /// The response. The command no longer needs its pages, if it has any.
    Respond(Command, Option<OwnedPages>, Result<u64, Status>),
}

impl Step {
    fn respond(command: Command, outcome: Result<u64, Status>) -> Self {
        Self::Respond(command, None, outcome)
    }
}

/// What a command does, once it has been checked.
enum Plan {
    Respond(u64),
    /// No response is due.
    Hold,
    Fetch(OwnedPages, Remote),
    Deliver(OwnedPages, Remote),
    Read(OnDisk, u64, OwnedPages, Remote),
    WriteCapsule(OnDisk, u64, core::ops::Range<usize>),
    Flush(OnDisk),
}

pub(crate) struct Queue {
    subsystem: Arc<Subsystem>,
    setup: Setup,
    admin: Admin,
    /// Commands that have arrived and have no response yet, apart from Asynchronous Event Requests.
    outstanding: usize,
    head: u16,
    /// Steps for which the adapter had no room, oldest first.
    waiting: KVec<Step>,
    spare: KVec<OwnedPages>,
    spare_bytes: usize,
}

type Io<'a> = Context<'a, Queue>;

fn disk_status(result: Result, otherwise: Status) -> Result<u64, Status> {
    result.map(|()| 0).map_err(|errno| match errno {
        ENOMEM => Status::INTERNAL_ERROR,
        ENOSPC => Status::CAPACITY_EXCEEDED,
        // The range was checked, so the data in the capsule is not aligned.
        EINVAL => Status::INVALID_FIELD,
        _ => otherwise,
    })
}

/// Hands a step from a bio's completion to its queue. If the queue has gone, the step is dropped there.
fn poster(io: &Io<'_>, on_disk: OnDisk) -> impl FnOnce(Step) + Send + 'static {
    let mailbox = io.mailbox().clone();
    move |step| {
        drop(on_disk);
        let _ = mailbox.send(step);
    }
}

impl Queue {
    pub(crate) fn new(subsystem: Arc<Subsystem>, setup: Setup) -> Self {
        Self {
            subsystem,
            setup,
            admin: Admin::default(),
            outstanding: 0,
            head: 0,
            waiting: KVec::new(),
            spare: KVec::new(),
            spare_bytes: 0,
        }
    }

    /// Their bytes are zeros, or from this connection's earlier commands.
    fn pages(&mut self, size: usize) -> Result<OwnedPages, Status> {
        let mut pages = self.spare.pop().unwrap_or_default();
        self.spare_bytes -= pages.capacity();
        pages.resize(size).map_err(|_| Status::INTERNAL_ERROR)?;
        Ok(pages)
    }

    fn recycle(&mut self, pages: OwnedPages) {
        let total = self.spare_bytes + pages.capacity();
        if total <= SPARE_BYTES && self.spare.push(pages, GFP_KERNEL).is_ok() {
            self.spare_bytes = total;
        }
    }

    fn on_disk(&self) -> Result<OnDisk, Status> {
        Controller::start_command(self.admin.controller()?, self.admin.generation)
    }

    /// The offset and the length, in bytes, of a Read or a Write.
    fn extent(&self, command: &Command) -> Result<(u64, usize), Status> {
        let disk = &self.subsystem.disk;
        let len = (command.field(48, 2) as usize + 1) * disk.block_size();
        let offset = command
            .field(40, 8)
            .saturating_mul(disk.block_size() as u64);
        if command.namespace() != spec::NAMESPACE {
            Err(Status::INVALID_NAMESPACE)
        } else if len > self.setup.max_transfer {
            Err(Status::INVALID_FIELD)
        } else if offset.saturating_add(len as u64) > disk.size() {
            Err(Status::LBA_OUT_OF_RANGE)
        } else {
            Ok((offset, len))
        }
    }

    fn plan(&mut self, io: &mut Io<'_>, command: &Command) -> Result<Plan, Status> {
        command.check_flags()?;
        if command.fabrics_type() == Some(opcode::CONNECT) {
            return match command.data(spec::CONNECT_DATA_SIZE)? {
                Data::Keyed(remote) => Ok(Plan::Fetch(self.pages(remote.size())?, remote)),
                Data::InCapsule(range) => self
                    .connect(io, command, &command.0[range])
                    .map(Plan::Respond),
            };
        }
        self.admin.controller()?;
        if self.setup.id == 0 {
            return match self
                .admin
                .execute(io, &self.subsystem, &self.setup, command)?
            {
                Answer::Result(result) => Ok(Plan::Respond(result)),
                Answer::Data(pages, remote) => Ok(Plan::Deliver(pages, remote)),
                Answer::AfterFlush => Ok(Plan::Flush(self.on_disk()?)),
                Answer::None => Ok(Plan::Hold),
            };
        }
        match command.opcode() {
            opcode::READ => {
                let (offset, len) = self.extent(command)?;
                let remote = command.destination(len)?;
                Ok(Plan::Read(
                    self.on_disk()?,
                    offset,
                    self.pages(len)?,
                    remote,
                ))
            }
            opcode::WRITE if self.subsystem.disk.mode() == Mode::ReadOnly => {
                Err(Status::WRITE_PROTECTED)
            }
            opcode::WRITE => {
                let (offset, len) = self.extent(command)?;
                match command.data(len)? {
                    Data::Keyed(remote) => Ok(Plan::Fetch(self.pages(len)?, remote)),
                    Data::InCapsule(range) => {
                        Ok(Plan::WriteCapsule(self.on_disk()?, offset, range))
                    }
                }
            }
            opcode::FLUSH => match command.namespace() {
                spec::NAMESPACE | spec::ALL_NAMESPACES => Ok(Plan::Flush(self.on_disk()?)),
                _ => Err(Status::INVALID_NAMESPACE),
            },
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    fn connect(&mut self, io: &mut Io<'_>, command: &Command, data: &[u8]) -> Result<u64, Status> {
        let id = self
            .admin
            .connect(io, &self.subsystem, &self.setup, command, data)?;
        // The queue may be shorter than its connection allows.
        self.setup.size = command.field(44, 2) as usize + 1;
        Ok(id)
    }

    fn start(&mut self, io: &mut Io<'_>, command: Command) {
        let step = match self.plan(io, &command) {
            Err(status) => Step::respond(command, Err(status)),
            Ok(Plan::Respond(result)) => Step::respond(command, Ok(result)),
            Ok(Plan::Fetch(pages, remote)) => Step::Fetch(command, pages, remote),
            Ok(Plan::Deliver(pages, remote)) => Step::Deliver(command, pages, remote),
            Ok(Plan::Hold) => return self.outstanding -= 1,
            Ok(Plan::Read(on_disk, offset, pages, remote)) => {
                let post = poster(io, on_disk);
                let done = move |pages, result| match disk_status(result, Status::READ_ERROR) {
                    Ok(_) => post(Step::Deliver(command, pages, remote)),
                    failed => post(Step::Respond(command, Some(pages), failed)),
                };
                return self
                    .subsystem
                    .disk
                    .submit(Operation::Read, offset, pages, done);
            }
            Ok(Plan::WriteCapsule(on_disk, offset, range)) => {
                let (post, operation) = (poster(io, on_disk), write_operation(&command));
                let done = move |payload: Payload, result| {
                    let command = Command(payload.into_message());
                    post(Step::respond(
                        command,
                        disk_status(result, Status::WRITE_FAULT),
                    ));
                };
                match command.0.into_payload(range) {
                    Ok(payload) => {
                        return self.subsystem.disk.submit(operation, offset, payload, done)
                    }
                    Err(Refused(_, capsule)) => {
                        Step::respond(Command(capsule), Err(Status::SGL_LENGTH_INVALID))
                    }
                }
            }
            Ok(Plan::Flush(on_disk)) => {
                let post = poster(io, on_disk);
                let done = move |result| {
                    post(Step::respond(
                        command,
                        disk_status(result, Status::WRITE_FAULT),
                    ))
                };
                return self.subsystem.disk.flush(done);
            }
        };
        self.advance(io, step);
    }

    /// The data of a Connect or a Write has arrived.
    fn fetched(&mut self, io: &mut Io<'_>, command: Command, pages: OwnedPages) {
        if command.fabrics_type().is_some() {
            let mut data = [0; 768];
            let copied = pages
                .copy_to(0, &mut data)
                .map_err(|_| Status::INTERNAL_ERROR);
            let outcome = copied.and_then(|()| self.connect(io, &command, &data));
            return self.advance(io, Step::respond(command, outcome));
        }
        let checked = self
            .extent(&command)
            .and_then(|(offset, _)| Ok((offset, self.on_disk()?)));
        let (offset, on_disk) = match checked {
            Ok(checked) => checked,
            Err(status) => {
                return self.advance(io, Step::Respond(command, Some(pages), Err(status)))
            }
        };
        let (post, operation) = (poster(io, on_disk), write_operation(&command));
        let done = move |pages, result| {
            post(Step::Respond(
                command,
                Some(pages),
                disk_status(result, Status::WRITE_FAULT),
            ))
        };
        self.subsystem.disk.submit(operation, offset, pages, done);
    }

    /// Takes a step now, or behind those that wait for room.
    fn advance(&mut self, io: &mut Io<'_>, step: Step) {
        let blocked = if self.waiting.is_empty() {
            self.take(io, step)
        } else {
            Some(step)
        };
        if blocked.is_some_and(|step| self.waiting.push(step, GFP_KERNEL).is_err()) {
            io.disconnect();
        }
    }

    /// Posts `step`. If the adapter has no room, returns what is left of it.
    fn take(&mut self, io: &mut Io<'_>, step: Step) -> Option<Step> {
        let is_full = |error: rdma::Error| error.cause() == Cause::QueueFull;
        let (command, pages, outcome) = match step {
            Step::Fetch(command, pages, remote) => match io.read(pages, remote, Some(command)) {
                Ok(()) => return None,
                Err(Refused(error, (pages, command))) if is_full(error) => {
                    return Some(Step::Fetch(command?, pages, remote))
                }
                Err(Refused(_, (pages, command))) => {
                    (command?, Some(pages), Err(Status::INTERNAL_ERROR))
                }
            },
            Step::Deliver(command, pages, remote) => {
                match io.write_unsignalled(pages, remote, None) {
                    Ok(()) => (command, None, Ok(0)),
                    Err(Refused(error, (pages, _))) if is_full(error) => {
                        return Some(Step::Deliver(command, pages, remote))
                    }
                    Err(Refused(_, (pages, _))) => {
                        (command, Some(pages), Err(Status::INTERNAL_ERROR))
                    }
                }
            }
            Step::Respond(command, pages, outcome) => (command, pages, outcome),
        };
        pages.into_iter().for_each(|pages| self.recycle(pages));
        let response = command.response(self.setup.id, self.head, outcome);
        let sent = match command.key_to_invalidate() {
            Some(key) => io.send_invalidating(&response, key),
            None => io.send(&response),
        };
        match sent {
            Ok(()) => self.outstanding -= 1,
            Err(error) if is_full(error) => return Some(Step::respond(command, outcome)),
            Err(_) => io.disconnect(),
        }
        None
    }

    fn give_up(&self, io: &mut Io<'_>, why: &str) {
        self.subsystem.log(fmt!(
            "disconnecting queue {} of {}: {}",
            self.setup.id,
            Text::<64>::new(self.setup.peer),
            why
        ));
        io.disconnect();
    }
}

fn write_operation(command: &Command) -> Operation {
    const FORCE_UNIT_ACCESS: u32 = 1 << 30;
    match command.dword(12) & FORCE_UNIT_ACCESS {
        0 => Operation::Write,
        _ => Operation::DurableWrite,
    }
}

impl io::Handler for Queue {
    type Pages = OwnedPages;
    /// The command whose data is being fetched. Data for the host needs none.
    type Tag = Option<Command>;
    type Mail = Step;

    fn ready(&mut self, io: &mut Io<'_>) {
        io.set_timer(Some(CONNECT_TIMEOUT));
    }

    fn received(&mut self, io: &mut Io<'_>, capsule: Received) {
        // The host may be sending this command again already, through another controller.
        if !io.is_open() {
            return;
        }
        if capsule.len() < spec::COMMAND_SIZE {
            return self.give_up(io, "a command is shorter than 64 bytes");
        }
        if self.outstanding + usize::from(self.admin.async_events) >= self.setup.size {
            return self.give_up(io, "the host has sent more commands than the queue holds");
        }
        self.outstanding += 1;
        self.head = (self.head + 1) % self.setup.size as u16;
        self.start(io, Command(capsule));
    }

    fn completed(
        &mut self,
        io: &mut Io<'_>,
        command: Option<Command>,
        pages: OwnedPages,
        result: rdma::Result,
    ) {
        match command {
            Some(command) if result.is_ok() && io.is_open() => self.fetched(io, command, pages),
            _ => self.recycle(pages),
        }
    }

    fn mail(&mut self, io: &mut Io<'_>, step: Step) {
        self.advance(io, step);
    }

    fn has_room(&mut self, io: &mut Io<'_>) {
        for step in core::mem::take(&mut self.waiting) {
            self.advance(io, step);
        }
    }

    fn expired(&mut self, io: &mut Io<'_>) {
        let is_connected = self.admin.controller().is_ok();
        self.give_up(
            io,
            if is_connected {
                "its keep-alive has expired"
            } else {
                "no Connect command has come"
            },
        );
    }

    fn closed(&mut self, reason: rdma::Error) {
        if let (Ok(controller), Some(generation)) = (self.admin.controller(), self.admin.generation)
        {
            controller.remove_queue(self.setup.id, generation);
        }
        match self.admin.controller() {
            Ok(controller) if self.setup.id == 0 => {
                controller.end();
                self.subsystem
                    .log(fmt!("controller {} has ended: {}", controller.id, reason));
            }
            _ if matches!(reason.cause(), Cause::Disconnected | Cause::Revoked) => {}
            _ => self.subsystem.log(fmt!(
                "queue {} of {}: {}",
                self.setup.id,
                Text::<64>::new(self.setup.peer),
                reason
            )),
        }
    }
}
