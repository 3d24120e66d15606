// SPDX-License-Identifier: GPL-2.0

//! The oddities of each profile, and the quirks.

mod common;

use common::host::{Flags, Host, ALL_RIGHTS, PD, RC};
use common::network::{no_crc, Connection, Network};
use common::ram::{Buffer, Grant, Reason, TestBus};
use common::random::Generator;
use softhca_model::completion::WcError;
use softhca_model::error::Result;
use softhca_model::management::MAD_LEN;
use softhca_model::memory::{initial_key, Access, Region, Registration};
use softhca_model::owner::Owner;
use softhca_model::profile::{Profile, Quirks};
use softhca_model::qp::attributes::{InitAttributes, Migration, QpType};
use softhca_model::work::{RemoteAddress, SendOp};
use softhca_model::{port::Mtu, qp::Qp};
use softhca_wire::{BaseTransport, Datagram, Header, Lid, LocalRoute, Operation, PKey};
use softhca_wire::{Packet, PacketBuffer, Psn, SendExtension, MAX_PACKET};

const SEND: SendOp = SendOp::Send(SendExtension::None);
const NONE: &Profile = &Profile::NONE;

fn plain() -> Connection {
    Connection {
        mtu: Mtu::from_code(3).unwrap(),
        psns: [100, 200],
        reads: 16,
        global: false,
        ..Connection::random(&mut Generator::new(0))
    }
}

/// Host 0 has `profile`, and host 1 has `peer`.
fn between(profile: &'static Profile, peer: &'static Profile, connection: Connection) -> Network {
    let hosts = [(0, profile), (1, peer)];
    let hosts = hosts.map(|(index, profile)| Host::new(index, profile, Quirks::default()));
    Network::between(hosts, Generator::new(0), &connection)
}

fn inline_grant(profile: &'static Profile, sges: u32, asked: u32) -> Option<u32> {
    let init = InitAttributes {
        owner: Owner::Kernel,
        srq: None,
        qp_type: QpType::Rc,
        pd: PD,
        send_cq: 0,
        receive_cq: 0,
        signal_all: false,
        max_send_wr: 1,
        max_recv_wr: 1,
        max_send_sge: sges,
        max_recv_sge: 1,
        max_inline_data: asked,
    };
    let qp = Qp::<TestBus>::new(0, init, &profile.limits, profile);
    qp.ok().map(|qp| qp.init.max_inline_data)
}

#[test]
fn each_driver_grants_its_own_amount_of_inline_data() {
    let grants = |profile| [0, 65, 128, 200].map(|asked| inline_grant(profile, 1, asked));
    assert_eq!(grants(NONE), [0, 65, 128, 200].map(Some));
    assert_eq!(grants(&Profile::MLX5), [56, 120, 184, 248].map(Some));
    assert_eq!(grants(&Profile::HNS), [0, 128, 128, 256].map(Some));
    assert_eq!(
        grants(&Profile::BNXT_RE),
        [Some(0), Some(96), Some(128), None]
    );
    assert_eq!(grants(&Profile::IRDMA), [Some(0), Some(65), None, None]);
    assert_eq!(inline_grant(&Profile::BNXT_RE, 8, 1), Some(128));
    assert_eq!(inline_grant(&Profile::MLX5, 8, 0), Some(184));
}

/// What arrives of an inline SEND of `len` bytes, each of which is 1.
fn send_inline(profile: &'static Profile, len: usize) -> Result<Vec<u8>> {
    let mut network = between(profile, NONE, plain());
    let [sender, receiver] = &mut network.hosts;
    let (from, to) = (sender.segment(&vec![1; len]), receiver.segment(&[9; 256]));
    let flags = Flags {
        inline: true,
        ..Flags::default()
    };
    receiver.post_receive(RC, &[to])?;
    sender.post_with(SEND, &[from], flags)?;
    network.run();
    let [sender, receiver] = &network.hosts;
    assert_eq!(sender.qps[RC].send_results(), [Ok(())]);
    let len = receiver.qps[RC].receive_completions[0].result.unwrap().len;
    Ok(receiver.contents(&[to])[..len].to_vec())
}

#[test]
fn bnxt_re_sends_short_inline_data_empty_and_refuses_the_rest() {
    assert_eq!(send_inline(&Profile::BNXT_RE, 1), Ok(vec![]));
    assert_eq!(send_inline(&Profile::BNXT_RE, 96), Ok(vec![]));
    assert!(send_inline(&Profile::BNXT_RE, 97).is_err());
    assert_eq!(send_inline(&Profile::MLX5, 97), Ok(vec![1; 97]));
}

#[test]
fn hns_loses_the_tail_of_inline_data_that_is_not_in_the_wqe() {
    assert_eq!(send_inline(&Profile::HNS, 31), Ok(vec![1; 31]));
    assert_eq!(send_inline(&Profile::HNS, 96), Ok(vec![1; 96]));
    let damaged = [&[1; 96][..], &[0; 8]].concat();
    assert_eq!(send_inline(&Profile::HNS, 104), Ok(damaged));
}

