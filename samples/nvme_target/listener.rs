// SPDX-License-Identifier: GPL-2.0

//! Accepting a connection for each NVMe queue.

use crate::{
    queue::{Queue, Setup, IN_CAPSULE_SIZE},
    spec::{field, COMMAND_SIZE, RESPONSE_SIZE},
    subsystem::Subsystem,
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use rdma::{
    cma::{Connection, ConnectionId, ListenHandler, Request},
    io, Text,
};

pub(crate) const MAX_IO_QUEUES: u16 = 64;
const MAX_CONNECTIONS: usize = 256;
const MAX_QUEUE_SIZE: usize = 128;
const MAX_TRANSFER: usize = 256 << 10;

/// A reason to reject a connection: the specification's number, and the words for the log.
struct Rejection(u8, &'static str);

pub(crate) struct Acceptor {
    subsystem: Arc<Subsystem>,
    connections: KVec<Connection<io::Queue<Queue>>>,
}

impl Acceptor {
    pub(crate) fn new(subsystem: Arc<Subsystem>) -> Self {
        Self {
            subsystem,
            connections: KVec::new(),
        }
    }

    fn check(&mut self, request: &Request) -> Result<Setup, Rejection> {
        let (data, port) = (request.private_data(), request.port());
        let setup = Setup {
            id: field(data, 2, 2) as u16,
            size: field(data, 6, 2) as usize + 1,
            max_size: MAX_QUEUE_SIZE.min(port.device().limits().queue_depth),
            max_transfer: MAX_TRANSFER.min(io::Config::max_transfer_pages(port) * PAGE_SIZE),
            local: request.local_address(),
            peer: request.peer_address().ip(),
        };
        if field(data, 0, 2) != 0 {
            Err(Rejection(2, "it is not an NVMe request of format 0"))
        } else if setup.id > MAX_IO_QUEUES {
            Err(Rejection(3, "a controller can have up to 64 I/O queues"))
        } else if !(2..=setup.max_size).contains(&setup.size) {
            Err(Rejection(
                4,
                "its queue is shorter than 2, or longer than 128 or than the adapter's",
            ))
        } else if self.connections.len() == MAX_CONNECTIONS {
            Err(Rejection(
                6,
                "there are 256 queues already; 'nvme connect -i N' asks for fewer",
            ))
        } else if self.connections.reserve(1, GFP_KERNEL).is_err() {
            Err(Rejection(6, "out of memory"))
        } else {
            Ok(setup)
        }
    }

    fn create_queue(&self, request: &Request, setup: Setup) -> rdma::Result<io::Queue<Queue>> {
        let port = request.port();
        let mut config = io::Config::new(setup.size, RESPONSE_SIZE, COMMAND_SIZE + IN_CAPSULE_SIZE);
        // One more shows when a host overruns its queue.
        config.receives = port.device().limits().queue_depth.min(setup.size + 1);
        config.payload_offset = COMMAND_SIZE;
        config.transfer_pages = setup.max_transfer.div_ceil(PAGE_SIZE);
        config.vector = Some(setup.id.into());
        io::Queue::new(port, config, Queue::new(self.subsystem.clone(), setup))
    }
}

impl ListenHandler for Acceptor {
    fn request(&mut self, request: Request) {
        let peer = Text::<64>::new(request.peer_address().ip());
        let created = self.check(&request).and_then(|setup| {
            let queue = self
                .create_queue(&request, setup)
                .inspect_err(|error| self.subsystem.log(fmt!("{}", error)));
            Ok((
                queue.map_err(|_| Rejection(6, "its queue cannot be created"))?,
                setup.size as u16,
            ))
        });
        let answered = match created {
            Ok((queue, size)) => {
                let accepted = request.accept(queue, &(u32::from(size) << 16).to_le_bytes());
                // `check` has reserved the room.
                accepted.map(|it| drop(self.connections.push_within_capacity(it)))
            }
            Err(Rejection(status, why)) => {
                self.subsystem.log(fmt!("rejected {}: {}", peer, why));
                request.reject(&[0, 0, status, 0])
            }
        };
        if let Err(error) = answered {
            self.subsystem
                .log(fmt!("cannot answer {}: {}", peer, error));
        }
    }

    fn ended(&mut self, id: ConnectionId, _reason: rdma::Error) {
        self.connections.retain(|connection| connection.id() != id);
    }
}
