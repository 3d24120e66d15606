// SPDX-License-Identifier: GPL-2.0

//! Properties of the packet codec.

use proptest::{collection::vec, option, prelude::*, sample::Index};
use softhca_wire::*;

fn crc32(crc: u32, bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
    let byte = |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift);
    bytes.iter().fold(crc, byte)
}

/// Makes every checksum zero, so that damaged packets reach the later checks.
fn no_crc(_: u32, _: &[u8]) -> u32 {
    !0
}

fn encode(header: &Header, payload: &[u8], crc: Crc32) -> Vec<u8> {
    let mut bytes = [0xa5; MAX_PACKET];
    let mut buffer = PacketBuffer::new(&mut bytes);
    buffer.start(header, payload.len()).copy_from_slice(payload);
    buffer.finish(crc).to_vec()
}

fn u24() -> impl Strategy<Value = u32> {
    0..1u32 << 24
}

fn part<S: Strategy, E: Strategy>(
    start: S,
    end: E,
) -> impl Strategy<Value = Part<S::Value, E::Value>> {
    (option::of(start), option::of(end)).prop_map(|(start, end)| Part { start, end })
}

fn range() -> impl Strategy<Value = RemoteRange> {
    any::<(u64, u32, u32)>().prop_map(|(address, key, len)| RemoteRange { address, key, len })
}

fn atomic() -> impl Strategy<Value = Atomic> {
    let op = prop_oneof![
        any::<[u64; 2]>().prop_map(|[compare, swap]| AtomicOp::CompareSwap { compare, swap }),
        any::<u64>().prop_map(AtomicOp::FetchAdd),
    ];
    (any::<(u64, u32)>(), op).prop_map(|((address, key), op)| Atomic { address, key, op })
}

fn operation() -> impl Strategy<Value = Operation> {
    let extension = prop_oneof![
        Just(SendExtension::None),
        any::<u32>().prop_map(SendExtension::Immediate),
        any::<u32>().prop_map(SendExtension::Invalidate),
    ];
    let syndrome = prop_oneof![
        Just(Syndrome::Ack),
        (0..32u8).prop_map(Syndrome::ReceiverNotReady),
        Just(Syndrome::Nak(Nak::Sequence)),
        Just(Syndrome::Nak(Nak::InvalidRequest)),
        Just(Syndrome::Nak(Nak::RemoteAccess)),
        Just(Syndrome::Nak(Nak::RemoteOperation)),
    ];
    prop_oneof![
        part(Just(()), extension).prop_map(Operation::Send),
        part(range(), any::<Option<u32>>()).prop_map(Operation::Write),
        range().prop_map(Operation::Read),
        (part(Just(()), Just(())), u24()).prop_map(|(part, message)| {
            Operation::ReadResponse(part, part.start.or(part.end).map_or(0, |()| message))
        }),
        (syndrome, u24()).prop_map(|(syndrome, message)| Operation::Acknowledge(syndrome, message)),
        atomic().prop_map(Operation::Atomic),
        (any::<u64>(), u24())
            .prop_map(|(original, message)| Operation::AtomicAcknowledge(original, message)),
        prop_oneof![Just(0x15), 0x18..=0x1fu8].prop_map(Operation::Unsupported),
        (any::<u32>(), u24(), any::<Option<u32>>()).prop_map(|(qkey, source_qp, immediate)| {
            Operation::Datagram(Datagram {
                qkey,
                source_qp,
                immediate,
            })
        }),
    ]
}

prop_compose! {
    fn global()(
        (traffic_class, hop_limit, source, destination) in any::<(u8, u8, Gid, Gid)>(),
        flow_label in 0..1u32 << 20,
    ) -> GlobalRoute {
        GlobalRoute { traffic_class, flow_label, hop_limit, source, destination }
    }
}

prop_compose! {
    fn header()(
        (virtual_lane, service_level) in (0..16u8, 0..16u8),
        [destination, source, pkey] in any::<[u16; 3]>(),
        [solicited, migrated, ack_request] in any::<[bool; 3]>(),
        (destination_qp, psn) in (u24(), u24().prop_map(Psn::new)),
        global in option::of(global()),
        operation in operation(),
    ) -> Header {
        let (destination, source, pkey) = (Lid(destination), Lid(source), PKey(pkey));
        Header {
            local: LocalRoute { virtual_lane, service_level, destination, source },
            global,
            transport: BaseTransport { solicited, migrated, pkey, destination_qp, ack_request, psn },
            operation,
        }
    }
}