#[test]
fn each_driver_rounds_read_depths_in_its_own_way() {
    let depths = |profile| {
        [0, 1, 3, 6, 16].map(|reads| {
            let network = between(profile, NONE, Connection { reads, ..plain() });
            let attributes = network.hosts[0].report().attributes;
            (attributes.initiator_depth, attributes.responder_resources)
        })
    };
    let both = |depth| (depth, depth);
    assert_eq!(depths(NONE), [0, 1, 3, 6, 16].map(both));
    assert_eq!(depths(&Profile::MLX5), [1, 1, 4, 8, 16].map(both));
    assert_eq!(
        depths(&Profile::IRDMA),
        [(255, 127), both(1), both(3), both(6), both(16)]
    );
    assert_eq!(
        depths(&Profile::IONIC),
        [both(0), both(1), both(3), (3, 7), (15, 31)]
    );
    assert_eq!(depths(&Profile::ERDMA), [both(0); 5]);
}

/// The first error of four long READs that host 0 posts at once.
fn read_error(mut network: Network) -> Option<WcError> {
    const LEN: usize = 10_000;
    let region = network.register(1, LEN, ALL_RIGHTS);
    for _ in 0..4 {
        let to = network.hosts[0].segment(&[0; LEN]);
        network.hosts[0]
            .post(SendOp::Read(region.at(0)), &[to])
            .unwrap();
    }
    network.run();
    let results = network.hosts[0].qps[RC].send_results();
    results.into_iter().find_map(Result::err)
}

#[test]
fn a_rounded_read_depth_overruns_a_peer_that_does_not_round() {
    let three = Connection {
        reads: 3,
        ..plain()
    };
    let overrun = Some(WcError::RemoteInvalidRequest);
    assert_eq!(read_error(between(&Profile::MLX5, NONE, three)), overrun);
    assert_eq!(
        read_error(between(&Profile::MLX5, &Profile::MLX5, three)),
        None
    );
    assert_eq!(read_error(between(NONE, NONE, three)), None);
}

#[test]
fn mlx5_refuses_reads_at_depth_zero_and_irdma_never_does() {
    let zero = Connection {
        reads: 0,
        ..plain()
    };
    assert!(read_error(between(&Profile::MLX5, &Profile::MLX5, zero)).is_some());
    let closed = Connection {
        access: Access::LOCAL_READ,
        ..zero
    };
    assert_eq!(
        read_error(between(&Profile::IRDMA, &Profile::IRDMA, closed)),
        None
    );
}

#[test]
fn irdma_reports_only_what_it_remembers() {
    let mut network = between(&Profile::IRDMA, NONE, plain());
    for index in 0..2 {
        network.hosts[index].post_receive(RC, &[]).unwrap();
        network.hosts[index].post(SEND, &[]).unwrap();
    }
    network.run();
    let [irdma, exact] = network.hosts.each_ref().map(Host::report);
    assert_eq!(exact.psns, (Psn::new(201), Psn::new(101)));
    assert_eq!(irdma.psns, (Psn::new(100), Psn::new(200)));
    assert!(irdma.address.is_none() && exact.address.is_some());
    let path = irdma.attributes.path;
    assert_eq!((path.timeout, path.pkey_index), (0, 0xffff));
}

#[test]
fn erdma_reports_the_mtu_of_the_port() {
    let network = between(&Profile::ERDMA, NONE, plain());
    let mtu = |host: &Host| host.report().attributes.mtu.unwrap().bytes();
    assert_eq!(network.hosts.each_ref().map(mtu), [4096, 1024]);
}

#[test]
fn only_mlx5_keeps_an_alternate_path() {
    for profile in &Profile::ALL[1..] {
        let network = between(
            profile,
            NONE,
            Connection {
                alternate: true,
                ..plain()
            },
        );
        let loaded = network.hosts[0].attributes(RC).migration == Migration::Rearm;
        assert_eq!(loaded, profile.name == "mlx5");
    }
}

#[test]
fn hns_refuses_a_local_invalidation_and_erdma_a_read_without_an_sge() {
    for profile in Profile::ALL {
        let mut network = between(profile, NONE, plain());
        let region = network.register(0, 1, ALL_RIGHTS);
        let mut refuses = |op| network.hosts[0].post(op, &[]).is_err();
        assert_eq!(refuses(SendOp::Read(region.at(0))), profile.name == "erdma");
        assert_eq!(
            refuses(SendOp::Invalidate(region.registration.key)),
            profile.name == "hns"
        );
    }
}

