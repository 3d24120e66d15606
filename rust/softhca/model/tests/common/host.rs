// SPDX-License-Identifier: GPL-2.0

//! A host: an adapter, its memory, and a consumer with one RC QP and one UD QP.

use super::ram::{Buffer, Grant, Ram, Reason, TestBus, PAGE_SIZE};
use softhca_model::adapter::{Adapter, Upcall};
use softhca_model::completion::{Completion, WcError};
use softhca_model::limits::{Limits, MAX_INLINE};
use softhca_model::management::{Mad, MadResult, Node, MAD_LEN};
use softhca_model::memory::{self, initial_key, Access, Extent, Pd, Registration};
use softhca_model::owner::Owner;
use softhca_model::port::{Mtu, PortId};
use softhca_model::profile::{Profile, Quirks};
use softhca_model::qp::attributes::{
    Attributes, Changes, InitAttributes, QpState, QpType, SharedReceives,
};
use softhca_model::sge::{Payload, Sge, SgeList};
use softhca_model::srq::{Srq, SrqBuffer};
use softhca_model::work::{ReceiveRequest, RemoteAddress, SendOp, SendRequest};
use softhca_model::{cq::Cq, cq::CqBuffer, error::Result, event::Event, qp::Qp, qp::Report};
use softhca_wire::{Lid, SendExtension};
use std::{cell::RefCell, collections::VecDeque, ops::Range, rc::Rc};

/// Indexes into [`Host::qps`].
pub const RC: usize = 0;
pub const UD: usize = 1;

pub const PD: Pd = Pd(1);
pub const QUEUE_DEPTH: u32 = 32;
pub const ALL_RIGHTS: Access = Access::ALL;

/// An SGE.
#[derive(Clone, Copy)]
pub struct Segment {
    pub buffer: Buffer,
    pub key: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Flags {
    pub unsignaled: bool,
    pub fenced: bool,
    pub inline: bool,
}

/// A region for fast registration, or of a program's memory.
#[derive(Clone)]
pub struct Region {
    pub registration: Registration,
    pages: Vec<Buffer>,
}

impl Region {
    pub fn at(&self, offset: usize) -> RemoteAddress {
        RemoteAddress {
            address: self.registration.address + offset as u64,
            key: self.registration.key,
        }
    }

    /// An SGE that uses the region's key.
    pub fn segment(&self, offset: usize, len: usize) -> Segment {
        let RemoteAddress { address, key } = self.at(offset);
        let buffer = Buffer { address, len };
        Segment { buffer, key }
    }

    /// The registered part of each page.
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        let start = self.registration.address as usize % PAGE_SIZE;
        let end = start.saturating_add(self.registration.len as usize);
        self.pages.iter().enumerate().map(move |(index, page)| {
            let locate = |offset: usize| {
                page.address as usize + offset.saturating_sub(index * PAGE_SIZE).min(PAGE_SIZE)
            };
            locate(start)..locate(end)
        })
    }
}

struct PostedSend {
    id: u64,
    op: SendOp,
    signaled: bool,
}

/// What the consumer knows of a QP.
#[derive(Default)]
pub struct QpRecord {
    pub id: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    posted_sends: VecDeque<PostedSend>,
    posted_receives: VecDeque<u64>,
    pub send_completions: Vec<Completion>,
    pub receive_completions: Vec<Completion>,
    pub events: Vec<Event>,
}

impl QpRecord {
    /// The number of sends and the number of receives that are not known to be complete.
    pub fn outstanding(&self) -> (usize, usize) {
        (self.posted_sends.len(), self.posted_receives.len())
    }

    pub fn send_results(&self) -> Vec<Result<(), WcError>> {
        results(&self.send_completions)
    }

    pub fn receive_results(&self) -> Vec<Result<(), WcError>> {
        results(&self.receive_completions)
    }
}

fn results(completions: &[Completion]) -> Vec<Result<(), WcError>> {
    completions
        .iter()
        .map(|completion| completion.result.map(drop))
        .collect()
}

