// SPDX-License-Identifier: GPL-2.0

//! Runs valid and invalid RDMA READs and WRITEs between two QPs on one port, and logs the results.

#![forbid(unsafe_code)]

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::{delay::fsleep, Delta},
};
use rdma::{
    memory::{Buffer, Region, Remote},
    qp::{self, Notice, QueuePair, SendQueue},
    Access, Address, Client, ClientHandler, Device, Path, Port, ProtectionDomain,
};

module! {
    type: OneSided,
    name: "rdma_one_sided",
    description: "Tests one-sided RDMA in the rdma crate",
    license: "GPL",
}

/// Larger than one block of a region, and not a multiple of the page size.
const SIZE: usize = 40_001;

/// The argument of the latest call of each callback.
#[derive(Default)]
struct Callbacks {
    message: Option<usize>,
    notice: Option<Notice>,
    buffer: Option<Buffer>,
    region: Option<Region>,
    closed: Option<rdma::Error>,
}

impl qp::Handler for Callbacks {
    fn received(&mut self, _: &mut SendQueue<'_>, message: &[u8]) {
        self.message = Some(message.len());
    }

    fn notified(&mut self, _: &mut SendQueue<'_>, notice: Notice) {
        self.notice = Some(notice);
    }

    fn transferred(&mut self, _: &mut SendQueue<'_>, buffer: Buffer) {
        self.buffer = Some(buffer);
    }

    fn revoked(&mut self, _: &mut SendQueue<'_>, region: Region) {
        self.region = Some(region);
    }

    fn closed(&mut self, reason: rdma::Error) {
        self.closed = Some(reason);
    }
}

struct End {
    pd: ProtectionDomain,
    qp: QueuePair<Callbacks>,
}

