// SPDX-License-Identifier: GPL-2.0

//! Why a connection ended, and the fault that reports it.

use crate::fabric::fault::{Code, Fault};
use tandem_protocol::{
    check::Verdict,
    wire::{refusal::Refusal, Violation},
};

/// Unlike a [`Fault`], this can be made without sleeping.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    /// The primary's check is over.
    Verdict(Verdict),
    /// The peer broke the protocol.
    Violation(Violation),
    /// A frame's seal was wrong.
    Damaged,
    /// There was no memory for the data that arrived.
    NoMemory,
    /// The secondary rejected our REQ.
    Refused(Refusal),
    /// We rejected the secondary's REP.
    BadReply(Refusal),
    /// The secondary has proved that it holds the key, and has then refused us.
    Declined(Refusal),
    /// We refused the peer after the CM's handshake, for its key or for what it asked.
    Denied(Refusal),
    /// The peer has left the channel for good.
    Left,
    /// The queue pair failed, or the peer disconnected.
    Closed(rdma::Error),
    /// The endpoint ended the connection.
    Halted,
}

impl Ending {
    /// `None` if a check passed. It sleeps.
    pub(crate) fn fault(self) -> Option<Fault> {
        Some(match self {
            Self::Verdict(Verdict::Pass) => return None,
            Self::Verdict(Verdict::Corrupt(side, corruption)) => {
                let side = side.name();
                Code::Corrupt.because(format_args!("{corruption}, as the {side} received it"))
            }
            Self::Violation(violation) => {
                Code::Protocol.because(format_args!("the peer broke the protocol: {violation}"))
            }
            Self::Damaged => Code::Transport.because(
                "a frame's seal is wrong: it was repeated, cut or spliced, as Soft-RoCE can do when it resends",
            ),
            Self::NoMemory => Code::NoMemory.because("no memory for the data that arrived"),
            Self::Refused(refusal) => {
                Code::from(refusal).because(format_args!("the secondary refused (REJ 28): {refusal}"))
            }
            Self::BadReply(refusal) => {
                Code::from(refusal).because(format_args!("refused the secondary's REP: {refusal}"))
            }
            Self::Declined(refusal) => {
                Code::from(refusal).because(format_args!("the secondary refused: {refusal}"))
            }
            Self::Denied(refusal) => Code::from(refusal).because(refusal),
            Self::Left => Code::Disconnected.because("the peer has left the channel"),
            Self::Closed(error) => error.into(),
            Self::Halted => Code::Stopped.because("stopped"),
        })
    }
}