/// Registers two pages of `size` bytes on host 0, and has host 1 write 8 KiB to their start. Returns
/// whether the data is where it belongs.
fn write_to_pages(profile: &'static Profile, size: usize) -> Result<bool> {
    let mut network = between(profile, NONE, plain());
    let [target, writer] = &mut network.hosts;
    let whole = target.ram.borrow_mut().allocate(2 * size, size);
    let memory = &mut target.adapter.shared.memory;
    let region = memory
        .add(Owner::Kernel, Box::new(Region::fast(PD, 2)?))
        .ok()
        .unwrap();
    memory.clear_pages(region, size, profile)?;
    for address in [whole.address, whole.address + size as u64] {
        memory.add_page(region, Buffer { address, len: size })?;
    }
    let (address, key) = (whole.address, initial_key(region));
    target.ram.borrow_mut().grants.push(Grant {
        reason: Reason::Registered(key),
        range: whole.range(),
        read: true,
        write: true,
    });
    let registration = Registration {
        region,
        key,
        access: ALL_RIGHTS,
        address,
        len: whole.len as u64,
    };
    target.post(SendOp::Register(registration), &[])?;
    let data = Generator::new(1).bytes(8192);
    let from = writer.segment(&data);
    network.run();
    network.hosts[1].post(SendOp::Write(RemoteAddress { address, key }, None), &[from])?;
    network.run();
    assert_eq!(network.hosts[1].qps[RC].send_results(), [Ok(())]);
    let ram = network.hosts[0].ram.borrow();
    Ok(ram.bytes[whole.range()].starts_with(&data))
}

#[test]
fn irdma_takes_a_page_size_that_it_lacks_for_4_kib() {
    let outcomes =
        |profile| [1 << 12, 1 << 14, 1 << 21].map(|size| write_to_pages(profile, size).ok());
    assert_eq!(
        outcomes(&Profile::IRDMA),
        [Some(true), Some(false), Some(true)]
    );
    assert_eq!(outcomes(&Profile::IONIC), [Some(true), None, Some(true)]);
    assert_eq!(outcomes(&Profile::MLX5), [Some(true); 3]);
    assert_eq!(outcomes(NONE), [Some(true), None, None]);
}

#[test]
fn the_page_sizes_are_those_of_the_drivers_whatever_the_cpus() {
    let caps = Profile::ALL.map(|profile| profile.page_size_cap(1 << 14));
    assert_eq!(
        caps,
        [
            0x4000,
            !0xfff,
            0x7fff_f000,
            0x4020_1000,
            0x4020_1000,
            0xfff_f000,
            0x7fff_f000
        ]
    );
}

fn with_a_port_that_requires_a_grh(global: bool) -> Network {
    let quirks = Quirks {
        require_grh: true,
        ..Quirks::default()
    };
    let hosts = [
        Host::new(0, NONE, quirks),
        Host::new(1, NONE, Quirks::default()),
    ];
    Network::between(hosts, Generator::new(0), &Connection { global, ..plain() })
}

#[test]
fn a_port_that_requires_a_grh_receives_nothing_without_one() {
    for (global, result) in [(true, Ok(())), (false, Err(WcError::RetriesExceeded))] {
        let mut network = with_a_port_that_requires_a_grh(global);
        network.hosts[0].post_receive(RC, &[]).unwrap();
        network.hosts[1].post(SEND, &[]).unwrap();
        network.run();
        assert_eq!(network.hosts[1].qps[RC].send_results(), [result]);
    }
}

#[test]
fn a_port_that_requires_a_grh_answers_a_directed_smp_without_a_qp0() {
    let mut network = with_a_port_that_requires_a_grh(true);
    let header = Header {
        local: LocalRoute {
            virtual_lane: LocalRoute::MANAGEMENT_LANE,
            service_level: 0,
            destination: Lid::PERMISSIVE,
            source: Lid::PERMISSIVE,
        },
        global: None,
        transport: BaseTransport {
            pkey: PKey::DEFAULT,
            ..BaseTransport::default()
        },
        operation: Operation::Datagram(Datagram {
            qkey: 0,
            source_qp: 0,
            immediate: None,
        }),
    };
    let mut bytes = [0; MAX_PACKET];
    let mut buffer = PacketBuffer::new(&mut bytes);
    let mad = buffer.start(&header, MAD_LEN);
    // A Get of NodeInfo, at the end of a route of one hop.
    mad[..8].copy_from_slice(&[1, 0x81, 1, 1, 0, 0, 1, 1]);
    mad[17] = 0x11;
    network.receive(0, 1, buffer.finish(no_crc));

    let mut buffer = PacketBuffer::new(&mut bytes);
    let delivery = network.hosts[0].adapter.transmit(&mut buffer, 0).unwrap();
    assert!(delivery.cable && delivery.port.number() == 2);
    let reply = Packet::decode(buffer.finish(no_crc), no_crc).unwrap();
    assert_eq!(reply.header.local, header.local);
    assert_eq!(reply.payload[..8], [1, 0x81, 1, 0x81, 0x80, 0, 1, 1]);
    assert_eq!(reply.payload[64 + 20..][..8], 0x1_0002_u64.to_be_bytes());
    assert_eq!(reply.payload[192..194], [0, 2]);
}
