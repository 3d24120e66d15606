// SPDX-License-Identifier: GPL-2.0

//! Connect, which ties any queue to a controller, and the commands of the admin queue.

use crate::{
    identify,
    listener::MAX_IO_QUEUES,
    queue::{Queue, Setup},
    spec::{self, field, opcode, Command, Status},
    subsystem::{Controller, Subsystem},
};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{
    io::{Context, OwnedPages},
    memory::Remote,
    Text,
};

pub(crate) const MAX_ASYNC_EVENTS: u8 = 4;
/// Keep-alive timeouts are rounded up to this.
pub(crate) const KEEP_ALIVE_STEP_MS: u32 = 1000;
/// For a discovery controller whose host has named none.
const DISCOVERY_TIMEOUT_MS: u32 = 120_000;

/// Bits of the property CC.
const ENABLE: u32 = 1;
const SHUTDOWN: u32 = 3 << 14;

/// How to answer an admin command.
pub(crate) enum Answer {
    Result(u64),
    Data(OwnedPages, Remote),
    AfterFlush,
    None,
}

/// A queue's controller and, for an admin queue, that controller's settings.
#[derive(Default)]
pub(crate) struct Admin {
    controller: Option<Arc<Controller>>,
    /// For an I/O queue: see [`Controller::add_queue`].
    pub(crate) generation: Option<u32>,
    configuration: u32,
    keep_alive_ms: u32,
    /// How many Asynchronous Event Requests wait. There are no events to report.
    pub(crate) async_events: u8,
    async_event_mask: u32,
}

/// The NQN in the 256 bytes at `at` of a Connect command's data.
fn nqn_at(data: &[u8], at: usize) -> Result<&[u8], Status> {
    let name = data[at..at + 256].split(|&byte| byte == 0).next();
    (name.filter(|name| (1..=spec::LONGEST_NQN).contains(&name.len())))
        .ok_or(Status::bad_connect_data(at))
}

impl Admin {
    /// Before Connect, every command is out of sequence.
    #[inline]
    pub(crate) fn controller(&self) -> Result<&Arc<Controller>, Status> {
        self.controller.as_ref().ok_or(Status::SEQUENCE_ERROR)
    }

    /// `data` has at least 768 bytes.
    pub(crate) fn connect(
        &mut self,
        io: &mut Context<'_, Queue>,
        subsystem: &Subsystem,
        setup: &Setup,
        command: &Command,
        data: &[u8],
    ) -> Result<u64, Status> {
        const CONTROLLER_ID: usize = 16;
        const SUBSYSTEM_NQN: usize = 256;
        const HOST_NQN: usize = 512;
        if self.controller.is_some() {
            return Err(Status::SEQUENCE_ERROR);
        } else if command.field(40, 2) != 0 {
            return Err(Status::INCOMPATIBLE_FORMAT);
        } else if command.field(42, 2) != setup.id.into() {
            return Err(Status::bad_connect_field(42));
        } else if !(1..setup.size).contains(&(command.field(44, 2) as usize)) {
            return Err(Status::bad_connect_field(44));
        }
        let (name, host) = (nqn_at(data, SUBSYSTEM_NQN)?, nqn_at(data, HOST_NQN)?);
        let is_discovery = name == spec::DISCOVERY_NQN.as_bytes() && setup.id == 0;
        if !is_discovery && name != subsystem.nqn.as_bytes() {
            let (peer, name) = (Text::<64>::new(setup.peer), Text::<96>::from_c_array(name));
            subsystem.log(fmt!(
                "{} asks for the subsystem \"{}\", but this is \"{}\"",
                peer,
                name,
                subsystem.nqn
            ));
            return Err(Status::bad_connect_data(SUBSYSTEM_NQN));
        }
        let id = field(data, CONTROLLER_ID, 2) as u16;
        let controller = match (setup.id, id) {
            (0, u16::MAX) => subsystem.add_controller(host, is_discovery)?,
            (0, _) => return Err(Status::bad_connect_data(CONTROLLER_ID)),
            _ => {
                let found = subsystem
                    .controller(id)
                    .filter(|it| *it.host == *host && !it.is_discovery);
                let controller = found.ok_or(Status::bad_connect_data(CONTROLLER_ID))?;
                self.generation = Some(controller.add_queue(setup.id, io.mailbox())?);
                controller
            }
        };
        if setup.id == 0 {
            let (peer, host) = (Text::<64>::new(setup.peer), Text::<96>::from_c_array(host));
            let kind = if is_discovery {
                "discovery"
            } else {
                "the disk"
            };
            subsystem.log(fmt!(
                "controller {} serves {} to {} at {}",
                controller.id,
                kind,
                host,
                peer
            ));
            self.keep_alive_ms = match command.dword(12) {
                0 if is_discovery => DISCOVERY_TIMEOUT_MS,
                asked => asked,
            };
        }
        self.restart_timer(io);
        Ok(self.controller.insert(controller).id.into())
    }

    fn restart_timer(&self, io: &mut Context<'_, Queue>) {
        let ms = u64::from(self.keep_alive_ms).next_multiple_of(KEEP_ALIVE_STEP_MS.into());
        io.set_timer((ms != 0).then(|| Delta::from_millis(ms as i64)));
    }