pub struct Host {
    pub adapter: Adapter<TestBus>,
    pub ram: Rc<RefCell<Ram>>,
    pub qps: [QpRecord; 2],
    /// If there is an SRQ, both QPs take their receives from it.
    pub srq: Option<SharedReceives>,
    /// The receives that were posted to the SRQ, and have not completed.
    pub shared_receives: Vec<u64>,
    pub srq_limit_events: usize,
    profile: &'static Profile,
    index: usize,
    dma_key: u32,
    next_id: u64,
}

impl Host {
    pub fn new(index: usize, profile: &'static Profile, quirks: Quirks) -> Self {
        let guid = (index as u64 + 1) << 16;
        let ram = Rc::new(RefCell::default());
        let node = Node {
            guid,
            system_guid: guid,
            description: [0; 64],
        };
        let mut host = Self {
            adapter: Adapter::new(node, 0..2, quirks, TestBus(Rc::clone(&ram))).unwrap(),
            ram,
            qps: Default::default(),
            srq: None,
            shared_receives: Vec::new(),
            srq_limit_events: 0,
            profile,
            index,
            dma_key: 0,
            next_id: 0,
        };
        host.dma_key = host.new_dma_key(PD, Access::LOCAL_WRITE);
        host.create_qp(RC, PD);
        host.create_qp(UD, PD);
        host
    }

    /// The port on `cable`.
    pub fn port(&self, cable: usize) -> PortId {
        self.adapter.shared.ports.id(cable as u32 + 1).unwrap()
    }

    pub fn lid(&self, cable: usize) -> Lid {
        Lid((10 * cable + self.index + 1) as u16)
    }

    /// Plugs in `cable`, and activates its port with the MADs that a subnet manager would send.
    pub fn activate_port(&mut self, cable: usize) {
        const PORT_INFO: u8 = 0x15;
        const PKEY_TABLE: u8 = 0x16;
        let port = self.port(cable);
        self.adapter.shared.ports[port].set_cable(Mtu::from_code(5));
        self.subnet_set(port, PKEY_TABLE, &[0xff, 0xff]);

        let mut info = [0; 64];
        info[8..10].copy_from_slice(&[0xfe, 0x80]);
        info[16..18].copy_from_slice(&self.lid(cable).0.to_be_bytes());
        info[36] = 5 << 4;
        // The logical and the physical state: first Polling, then Armed, then Active.
        for states in [[0, 2 << 4], [3, 0], [4, 0]] {
            info[32..34].copy_from_slice(&states);
            self.subnet_set(port, PORT_INFO, &info);
        }
        // The caller activates the other end too, so that end need not hear of the restart.
        while self.adapter.next_training().is_some() {}
    }

    fn subnet_set(&mut self, port: PortId, attribute: u8, data: &[u8]) {
        let mut mad: Mad = [0; MAD_LEN];
        mad[..4].copy_from_slice(&[1, 1, 1, 2]);
        mad[17] = attribute;
        mad[64..][..data.len()].copy_from_slice(data);
        let result = self.adapter.process_mad(port, &mut mad);
        assert!(matches!(result, MadResult::Reply) && mad[4..6] == [0, 0]);
    }

    pub fn create_cq(&mut self, owner: Owner, entries: u32) -> Option<u32> {
        let cq = Cq::new((), CqBuffer::new(owner, entries, &Limits::NORMAL).unwrap());
        self.adapter.shared.cqs.add(owner, Box::new(cq)).ok()
    }

    /// Replaces both QPs with QPs that share a new SRQ in `pd`.
    pub fn use_srq(&mut self, pd: Pd, max_wr: u32) {
        let limits = &self.profile.limits;
        let buffer = SrqBuffer::new(Owner::Kernel, max_wr, limits).unwrap();
        let srq = Srq::new((), buffer, limits.receive_sges.min(4), limits).unwrap();
        let srq = self
            .adapter
            .shared
            .srqs
            .add(Owner::Kernel, Box::new(srq))
            .ok()
            .unwrap();
        self.srq = Some(SharedReceives { srq, pd });
        self.create_qp(RC, PD);
        self.create_qp(UD, PD);
    }

    pub fn modify_srq(&mut self, max_wr: Option<u32>, limit: Option<u32>) -> Result {
        let new = |max_wr| SrqBuffer::new(Owner::Kernel, max_wr, &self.profile.limits);
        let mut buffer = max_wr.map(new).transpose()?;
        (self.adapter.shared.srqs).modify(self.srq.unwrap().srq, buffer.as_mut(), limit)
    }

