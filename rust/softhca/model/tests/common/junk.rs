// SPDX-License-Identifier: GPL-2.0

//! Arbitrary packets, verbs, MADs and clock ticks, against a connected pair of adapters.
//!
//! Most fields are valid most of the time. Otherwise nearly every packet would be dropped at the
//! first check.

use super::host::{Flags, Host, Region, Segment, ALL_RIGHTS, PD, QUEUE_DEPTH, RC, UD};
use super::network::{no_crc, Connection, Faults, Network, ACK_TIMEOUT, QKEY};
use super::random::{Generator, Random};
use softhca_model::limits::MAX_INLINE;
use softhca_model::management::MAD_LEN;
use softhca_model::profile::{Profile, Quirks};
use softhca_model::qp::attributes::{Changes, Migration, QpState};
use softhca_model::work::{Destination, RemoteAddress, SendOp};
use softhca_model::{adapter::McastAttachment, cq::Arming, memory::Access, port::Mtu};
use softhca_model::{cq::CqBuffer, limits::Limits, owner::Owner};
use softhca_wire::*;

const REGION_LEN: usize = 9000;
const GROUP: (Gid, Lid) = ([0xff; 16], Lid(0xc001));

pub struct Junk<R> {
    pub random: R,
    pub network: Network,
    connection: Connection,
    /// Each host's regions: with all rights, read-only, not registered at first, and a program's.
    regions: [[Region; 4]; 2],
    /// The host that the current action applies to.
    host: usize,
}

impl<R: Random> Junk<R> {
    pub fn new(mut random: R) -> Self {
        let connection = Self::random_connection(&mut random);
        let hosts = [0, 1].map(|index| Self::random_host(&mut random, index));
        let mut network = Network::between(hosts, Generator::new(0), &connection);
        let regions = [0, 1].map(|host| {
            [
                network.register(host, REGION_LEN, ALL_RIGHTS),
                network.register(host, REGION_LEN, Access::REMOTE_READ),
                network.hosts[host].new_region(REGION_LEN, ALL_RIGHTS),
                Self::user_region(&mut random, &mut network.hosts[host]),
            ]
        });
        Self {
            random,
            network,
            connection,
            regions,
            host: 0,
        }
    }

    fn user_region(random: &mut R, host: &mut Host) -> Region {
        let access = random.pick(&[
            ALL_RIGHTS,
            ALL_RIGHTS,
            Access::READ_WRITE,
            Access::REMOTE_READ,
        ]);
        host.new_user_region(PD, REGION_LEN, access).unwrap()
    }

    fn random_host(random: &mut R, index: usize) -> Host {
        let profile = match random.percent(30) {
            true => random.pick(&Profile::ALL),
            false => &Profile::NONE,
        };
        let quirks = Quirks {
            require_grh: random.percent(10),
            zero_guid: false,
            opa_mtu: random.percent(10),
        };
        let mut host = Host::new(index, profile, quirks);
        if random.percent(30) {
            host.use_srq(PD, QUEUE_DEPTH);
        }
        host
    }

    fn random_connection(random: &mut R) -> Connection {
        Connection {
            psns: [(); 2].map(|()| random.pick(&[0, 0x7f_fffe, 0xff_fffe])),
            retry_count: random.pick(&[7, 1, 0]),
            rnr_retry: random.pick(&[7, 1, 0]),
            reads: random.pick(&[16, 2, 1, 0]),
            alternate: random.percent(50),
            ..Connection::random(random)
        }
    }

    /// Does one arbitrary thing. A verb may fail, but nothing may panic.
    pub fn act(&mut self) {
        self.host = self.random.below(2);
        match self.random.below(32) {
            0..8 => {
                for _ in 0..=self.random.below(8) {
                    self.network.step();
                }
            }
            8..15 => self.inject_packet(),
            15..22 => self.post_send(),
            22..26 => {
                let (qp, segments) = (self.random.pick(&[RC, RC, UD]), self.segments());
                let _ = self.network.hosts[self.host].post_receive(qp, &segments);
            }
            26 => self.post_registration(),
            27 => self.network.now += self.random.pick(&[1, ACK_TIMEOUT, 1000 * ACK_TIMEOUT]),
            28 => self.disturb(),
            _ => self.reconnect_if_failed(),
        }
    }

    /// Moves every QP to the error state, which must complete every work request.
    pub fn finish(&mut self) {
        for host in &mut self.network.hosts {
            for qp in [RC, UD] {
                host.set_state(qp, QpState::Error);
                // This completion covers the unsignalled requests that succeeded before it.
                let op = [
                    SendOp::Send(SendExtension::None),
                    SendOp::Datagram(Self::nowhere(), None),
                ][qp];
                let is_full = host.qps[qp].outstanding().0 == QUEUE_DEPTH as usize;
                assert_eq!(host.post(op, &[]).is_err(), is_full);
                assert!(is_full || host.qps[qp].outstanding().0 == 0);
                assert_eq!(host.qps[qp].outstanding().1, 0);
            }
        }
        self.network.run();
    }