fn payload() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![9 => vec(any::<u8>(), 0..70), 1 => vec(any::<u8>(), MAX_PAYLOAD - 4..=MAX_PAYLOAD)]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn a_packet_survives_the_wire(header in header(), payload in payload(), padding in 0..40usize) {
        let mut frame = encode(&header, &payload, crc32);
        let len = frame.len();
        frame.resize(len + padding, 0xee);
        let packet = Packet::decode(&frame, crc32).unwrap();
        prop_assert_eq!((packet.header, packet.payload, packet.len + 2), (header, &payload[..], len));
        prop_assert_eq!(packet.global_bytes, &frame[8..][..header.global.map_or(0, |_| 40)]);
        // No valid atomic request has a payload, so its longer header does not count for the MTU.
        let is_atomic = matches!(header.operation, Operation::Atomic(_));
        prop_assert!(is_atomic || len <= payload.len().next_multiple_of(4) + MAX_OVERHEAD);
    }

    #[test]
    fn a_packet_that_is_cut_short_is_refused(header in header(), payload in payload(), at: Index) {
        let frame = encode(&header, &payload, no_crc);
        let decoded = Packet::decode(&frame[..at.index(frame.len())], no_crc);
        prop_assert_eq!(decoded.err(), Some(Malformed::Length));
    }

    #[test]
    fn a_flipped_bit_changes_nothing_that_is_invariant(
        header in header(), payload in payload(), at: Index, bit in 0..8,
    ) {
        let mut frame = encode(&header, &payload, crc32);
        *at.get_mut(&mut frame) ^= 1u8 << bit;
        if let Ok(Packet { header: got, payload: data, .. }) = Packet::decode(&frame, crc32) {
            let ends = |header: Header| match header.global {
                Some(global) => Ok((global.source, global.destination)),
                None => Err((header.local.source, header.local.destination)),
            };
            prop_assert_eq!(
                (ends(got), got.transport, got.operation, data),
                (ends(header), header.transport, header.operation, &payload[..])
            );
        }
    }

    #[test]
    fn whatever_decodes_can_be_sent_again(
        header in header(), payload in payload(), damage in vec((0..84usize, any::<u8>()), 1..6),
    ) {
        let mut frame = encode(&header, &payload, no_crc);
        frame.resize(2 * MAX_PACKET, 0);
        for (at, byte) in damage {
            frame[at] = byte;
        }
        if let Ok(packet) = Packet::decode(&frame, no_crc) {
            let again = encode(&packet.header, packet.payload, crc32);
            let again = Packet::decode(&again, crc32).unwrap();
            prop_assert_eq!((again.header, again.payload), (packet.header, packet.payload));
        }
    }

    #[test]
    fn no_length_field_leads_outside_the_frame(header in header(), words in 0..40u8, len in 0..170usize) {
        let mut frame = encode(&header, &[], no_crc);
        frame[5] = words;
        frame.resize(len, 0);
        if let Ok(packet) = Packet::decode(&frame, no_crc) {
            prop_assert!(packet.len == usize::from(words) * 4 && packet.len + 2 <= len);
        }
    }

    #[test]
    fn psns_keep_their_order_across_the_wrap(start in u24(), distance in 0..1i32 << 23) {
        let (earlier, later) = (Psn::new(start), Psn::new(start).plus(distance as u32));
        prop_assert_eq!((later.ahead_of(earlier), earlier.ahead_of(later)), (distance, -distance));
        prop_assert_eq!(earlier.previous().plus(1), earlier);
    }
}

#[test]
fn limited_members_talk_only_to_full_ones() {
    let matches = |a, b| PKey(a).matches(PKey(b));
    assert!(matches(0xffff, 0xffff) && matches(0xffff, 0x7fff) && matches(0x0001, 0x8001));
    assert!(!matches(0x7fff, 0x7fff) && !matches(0x8001, 0x8002) && !matches(0x8000, 0x8000));
}