    /// Creates `self.qps[qp]`, and destroys the QP that was there.
    pub fn create_qp(&mut self, qp: usize, pd: Pd) {
        self.adapter.remove_qp(self.qps[qp].id);
        let [send_cq, receive_cq] =
            [(); 2].map(|()| self.create_cq(Owner::Kernel, QUEUE_DEPTH).unwrap());
        let limits = &self.profile.limits;
        let init = InitAttributes {
            owner: Owner::Kernel,
            srq: self.srq,
            qp_type: [QpType::Rc, QpType::Ud][qp],
            pd,
            send_cq,
            receive_cq,
            signal_all: false,
            max_send_wr: QUEUE_DEPTH,
            max_recv_wr: QUEUE_DEPTH,
            max_send_sge: 4,
            max_recv_sge: limits.receive_sges.min(4),
            // The largest unit in which a profile grants inline data is 32 bytes.
            max_inline_data: limits.inline_bytes / 32 * 32,
        };
        let new = Box::new(Qp::new(qp, init, limits, self.profile).unwrap());
        self.qps[qp] = QpRecord {
            id: self.adapter.add_qp(new).ok().unwrap(),
            send_cq,
            receive_cq,
            ..QpRecord::default()
        };
    }

    pub fn attributes(&self, qp: usize) -> Attributes {
        self.adapter.qp(self.qps[qp].id).unwrap().attributes
    }

    pub fn report(&self) -> Report {
        let qp = self.adapter.qp(self.qps[RC].id).unwrap();
        qp.report(&self.adapter.shared.ports)
    }

    pub fn modify(&mut self, qp: usize, changes: Changes) -> Result {
        self.adapter.modify_qp(self.qps[qp].id, &changes)?;
        if changes.state == QpState::Reset {
            while self.adapter.discard_completions(self.qps[qp].id) {}
            let record = &mut self.qps[qp];
            let sends = record.posted_sends.drain(..).map(|send| send.id);
            for id in sends.chain(record.posted_receives.drain(..)) {
                self.ram.borrow_mut().revoke(Reason::Request(id));
            }
        }
        self.poll();
        Ok(())
    }

    pub fn set_state(&mut self, qp: usize, state: QpState) {
        let changes = Changes {
            state,
            ..Changes::default()
        };
        self.modify(qp, changes).unwrap();
    }

    pub fn new_dma_key(&mut self, pd: Pd, access: Access) -> u32 {
        initial_key(self.add_region(memory::Region::dma(pd, access).unwrap()))
    }

    fn add_region(&mut self, region: memory::Region<TestBus>) -> u32 {
        self.adapter
            .shared
            .memory
            .add(Owner::Kernel, Box::new(region))
            .ok()
            .unwrap()
    }

    /// Lays out a region that starts in the middle of a page, and whose pages are neither adjacent
    /// nor in order. It has no ID and no key yet.
    fn allocate_region(&mut self, len: usize, access: Access) -> Region {
        const ADDRESS: u64 = 0x7000_0000_0123;
        let count = (ADDRESS as usize % PAGE_SIZE + len).div_ceil(PAGE_SIZE);
        let allocate = |_| self.ram.borrow_mut().allocate(PAGE_SIZE, PAGE_SIZE);
        let mut pages: Vec<_> = (0..count).map(allocate).collect();
        pages.reverse();
        let registration = Registration {
            region: 0,
            key: 0,
            access,
            address: ADDRESS,
            len: len as u64,
        };
        Region {
            registration,
            pages,
        }
    }

    /// Allocates and maps a region, which is not registered yet.
    pub fn new_region(&mut self, len: usize, access: Access) -> Region {
        let mut region = self.allocate_region(len, access);
        let id = self.add_region(memory::Region::fast(PD, region.pages.len() as u32).unwrap());
        let memory = &mut self.adapter.shared.memory;
        memory.clear_pages(id, PAGE_SIZE, self.profile).unwrap();
        for &page in &region.pages {
            memory.add_page(id, page).unwrap();
        }
        (region.registration.region, region.registration.key) = (id, initial_key(id) | 0x5a);
        region
    }