    fn nowhere() -> Destination {
        Destination {
            address: Default::default(),
            qp: 0,
            qkey: 0,
            pkey_index: 0,
        }
    }

    /// Usually `valid`. Otherwise a value that is near it, extreme or arbitrary.
    fn mostly(&mut self, valid: u32) -> u32 {
        if !self.random.percent(4) {
            return valid;
        }
        let any = self.random.word();
        self.random.pick(&[
            valid.wrapping_add(1),
            valid.wrapping_sub(1),
            0,
            u32::MAX,
            any,
        ])
    }

    fn length(&mut self) -> usize {
        let (mtu, any) = (self.connection.mtu.bytes(), self.random.below(REGION_LEN));
        self.random.pick(&[mtu, 0, 1, 100, mtu + 1, 2 * mtu, any])
    }

    fn region(&mut self, host: usize) -> Region {
        self.regions[host][self.random.pick(&[0, 0, 0, 0, 3, 3, 3, 1, 2])].clone()
    }

    /// A place for `len` bytes in a region of `host`, often at the very start or end.
    fn remote(&mut self, host: usize, len: usize) -> RemoteAddress {
        let last = REGION_LEN.saturating_sub(len);
        let offset = self.random.pick(&[0, last, last / 2]);
        let RemoteAddress { address, key } = self.region(host).at(offset);
        let (high, low) = (
            self.mostly((address >> 32) as u32),
            self.mostly(address as u32),
        );
        RemoteAddress {
            address: (u64::from(high) << 32) | u64::from(low),
            key: self.mostly(key),
        }
    }

    fn atomic(&mut self, host: usize) -> Atomic {
        let RemoteAddress { address, key } = self.remote(host, 2 * Atomic::LEN);
        let aligned = address.wrapping_add(7) & !7;
        let swap = AtomicOp::CompareSwap {
            compare: self.random.pick(&[0, 0xeeee_eeee_eeee_eeee]),
            swap: 0,
        };
        Atomic {
            address: aligned.wrapping_add(self.mostly(0).into()),
            key,
            op: self.random.pick(&[swap, AtomicOp::FetchAdd(u64::MAX)]),
        }
    }

    fn segments(&mut self) -> Vec<Segment> {
        let count = self.random.pick(&[1, 1, 1, 1, 2, 2, 0, 5]);
        (0..count).map(|_| self.segment()).collect()
    }

    fn segment(&mut self) -> Segment {
        let len = self.length();
        let mut segment = match self.random.percent(20) {
            true => {
                let (offset, len) = (self.mostly(0), self.mostly(len as u32));
                self.region(self.host)
                    .segment(offset as usize, len as usize)
            }
            false => self.network.hosts[self.host].segment(&vec![0x5a; len]),
        };
        segment.key = self.mostly(segment.key);
        segment
    }

    fn immediate(&mut self) -> Option<u32> {
        self.random.pick(&[None, Some(7)])
    }

    /// The extension of a SEND to `receiver`.
    fn extension(&mut self, receiver: usize) -> SendExtension {
        match self.random.below(16) {
            0..12 => SendExtension::None,
            12..15 => SendExtension::Immediate(7),
            _ => SendExtension::Invalidate(self.remote(receiver, 0).key),
        }
    }

    fn post_send(&mut self) {
        let (is_atomic, peer) = (self.random.percent(15), 1 - self.host);
        let segments = match is_atomic && self.random.percent(90) {
            true => vec![self.network.hosts[self.host].segment(&[0; Atomic::LEN])],
            false => self.segments(),
        };
        let len = segments.iter().map(|segment| segment.buffer.len).sum();
        let op = match self.random.below(16) {
            _ if is_atomic => SendOp::Atomic(self.atomic(peer)),
            0..4 => SendOp::Send(self.extension(peer)),
            4..8 => SendOp::Write(self.remote(peer, len), self.immediate()),
            8..13 => SendOp::Read(self.remote(peer, len)),
            13 => SendOp::Invalidate(self.remote(self.host, 0).key),
            _ => SendOp::Datagram(self.destination(), self.immediate()),
        };
        let memory = self.network.hosts[self.host].ram.borrow().bytes.len();
        let in_memory = segments
            .iter()
            .all(|segment| segment.buffer.range().end <= memory);
        let flags = Flags {
            unsignaled: self.random.percent(20),
            fenced: self.random.percent(20),
            inline: len <= MAX_INLINE && in_memory && self.random.percent(30),
        };
        let _ = self.network.hosts[self.host].post_with(op, &segments, flags);
    }