    pub(crate) fn execute(
        &mut self,
        io: &mut Context<'_, Queue>,
        subsystem: &Subsystem,
        setup: &Setup,
        command: &Command,
    ) -> Result<Answer, Status> {
        let controller = self.controller()?.clone();
        match (command.opcode(), command.fabrics_type()) {
            (_, Some(opcode::PROPERTY_GET)) => self
                .property(io, subsystem, setup, command)
                .map(Answer::Result),
            (_, Some(opcode::PROPERTY_SET)) => self.configure(&controller, command),
            (_, Some(_)) => Err(Status::INVALID_OPCODE),

            (opcode::KEEP_ALIVE, _) => {
                self.restart_timer(io);
                Ok(Answer::Result(0))
            }
            _ if !controller.is_ready() => Err(Status::SEQUENCE_ERROR),
            (opcode::IDENTIFY, _) => identify::identify(subsystem, &controller, setup, command),
            (opcode::GET_LOG_PAGE, _) => identify::log_page(subsystem, &controller, setup, command),
            (opcode::GET_FEATURES | opcode::SET_FEATURES, _) => {
                self.feature(io, command).map(Answer::Result)
            }
            // The result says that the command was not aborted.
            (opcode::ABORT, _) => Ok(Answer::Result(1)),
            (opcode::ASYNC_EVENT, _) if self.async_events == MAX_ASYNC_EVENTS => {
                Err(Status::ASYNC_EVENT_LIMIT)
            }
            (opcode::ASYNC_EVENT, _) => {
                self.async_events += 1;
                Ok(Answer::None)
            }
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    fn property(
        &self,
        io: &mut Context<'_, Queue>,
        subsystem: &Subsystem,
        setup: &Setup,
        command: &Command,
    ) -> Result<u64, Status> {
        let (controller, is_wide) = (self.controller()?, command.field(40, 1) & 7 == 1);
        match (command.dword(11), is_wide) {
            // CAP: the queue size, contiguous queues, up to 127 s to become ready, and the NVM command set.
            (0x00, true) => Ok((setup.max_size as u64 - 1) | 1 << 16 | 0xff << 24 | 1 << 37),
            (0x08, false) => Ok(spec::VERSION.into()),
            (0x14, false) => Ok(self.configuration.into()),
            // CSTS, which the host polls until the controller is ready.
            (0x1c, false) => {
                let is_enabled = self.configuration & ENABLE != 0;
                if self.configuration & SHUTDOWN != 0 {
                    return Ok(u64::from(is_enabled) | 1 << 3);
                }
                if is_enabled && !controller.is_ready() {
                    // Linux sends no Keep Alive while it waits.
                    self.restart_timer(io);
                    if controller.is_discovery || !subsystem.has_orphans(&controller.host) {
                        controller.enable();
                    }
                }
                Ok(controller.is_ready().into())
            }
            _ => Err(Status::INVALID_FIELD),
        }
    }

    /// Sets the property CC, the only one that a host can set.
    fn configure(&mut self, controller: &Controller, command: &Command) -> Result<Answer, Status> {
        if (command.dword(11), command.field(40, 1) & 7) != (0x14, 0) {
            return Err(Status::INVALID_FIELD);
        }
        self.configuration = command.dword(12);
        // A shutdown gives commands up too, and its flush may stall.
        if self.configuration & (ENABLE | SHUTDOWN) != ENABLE {
            controller.disable();
            self.async_events = 0;
        }
        match self.configuration & SHUTDOWN != 0 && !controller.is_discovery {
            true => Ok(Answer::AfterFlush),
            false => Ok(Answer::Result(0)),
        }
    }

    fn feature(&mut self, io: &mut Context<'_, Queue>, command: &Command) -> Result<u64, Status> {
        const SAVE: u32 = 1 << 31;
        let new = (command.opcode() == opcode::SET_FEATURES).then(|| command.dword(11));
        let queues = u32::from(MAX_IO_QUEUES - 1);
        let value = match (command.dword(10) as u8, new) {
            (_, Some(_)) if command.dword(10) & SAVE != 0 => return Err(Status::NOT_SAVEABLE),
            // Arbitration, power, temperature, error recovery and write atomicity.
            (0x01 | 0x02 | 0x04 | 0x05 | 0x0a, None) => 0,
            // The volatile write cache is on.
            (0x06, None) => 1,
            (0x01 | 0x02 | 0x04..=0x06 | 0x0a, Some(_)) => return Err(Status::NOT_CHANGEABLE),
            (0x07, Some(asked)) if asked >> 16 == 0xffff || asked as u16 == 0xffff => {
                return Err(Status::INVALID_FIELD)
            }
            (0x07, _) => queues << 16 | queues,
            (0x0b, _) => {
                self.async_event_mask = new.unwrap_or(self.async_event_mask);
                self.async_event_mask
            }
            (0x0f, None) => self.keep_alive_ms,
            (0x0f, Some(asked)) => {
                self.keep_alive_ms = asked;
                self.restart_timer(io);
                asked
            }
            _ => return Err(Status::INVALID_FIELD),
        };
        Ok(value.into())
    }
}