    /// Registers a program's memory, as `ibv_reg_mr` does.
    pub fn new_user_region(&mut self, pd: Pd, len: usize, access: Access) -> Result<Region> {
        let mut region = self.allocate_region(len, access);
        let Registration { address, len, .. } = region.registration;
        let start = address as usize % PAGE_SIZE;
        let extent = Extent {
            address,
            len,
            start,
            access,
        };
        let id = self.add_region(memory::Region::user(pd, region.pages.clone(), extent)?);
        (region.registration.region, region.registration.key) = (id, initial_key(id));
        self.grant_region(&region, Reason::Pinned);
        Ok(region)
    }

    pub fn post_registration(&mut self, region: &Region) -> Result<u64> {
        let id = self.post(SendOp::Register(region.registration), &[])?;
        self.grant_region(region, Reason::Registering(id));
        Ok(id)
    }

    fn grant_region(&mut self, region: &Region, reason: Reason) {
        let access = region.registration.access;
        let grants = region.ranges().map(|range| Grant {
            reason,
            range,
            read: true,
            write: access.allows(Access::LOCAL_WRITE),
        });
        self.ram.borrow_mut().grants.extend(grants);
    }

    pub fn deregister(&mut self, region: &Region) {
        self.adapter
            .shared
            .memory
            .remove(region.registration.region);
        let in_region = |grant: &Grant| {
            region
                .pages
                .iter()
                .any(|page| page.range().contains(&grant.range.start))
        };
        self.ram
            .borrow_mut()
            .grants
            .retain(|grant| !in_region(grant));
    }

    pub fn region_contents(&self, region: &Region) -> Vec<u8> {
        let ram = self.ram.borrow();
        region
            .ranges()
            .map(|range| &ram.bytes[range])
            .collect::<Vec<_>>()
            .concat()
    }

    pub fn fill_region(&mut self, region: &Region, mut data: &[u8]) {
        for range in region.ranges() {
            let (part, rest) = data.split_at(range.len());
            self.ram.borrow_mut().bytes[range].copy_from_slice(part);
            data = rest;
        }
    }

    /// Copies `data` to a new buffer, and returns its SGE under the local DMA key.
    pub fn segment(&mut self, data: &[u8]) -> Segment {
        let mut ram = self.ram.borrow_mut();
        let (buffer, key) = (ram.allocate(data.len(), 1), self.dma_key);
        ram.bytes[buffer.range()].copy_from_slice(data);
        Segment { buffer, key }
    }

    pub fn contents(&self, segments: &[Segment]) -> Vec<u8> {
        let ram = self.ram.borrow();
        let parts = segments
            .iter()
            .map(|segment| &ram.bytes[segment.buffer.range()]);
        parts.collect::<Vec<_>>().concat()
    }

    /// Takes the ID for a new work request.
    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn grant(&mut self, id: u64, segments: &[Segment], write: bool) {
        let grants = segments.iter().map(|segment| Grant {
            reason: Reason::Request(id),
            range: segment.buffer.range(),
            read: !write,
            write,
        });
        self.ram.borrow_mut().grants.extend(grants);
    }

    /// Posts a signalled work request, and returns its ID.
    pub fn post(&mut self, op: SendOp, segments: &[Segment]) -> Result<u64> {
        self.post_with(op, segments, Flags::default())
    }

    pub fn post_with(&mut self, op: SendOp, segments: &[Segment], flags: Flags) -> Result<u64> {
        let qp = if matches!(op, SendOp::Datagram(..)) {
            UD
        } else {
            RC
        };
        let (id, signaled) = (self.new_id(), !flags.unsignaled);
        let payload = if flags.inline {
            let (data, mut bytes) = (self.contents(segments), [0; MAX_INLINE]);
            bytes[..data.len()].copy_from_slice(&data);
            Payload::Inline(bytes, data.len())
        } else {
            Payload::Sges(sge_list(segments))
        };
        let request = SendRequest {
            id,
            op,
            payload,
            signaled,
            solicited: false,
            fenced: flags.fenced,
        };
        self.adapter.post_send(self.qps[qp].id, request)?;
        if !flags.inline {
            self.grant(id, segments, op.fetches());
        }
        self.qps[qp]
            .posted_sends
            .push_back(PostedSend { id, op, signaled });
        self.poll();
        Ok(id)
    }