    fn destination(&mut self) -> Destination {
        let multicast = self.random.percent(30);
        let mut address = self
            .network
            .path(self.host, 0, multicast || self.connection.global)
            .address;
        let mut qp = self.network.hosts[1 - self.host].qps[UD].id;
        if let Some(global) = address.global.as_mut().filter(|_| multicast) {
            ((global.gid, address.lid), qp) = (GROUP, BaseTransport::MULTICAST_QP);
        }
        address.lid = Lid(self.mostly(address.lid.0.into()) as u16);
        Destination {
            address,
            qp: self.mostly(qp),
            qkey: self.mostly(QKEY),
            pkey_index: 0,
        }
    }

    fn post_registration(&mut self) {
        let mut region = self.regions[self.host][self.random.below(4)].clone();
        let registration = &mut region.registration;
        if self.random.percent(80) {
            let _ = self.network.hosts[self.host].post(SendOp::Invalidate(registration.key), &[]);
        }
        registration.key = self.mostly(registration.key);
        registration.access = Access(self.mostly(registration.access.0));
        registration.address = registration
            .address
            .wrapping_add(self.mostly(0) as i32 as u64);
        registration.len = self.mostly(registration.len as u32) as i32 as u64;
        let _ = self.network.hosts[self.host].post_registration(&region);
    }

    fn part<S, E>(&mut self, start: S, end: E) -> Part<S, E> {
        let (first, last) = self.random.pick(&[
            (true, true),
            (true, true),
            (true, false),
            (false, false),
            (false, true),
        ]);
        Part {
            start: first.then_some(start),
            end: last.then_some(end),
        }
    }

    /// An operation for a packet to the current host, and the length of the whole message.
    fn operation(&mut self) -> (Operation, usize) {
        let len = self.length();
        let RemoteAddress { address, key } = self.remote(self.host, len);
        let range = RemoteRange {
            address,
            key,
            len: self.mostly(len as u32),
        };
        let (extension, immediate) = (self.extension(self.host), self.immediate());
        let operation = match self.random.below(19) {
            0..3 => Operation::Send(self.part((), extension)),
            3..6 => Operation::Write(self.part(range, immediate)),
            6..9 => return (Operation::Read(range), 0),
            9..11 => Operation::ReadResponse(self.part((), ()), 0),
            11..14 => {
                let timer = self.random.below(32) as u8;
                let fatal = self.random.pick(&[
                    Nak::InvalidRequest,
                    Nak::RemoteAccess,
                    Nak::RemoteOperation,
                ]);
                let syndromes = [
                    Syndrome::Ack,
                    Syndrome::Ack,
                    Syndrome::ReceiverNotReady(timer),
                    Syndrome::Nak(Nak::Sequence),
                    Syndrome::Nak(fatal),
                ];
                return (Operation::Acknowledge(self.random.pick(&syndromes), 0), 0);
            }
            14 => Operation::Datagram(Datagram {
                qkey: self.mostly(QKEY),
                source_qp: 1,
                immediate,
            }),
            15..17 => return (Operation::Atomic(self.atomic(self.host)), 0),
            17 => return (Operation::AtomicAcknowledge(7, 0), 0),
            _ => Operation::Unsupported(0x15),
        };
        (operation, len)
    }

    /// Gives the current host a packet that looks as if its peer had sent it.
    fn inject_packet(&mut self) {
        let (operation, len) = self.operation();
        let (host, peer) = (
            &self.network.hosts[self.host],
            &self.network.hosts[1 - self.host],
        );
        let attributes = host.attributes(RC);
        let cable = attributes.path.address.port.index() ^ usize::from(self.random.percent(5));
        let (next_to_send, expected) = host.report().psns;
        let (qp, psn) = match operation {
            Operation::Datagram(_) => (UD, expected),
            Operation::Acknowledge(..)
            | Operation::ReadResponse(..)
            | Operation::AtomicAcknowledge(..) => (RC, next_to_send.previous()),
            _ => (RC, expected),
        };
        let (qp, port) = (host.qps[qp].id, host.port(cable));
        let local = LocalRoute {
            virtual_lane: 0,
            service_level: 0,
            destination: host.lid(cable),
            source: peer.lid(cable),
        };
        let global = self.connection.global.then(|| GlobalRoute {
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 1,
            source: peer.adapter.shared.ports[port].gid(),
            destination: host.adapter.shared.ports[port].gid(),
        });
        let behind = self.random.pick(&[0, 0, 0, 0, 1, 2, 3, 8, 40]);
        let transport = BaseTransport {
            solicited: self.random.percent(20),
            migrated: (attributes.migration == Migration::Migrated) != self.random.percent(10),
            pkey: PKey(self.mostly(0xffff) as u16),
            destination_qp: self.mostly(qp),
            ack_request: self.random.percent(70),
            psn: Psn::new(self.mostly(psn.get().wrapping_sub(behind))),
        };

        let mut bytes = [0; MAX_PACKET];
        let mut buffer = PacketBuffer::new(&mut bytes);
        let len = self.mostly(len.min(self.connection.mtu.bytes()) as u32);
        buffer
            .start(
                &Header {
                    local,
                    global,
                    transport,
                    operation,
                },
                len as usize,
            )
            .fill(0xbd);
        let mut frame = buffer.finish(no_crc).to_vec();
        while self.random.percent(10) {
            let index = self.random.below(frame.len().min(80));
            frame[index] = self.random.below(256) as u8;
        }
        self.network.receive(self.host, cable, &frame);
    }