impl End {
    fn post<T, E: Into<rdma::Error>>(
        &self,
        post: impl FnOnce(&mut SendQueue<'_>) -> Result<T, E>,
    ) -> rdma::Result<T> {
        self.qp.send_with(|_, send| post(send).map_err(E::into))?
    }

    fn wait<T>(&self, take: impl Fn(&mut Callbacks) -> Option<T>) -> Result<T> {
        for _ in 0..30_000 {
            match self.qp.with_handler(&take)? {
                Some(found) => return Ok(found),
                None => fsleep(Delta::from_millis(1)),
            }
        }
        Err(ETIMEDOUT)
    }

    /// A buffer of `SIZE` bytes that count up from `first`. It has three segments if the adapter
    /// allows.
    fn buffer(&self, first: u8) -> Result<Buffer> {
        let mut buffer = match self.pd.device().limits().segments {
            1 | 2 => Buffer::new(&self.pd, SIZE),
            _ => Buffer::with_segments(&self.pd, &[1, SIZE - 5001, 5000]),
        }?;
        (buffer.segments_mut().flatten().zip(counting(first))).for_each(|(to, byte)| *to = byte);
        Ok(buffer)
    }

    /// Exposes `region`, and waits until a later message has arrived, which shows that the
    /// registration is done.
    fn expose(&self, peer: &Self, region: &mut Region, access: Access) -> Result<Remote> {
        let remote = self.post(|send| send.expose(region, access))?;
        self.post(|send| send.send(&remote.to_bytes()))?;
        peer.wait(|seen| seen.message.take())?;
        Ok(remote)
    }
}

/// A byte pattern whose period is prime, so that misplaced data is detected.
fn counting(first: u8) -> impl Iterator<Item = u8> {
    (0..251).cycle().skip(first.into())
}

fn holds(region: &Region, expected: impl Iterator<Item = u8>) -> Result<bool> {
    let mut copy = KVVec::from_elem(0, SIZE, GFP_KERNEL)?;
    region.copy_to(0, &mut copy)?;
    Ok(copy.iter().copied().eq(expected.take(SIZE)))
}

/// An initiator and a target, each with a PD of its own.
fn pair(port: &Port, target_access: Access) -> Result<[End; 2]> {
    let gids = port.gids()?;
    let own = gids.iter().min_by_key(|own| own.gid.ip()).ok_or(ENODEV)?;
    let path = Path::resolve(port, Address::Gid(own.gid), Default::default())?;
    let make = |access| -> Result<_> {
        let pd = ProtectionDomain::new(port.device())?;
        let mut config = qp::Config::new(4, 4, 64);
        (config.remote_access, config.segments) = (access, port.device().limits().segments.min(3));
        Ok((QueuePair::new(&pd, port, config, Callbacks::default())?, pd))
    };
    let ((one, pd), (two, other_pd)) = (make(Access::None)?, make(target_access)?);
    let (numbers, psns) = ((one.number(), two.number()), (one.psn(), two.psn()));
    let (one, two) = (
        one.ready_to_receive(&path, numbers.1)?,
        two.ready_to_receive(&path, numbers.0)?,
    );
    Ok([
        End {
            pd,
            qp: one.ready_to_send(psns.1)?,
        },
        End {
            pd: other_pd,
            qp: two.ready_to_send(psns.0)?,
        },
    ])
}

fn invalidate(initiator: &End, target: &End, region: &mut Region, remote: Remote) -> Result<bool> {
    initiator
        .qp
        .send_with(|_, send| send.reserve().map(|slot| slot.post_invalidating(3, remote)))?
        .ok_or(EAGAIN)??;
    target.wait(|seen| seen.message.take())?;
    match target.wait(|seen| seen.notice.take())? {
        Notice::Invalidated(key) => {
            Ok(!Region::new(&target.pd, 1)?.acknowledge(key) && region.acknowledge(key))
        }
        _ => Ok(false),
    }
}

fn proper_use(port: &Port) -> Result {
    let [initiator, target] = pair(port, Access::ReadWrite)?;
    let mut region = Region::new(&target.pd, SIZE)?;
    let first = target.expose(&initiator, &mut region, Access::Write)?;
    let buffer = initiator.buffer(1)?;
    pr_info!("segments: {}\n", buffer.segments().count());
    initiator.post(|send| send.write(buffer, first))?;
    initiator.wait(|seen| seen.buffer.take())?;
    pr_info!("write: {}\n", holds(&region, counting(1))?);

    let buffer = initiator.buffer(7)?;
    initiator.post(|send| send.write_with_immediate(buffer, first, 0x0102_0304))?;
    let notice = target.wait(|seen| seen.notice.take())?;
    pr_info!(
        "write with immediate: {:x?}, {}\n",
        notice,
        holds(&region, counting(7))?
    );
    let buffer = initiator.wait(|seen| seen.buffer.take())?;

    initiator
        .qp
        .send_with(|_, send| send.reserve().map(|slot| slot.post_with_immediate(5, 77)))?
        .ok_or(EAGAIN)??;
    let len = target.wait(|seen| seen.message.take())?;
    pr_info!(
        "send with immediate: {:?}, {} bytes\n",
        target.wait(|seen| seen.notice.take())?,
        len
    );

    pr_info!(
        "remote invalidation: {}\n",
        invalidate(&initiator, &target, &mut region, first)?
    );
    region.copy_from(32_767, b"edge")?;
    let second = target.expose(&initiator, &mut region, Access::Read)?;
    pr_info!("fresh key: {}\n", second.ne(&first));
    let part = second.part(100, SIZE - 100)?;
    initiator.post(|send| send.read(buffer, part))?;
    let buffer = initiator.wait(|seen| seen.buffer.take())?;
    let expected = counting(107)
        .enumerate()
        .map(|(at, byte)| *b"edge".get(at.wrapping_sub(32_667)).unwrap_or(&byte));
    let mut expected = expected.take(SIZE - 100);
    let same = |bytes: &[u8]| bytes.iter().zip(&mut expected).all(|(a, b)| *a == b);
    pr_info!("read: {}\n", buffer.segments().all(same));
    Ok(())
}

/// Writes or reads memory that the target has not exposed for that access.
fn forbidden_access(port: &Port, how: &str) -> Result {
    let [initiator, target] = pair(port, Access::ReadWrite)?;
    let mut region = Region::new(&target.pd, SIZE)?;
    let access = if how == "read only" {
        Access::Read
    } else {
        Access::Write
    };
    let mut remote = target.expose(&initiator, &mut region, access)?;
    let shifted = |by: i128| {
        Remote::from_bytes((i128::from_be_bytes(remote.to_bytes()) + (by << 64)).to_be_bytes())
    };
    match how {
        "one byte beyond" => remote = shifted(1),
        "one byte before" => remote = shifted(-1),
        "invalidated key" => _ = invalidate(&initiator, &target, &mut region, remote)?,
        "revoked key" | "old key" => {
            target.post(|send| send.revoke(region))?;
            region = target.wait(|seen| seen.region.take())?;
            if how == "old key" {
                target.expose(&initiator, &mut region, access)?;
            }
        }
        _ => {}
    }
    let buffer = initiator.buffer(1)?;
    initiator.post(|send| match how {
        "write only" => send.read(buffer, remote),
        _ => send.write(buffer, remote),
    })?;
    let error = initiator.wait(|seen| seen.closed)?;
    pr_info!(
        "{}: unchanged {}: {}\n",
        how,
        holds(&region, core::iter::repeat(0))?,
        error
    );
    Ok(())
}

fn refusals(port: &Port) -> Result {
    let report = |what: &str, result: rdma::Result| match result {
        Ok(()) => pr_info!("{}: accepted\n", what),
        Err(error) => pr_info!("{}: {}\n", what, error),
    };
    let [initiator, target] = pair(port, Access::Write)?;
    let mut region = Region::new(&target.pd, SIZE)?;
    let mut foreign = Region::new(&initiator.pd, SIZE)?;
    report(
        "foreign region",
        target
            .post(|send| send.expose(&mut foreign, Access::Write))
            .map(drop),
    );
    report(
        "more rights",
        target
            .post(|send| send.expose(&mut region, Access::Read))
            .map(drop),
    );
    let hidden = Region::new(&target.pd, 1)?;
    report("hidden region", target.post(|send| send.revoke(hidden)));
    let remote = target.expose(&initiator, &mut region, Access::Write)?;
    report(
        "exposed twice",
        target
            .post(|send| send.expose(&mut region, Access::Write))
            .map(drop),
    );
    let buffer = target.buffer(0)?;
    report(
        "foreign buffer",
        initiator.post(|send| send.write(buffer, remote)),
    );
    let buffer = Buffer::new(&initiator.pd, SIZE - 1)?;
    report(
        "short buffer",
        initiator.post(|send| send.write(buffer, remote)),
    );
    let too_many = Buffer::with_segments(&initiator.pd, &[SIZE; 4]);
    report(
        "four segments",
        too_many.and_then(|buffer| initiator.post(|send| send.write(buffer, remote))),
    );
    report("part beyond", remote.part(SIZE, 1).map(drop));
    report("copy beyond", region.copy_from(usize::MAX, &[0; 2]));
    report("huge region", Region::new(&target.pd, usize::MAX).map(drop));

    let buffer = initiator.buffer(9)?;
    initiator.post(|send| send.write(buffer, remote))?;
    initiator.wait(|seen| seen.buffer.take())?;
    pr_info!("after refusals: {}\n", holds(&region, counting(9))?);
    Ok(())
}

struct DeviceFinder(Arc<Mutex<Option<Device>>>);

impl ClientHandler for DeviceFinder {
    fn added(&self, device: Device) {
        self.0.lock().get_or_insert(device);
    }
}

/// Holds an exposed region and a posted buffer while the test removes the device.
struct OneSided {
    region: Region,
    buffer: Buffer,
    _ends: [End; 2],
    _client: Client,
}

impl kernel::Module for OneSided {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let found = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        let client = Client::register(module, c"rdma_one_sided", DeviceFinder(found.clone()))?;
        let port = found
            .lock()
            .as_ref()
            .and_then(|device| device.port(1))
            .ok_or(ENODEV)?;
        proper_use(&port)?;
        refusals(&port)?;
        for how in [
            "one byte beyond",
            "one byte before",
            "revoked key",
            "invalidated key",
            "old key",
            "read only",
            "write only",
        ] {
            forbidden_access(&port, how)?;
        }

        let [initiator, target] = pair(&port, Access::Write)?;
        let mut region = Region::new(&target.pd, SIZE)?;
        let remote = target.expose(&initiator, &mut region, Access::Write)?;
        // The peer's QP is closed, so the WRITE fails and its buffer stays in the sender's QP.
        let [stuck, End { qp, .. }] = pair(&port, Access::None)?;
        qp.close();
        let buffer = stuck.buffer(0)?;
        stuck.post(|send| send.write(buffer, remote))?;
        Ok(Self {
            region,
            buffer: initiator.buffer(3)?,
            _ends: [stuck, target],
            _client: client,
        })
    }
}

impl Drop for OneSided {
    fn drop(&mut self) {
        let mut copy = [0; 4];
        let copied = self
            .region
            .copy_from(1, b"late")
            .and(self.region.copy_to(1, &mut copy));
        let bytes = self.buffer.segments().flatten().copied();
        let intact = copied.is_ok() && copy == *b"late" && bytes.eq(counting(3).take(SIZE));
        pr_info!("memory at unload: {}\n", intact);
    }
}
