// SPDX-License-Identifier: GPL-2.0

//! Sends from chunks, and keeps what arrives.
//!
//! Loading connects two QPs without the CM. One sends [`MESSAGES`] of the same content, one in each call of
//! its handler, and drops each chunk as soon as it is attached. The other tries to keep them all, but
//! lets go of the first when the third has come. Unloading reads those that are still kept.

#![forbid(unsafe_code)]

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Completion, Mutex},
};
use rdma::{
    memory::Chunk,
    qp::{self, Arrival, Gather, Message, QueuePair, SendQueue},
    Address, Client, ClientHandler, Device, Path, ProtectionDomain,
};

module! {
    type: Module,
    name: "rdma_gather",
    description: "Sends from chunks, and keeps received messages",
    license: "GPL",
}

const MESSAGES: usize = 4;
const SIZE: usize = 12_000;
/// Two that touch, and one behind a stretch of the buffer.
const GAPS: [(usize, usize); 3] = [(5, 4000), (4005, 3001), (8000, 3000)];

fn byte(offset: usize) -> u8 {
    (offset % 251) as u8
}

fn is_right(message: &[u8]) -> bool {
    message.iter().copied().eq((0..SIZE).map(byte))
}

fn report_refusals(message: &mut Gather<'_>) -> rdma::Result {
    let chunk = Chunk::new(100, GFP_ATOMIC)?;
    for (at, range) in [(SIZE - 200, 0..101), (0, 0..1), (SIZE - 99, 0..100)] {
        if let Err(error) = message.attach(at, &chunk, range) {
            pr_info!("refused: {}\n", error);
        }
    }
    Ok(())
}

#[derive(Default)]
struct End {
    sent: usize,
    attached: usize,
    arrived: usize,
    right: usize,
    refused: usize,
    kept: [Option<Message>; MESSAGES],
    done: Option<Arc<Completion>>,
}

impl End {
    fn send_one(&mut self, send: &mut SendQueue<'_>) -> Result {
        let mut message = send.reserve().ok_or(ENOSPC)?.gather();
        (message.iter_mut().enumerate()).for_each(|(at, it)| *it = byte(at));
        for (at, len) in GAPS {
            let mut chunk = Chunk::new(len + 7, GFP_ATOMIC)?;
            chunk[7..].copy_from_slice(&message[at..at + len]);
            message[at..at + len].fill(0xff);
            self.attached += usize::from(message.attach(at, &chunk, 7..len + 7)?);
        }
        if self.sent == 0 {
            report_refusals(&mut message)?;
        }
        message.post(SIZE)?;
        self.sent += 1;
        if self.sent < MESSAGES {
            send.call_again();
        }
        Ok(())
    }
}

impl qp::Handler for End {
    fn resumed(&mut self, send: &mut SendQueue<'_>) {
        if self.send_one(send).is_err() {
            send.disconnect();
        }
    }

    fn arrived(&mut self, _send: &mut SendQueue<'_>, message: Arrival<'_>) {
        self.right += usize::from(is_right(&message));
        match message.keep() {
            Ok(message) => self.kept[self.arrived] = Some(message),
            Err(_) => (self.refused, self.kept[0]) = (self.refused + 1, None),
        }
        self.arrived += 1;
        if self.arrived == MESSAGES {
            self.done.iter().for_each(|it| it.complete_all());
        }
    }

    fn closed(&mut self, _reason: rdma::Error) {
        self.done.iter().for_each(|it| it.complete_all());
    }
}

struct DeviceFinder(Arc<Mutex<Option<Device>>>);

impl ClientHandler for DeviceFinder {
    fn added(&self, device: Device) {
        self.0.lock().get_or_insert(device);
    }
}

#[inline(never)]
fn connect(device: &Device, done: &Arc<Completion>) -> Result<[QueuePair<End>; 2]> {
    let (port, pd) = (
        device.port(1).ok_or(ENODEV)?,
        ProtectionDomain::new(device)?,
    );
    let own = port.gids()?.first().ok_or(ENODEV)?.gid;
    let path = Path::resolve(&port, Address::Gid(own), Default::default())?;
    let mut config = qp::Config::new(MESSAGES, MESSAGES, SIZE);
    (config.gather, config.spares) = (6, 2);
    let create = || {
        let end = End {
            done: Some(done.clone()),
            ..End::default()
        };
        QueuePair::new(&pd, &port, config, end)
    };
    let (a, b) = (create()?, create()?);
    let (ours, theirs) = ((a.number(), a.psn()), (b.number(), b.psn()));
    Ok([
        a.ready_to_receive(&path, theirs.0)?
            .ready_to_send(theirs.1)?,
        b.ready_to_receive(&path, ours.0)?.ready_to_send(ours.1)?,
    ])
}

struct Module {
    kept: [Option<Message>; MESSAGES],
    _queue_pairs: [QueuePair<End>; 2],
    _client: Client,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let found = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        let client = Client::register(module, c"rdma_gather", DeviceFinder(found.clone()))?;
        let device = found.lock().take().ok_or(ENODEV)?;
        let done = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let [sender, receiver] = connect(&device, &done)?;
        sender.send_with(End::send_one)??;
        done.wait_for_completion();
        let attached = sender.with_handler(|it| it.attached)?;
        let (right, refused, kept) =
            receiver.with_handler(|it| (it.right, it.refused, it.kept.clone()))?;
        pr_info!("{attached} attached, {right} right, {refused} not kept\n");
        Ok(Self {
            kept,
            _queue_pairs: [sender, receiver],
            _client: client,
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let right = self.kept.iter().flatten().filter(|it| is_right(it)).count();
        pr_info!("{right} kept messages are still right\n");
    }
}
