// SPDX-License-Identifier: GPL-2.0

//! Looks for the cause when a connection goes silent or its queue pair is flushed.

use super::session::Report;
use crate::fabric::fault::{Code, Fault};
use rdma::{Cause, Path};

/// The size of a CM message. The handshake shows that packets of this size cross in both directions.
const HANDSHAKE_BYTES: usize = 256;

/// Adds the likely cause to the `fault` that ended an established connection on `path`.
#[inline(never)]
pub(super) fn explain(fault: Fault, path: &Path, report: &Report) -> Fault {
    if !matches!(
        fault.code,
        Code::PeerTimeout | Code::Transport | Code::Disconnected
    ) {
        return fault;
    }
    let is_disconnect = fault.code == Code::Disconnected;
    match path.check().map_err(|error| error.cause()) {
        Err(
            cause @ (Cause::LinkDown | Cause::StalePath(_) | Cause::NoPath(_) | Cause::RouteMtu(_)),
        ) if !is_disconnect => return Fault::from(cause).at(path.port()),
        _ => {}
    }
    // A hop that drops packets shows as a timeout, never as a transport error.
    if fault.code == Code::Transport {
        return fault;
    }
    let mtu = path.mtu().bytes() as usize;
    let frame = || lost_frame(report, mtu).filter(|_| !is_disconnect);
    match lost_message(report).or_else(frame) {
        Some(len) => fault.code.because(format_args!(
            "large packets are lost: small ones crossed, but none of {} bytes; \
             look for a hop with a smaller MTU than the two ends ({})",
            len.min(mtu),
            fault.text
        )),
        None => fault,
    }
}

/// On a primary: the size of the check's messages, if they are large and none has crossed.
fn lost_message(report: &Report) -> Option<usize> {
    let size = report.theirs?.size as usize;
    (report.is_primary && report.data.awaits_first_message && size > HANDSHAKE_BYTES)
        .then_some(size)
}

/// The length of an unconfirmed frame of ours whose packets were larger than any that had arrived.
fn lost_frame(report: &Report, mtu: usize) -> Option<usize> {
    let frame = report.longest_in_doubt?;
    // If the peer confirmed earlier frames and then fell silent, it has more likely gone away.
    let is_peer_there = frame.is_peer_heard || report.credits_returned == 0;
    let is_larger = frame.len.min(mtu) > frame.longest_arrived.max(HANDSHAKE_BYTES);
    (is_peer_there && is_larger).then_some(frame.len)
}
