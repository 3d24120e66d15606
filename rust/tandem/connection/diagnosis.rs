// SPDX-License-Identifier: GPL-2.0

//! Finding the cause when a connection goes silent or its queue pair is flushed.

use crate::{
    connection::session::Report,
    fabric::fault::{Code, Fault},
};
use rdma::{Cause, Path};
use tandem_protocol::wire::hello::Mode;

/// The payload of the CM's messages, which crossed both ways.
const HANDSHAKE_BYTES: usize = 256;

/// `fault` ended an established connection along `path`. The result says more, if more is known.
#[inline(never)]
pub(crate) fn explain(fault: Fault, path: &Path, report: &Report) -> Fault {
    if !matches!(
        fault.code,
        Code::PeerTimeout | Code::Transport | Code::Disconnected
    ) {
        return fault;
    }
    let is_hung_up = fault.code == Code::Disconnected;
    match path.check().map_err(|error| error.cause()) {
        Err(
            cause @ (Cause::LinkDown | Cause::StalePath(_) | Cause::NoPath(_) | Cause::RouteMtu(_)),
        ) if !is_hung_up => return Fault::from(cause).at(path.port()),
        _ => {}
    }
    let mtu = path.mtu().bytes() as usize;
    let ours = || lost_frame(report, mtu).filter(|_| !is_hung_up);
    match lost_message(report).or_else(ours) {
        Some(len) => fault.code.because(format_args!(
            "large packets are lost: small ones crossed, but none of {} bytes; \
             look for a hop with a smaller MTU than the two ends ({})",
            len.min(mtu),
            fault.text
        )),
        None => fault,
    }
}

/// The size of a check's messages, if those are large and not one has been through both ends.
fn lost_message(report: &Report) -> Option<usize> {
    let hello = report.theirs.filter(|_| report.is_primary)?;
    let has_crossed = match hello.mode {
        Mode::Ping => report.rx_messages != 0,
        Mode::Read | Mode::Write => report.has_transferred,
        Mode::Stream | Mode::Channel => return None,
    };
    Some(hello.size as usize).filter(|&size| !has_crossed && size > HANDSHAKE_BYTES)
}

/// The length of our first frame with packets of a new size, if nothing has got through since.
fn lost_frame(report: &Report, mtu: usize) -> Option<usize> {
    let frame = report.longest_in_doubt?;
    // A peer that fell silent after smaller frames has more likely gone.
    let is_peer_there = frame.is_peer_heard || report.credits_returned == 0;
    let is_larger = frame.len.min(mtu) > frame.longest_arrived.max(HANDSHAKE_BYTES);
    (is_peer_there && is_larger).then_some(frame.len)
}