    /// Posts to the SRQ instead, if there is one.
    pub fn post_receive(&mut self, qp: usize, segments: &[Segment]) -> Result<u64> {
        let (id, buffers) = (self.new_id(), sge_list(segments));
        let request = ReceiveRequest { id, buffers };
        if let Some(shared) = self.srq {
            self.adapter.shared.srqs.post(shared.srq, request)?;
            self.shared_receives.push(id);
        } else {
            self.adapter.post_receive(self.qps[qp].id, request)?;
            self.qps[qp].posted_receives.push_back(id);
        }
        self.grant(id, segments, true);
        self.poll();
        Ok(id)
    }

    /// Takes all completions and upcalls. Call it after each call to the adapter, so that a grant
    /// ends as soon as its work request does.
    pub fn poll(&mut self) {
        for qp in [RC, UD] {
            while let Some((completion, handle)) = self.adapter.poll(self.qps[qp].receive_cq) {
                assert_eq!(handle, qp);
                self.receive_completed(qp, completion);
            }
            while let Some((completion, handle)) = self.adapter.poll(self.qps[qp].send_cq) {
                assert_eq!(handle, qp);
                self.send_completed(qp, completion);
            }
        }
        while let Some(upcall) = self.adapter.next_upcall() {
            match upcall {
                Upcall::Qp(qp, events) => self.qps[qp].events.extend(events.iter()),
                Upcall::Cq(upcall) => {
                    assert!(!upcall.overrun, "a CQ as large as its queue overran")
                }
                Upcall::SrqLimit(()) => self.srq_limit_events += 1,
                Upcall::Port(..) => {}
            }
        }
    }

    fn receive_completed(&mut self, qp: usize, completion: Completion) {
        let (record, mut ram) = (&mut self.qps[qp], self.ram.borrow_mut());
        if self.srq.is_some() {
            let posted = self
                .shared_receives
                .iter()
                .position(|&id| id == completion.id);
            self.shared_receives
                .remove(posted.expect("a completion for no outstanding receive"));
        } else {
            assert_eq!(
                record.posted_receives.pop_front(),
                Some(completion.id),
                "not the oldest receive"
            );
        }
        ram.revoke(Reason::Request(completion.id));
        if let Ok(SendExtension::Invalidate(key)) =
            completion.result.map(|success| success.extension)
        {
            ram.revoke(Reason::Registered(key));
        }
        record.receive_completions.push(completion);
    }

    /// A completion also shows that the unsignalled requests before it have succeeded.
    fn send_completed(&mut self, qp: usize, completion: Completion) {
        let (record, mut ram) = (&mut self.qps[qp], self.ram.borrow_mut());
        loop {
            let send = record
                .posted_sends
                .pop_front()
                .expect("a completion for no outstanding send");
            let is_last = send.id == completion.id;
            let succeeded = !is_last || completion.result.is_ok();
            assert!(
                !succeeded || send.signaled == is_last,
                "send {} has a missing or an extra completion",
                send.id
            );
            ram.revoke(Reason::Request(send.id));
            match send.op {
                SendOp::Invalidate(key) if succeeded => ram.revoke(Reason::Registered(key)),
                SendOp::Register(Registration { key, .. }) if succeeded => {
                    let grants = ram.grants.iter_mut();
                    for grant in grants.filter(|grant| grant.reason == Reason::Registering(send.id))
                    {
                        grant.reason = Reason::Registered(key);
                    }
                }
                // A registration that was flushed may have been executed, so its grant stays.
                _ if completion.result.err() == Some(WcError::Flushed) => {}
                _ => ram.revoke(Reason::Registering(send.id)),
            }
            if is_last {
                return record.send_completions.push(completion);
            }
        }
    }
}

pub fn sge_list(segments: &[Segment]) -> SgeList<TestBus> {
    let mut list = SgeList::default();
    for &Segment { buffer, key } in segments {
        list.push(Sge { buffer, key }).unwrap();
    }
    list
}
