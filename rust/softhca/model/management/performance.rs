// SPDX-License-Identifier: GPL-2.0

//! The performance management agent (PMA), which `perfquery` and sysfs read the counters from.

use crate::management::{Attribute, MadError, MadRequest};
use crate::port::{Counters, Ports};

const CLASS_PORT_INFO: u16 = 0x0001;
const PORT_COUNTERS: u16 = 0x0012;
const PORT_COUNTERS_EXTENDED: u16 = 0x001d;

const HAS_EXTENDED_COUNTERS: u16 = 1 << 9;

/// A counter's bit in CounterSelect, its offset, its width in bytes, and the counter.
type Field<'a> = (u8, usize, usize, &'a mut u64);

/// The fields of `struct ib_pma_portcounters` that the model counts. The others read as zero.
fn basic(counters: &mut Counters) -> [Field<'_>; 8] {
    [
        (2, 7, 1, &mut counters.link_downed),
        (3, 8, 2, &mut counters.receive_errors),
        (6, 14, 2, &mut counters.send_discards),
        (11, 22, 2, &mut counters.management_dropped),
        (12, 24, 4, &mut counters.sent.words),
        (13, 28, 4, &mut counters.received.words),
        (14, 32, 4, &mut counters.sent.packets),
        (15, 36, 4, &mut counters.received.packets),
    ]
}

/// The fields of `struct ib_pma_portcounters_ext`.
fn extended(counters: &mut Counters) -> [Field<'_>; 8] {
    [
        (0, 8, 8, &mut counters.sent.words),
        (1, 16, 8, &mut counters.received.words),
        (2, 24, 8, &mut counters.sent.packets),
        (3, 32, 8, &mut counters.received.packets),
        (4, 40, 8, &mut counters.sent.unicast),
        (5, 48, 8, &mut counters.received.unicast),
        (6, 56, 8, &mut counters.sent.multicast),
        (7, 64, 8, &mut counters.received.multicast),
    ]
}

pub(super) fn manage(
    ports: &mut Ports,
    request: &MadRequest,
    reply: &mut Attribute,
) -> Result<(), MadError> {
    let fields = match request.attribute {
        CLASS_PORT_INFO if !request.set => {
            reply.put(0, [1, 1]);
            reply.put(2, HAS_EXTENDED_COUNTERS.to_be_bytes());
            return Ok(());
        }
        PORT_COUNTERS => basic,
        PORT_COUNTERS_EXTENDED => extended,
        _ => return Err(MadError::Attribute),
    };
    let port = request.select_port(ports, request.data.0[1].into())?;
    reply.put(0, request.data.get::<4>(0));

    // A Set clears the selected counters. A counter that is too large for its field saturates.
    for (bit, offset, width, counter) in fields(&mut ports[port].counters) {
        if request.set && request.data.u16(2) & (1 << bit) != 0 {
            *counter = 0;
        }
        let shown = (*counter).min(u64::MAX >> (64 - 8 * width));
        reply.0[offset..][..width].copy_from_slice(&shown.to_be_bytes()[8 - width..]);
    }
    Ok(())
}