    /// Does one of the rarer things that a consumer, a subnet manager or a cable can do.
    fn disturb(&mut self) {
        let (cable, qp) = (self.random.below(2), self.random.below(2));
        let alternate = self.network.path(self.host, cable, self.connection.global);
        let host = &mut self.network.hosts[self.host];
        let port = host.port(cable);
        match self.random.below(12) {
            0 => {
                self.network.cables[cable] =
                    self.random
                        .pick(&[Faults::NONE, Faults::MIXED, Faults::DEAD])
            }
            1 => host.set_state(qp, self.random.pick(&[QpState::Error, QpState::Reset])),
            // The driver allows these changes only in this state.
            2 | 3 if host.attributes(RC).state == QpState::ReadyToSend => {
                let changes = Changes {
                    state: QpState::ReadyToSend,
                    alternate: self.random.percent(50).then_some(alternate),
                    migration: Some(self.random.pick(&[
                        Migration::Migrated,
                        Migration::Rearm,
                        Migration::Armed,
                    ])),
                    access: self
                        .random
                        .percent(20)
                        .then(|| Access(self.random.below(16) as u32)),
                    ..Changes::default()
                };
                let _ = host.modify(RC, changes);
            }
            4 => {
                let region = &mut self.regions[self.host][self.random.below(3)];
                host.deregister(region);
                *region = host.new_region(REGION_LEN, region.registration.access);
            }
            5 => {
                let ((gid, lid), qp) = (GROUP, host.qps[qp].id);
                let attachment = McastAttachment { qp, gid, lid };
                let _ = match self.random.percent(30) {
                    true => host.adapter.detach(attachment),
                    false => host.adapter.attach(attachment),
                };
            }
            6 => {
                let cq = self
                    .random
                    .pick(&[host.qps[qp].send_cq, host.qps[qp].receive_cq]);
                let arming = self.random.pick(&[Arming::Next, Arming::Solicited]);
                host.adapter.shared.cqs.arm(cq, arming).unwrap();
            }
            7 => host.adapter.shared.ports[port]
                .set_cable(Mtu::from_code(self.random.below(6) as u32)),
            8 => {
                let region = &mut self.regions[self.host][3];
                host.deregister(region);
                *region = Self::user_region(&mut self.random, host);
            }
            9 if host.srq.is_some() => {
                let mut attribute = || {
                    self.random
                        .pick(&[None, Some(0), Some(1), Some(4), Some(QUEUE_DEPTH)])
                };
                let _ = host.modify_srq(attribute(), attribute());
            }
            10 => {
                let entries = QUEUE_DEPTH + self.random.below(8) as u32;
                let mut buffer = CqBuffer::new(Owner::Kernel, entries, &Limits::NORMAL).unwrap();
                (host.adapter.shared.cqs)
                    .resize(host.qps[qp].send_cq, &mut buffer)
                    .unwrap();
            }
            _ => {
                let mut mad = [0; MAD_LEN];
                let class = self.random.pick(&[0x01, 0x81, 0x04, 0x03]);
                mad[..4].copy_from_slice(&[1, class, 1, self.random.pick(&[1, 2, 2, 7])]);
                mad[17] = self
                    .random
                    .pick(&[0x15, 0x01, 0x10, 0x11, 0x12, 0x14, 0x16, 0x1d, 0x20]);
                for _ in 0..self.random.below(16) {
                    mad[self.random.below(128)] = self.random.below(256) as u8;
                }
                host.adapter.process_mad(port, &mut mad);
            }
        }
    }

    /// Packets of the old connection stay on the cables.
    fn reconnect_if_failed(&mut self) {
        let ready = |qp| {
            self.network
                .hosts
                .iter()
                .all(|host| host.attributes(qp).state == QpState::ReadyToSend)
        };
        if !ready(RC) || (!ready(UD) && self.random.percent(20)) {
            self.connection = Self::random_connection(&mut self.random);
            self.network.connect(&self.connection);
        }
    }
}
