// SPDX-License-Identifier: GPL-2.0

//! `/proc/net/tandem`: a line for each listener and each connection.

use super::{channel::SocketChannel, node::Node};
use core::net::{SocketAddr, SocketAddrV6};
use kernel::{seq_file::SeqFile, seq_print};
use tandem_protocol::socket::{Kind, State};

fn type_name(has_messages: bool) -> &'static str {
    if has_messages {
        "seqpacket"
    } else {
        "stream"
    }
}

/// As `ss` spells it.
fn state_name(state: State) -> &'static str {
    match state {
        State::Established => "ESTAB",
        State::SynSent => "SYN-SENT",
        State::SynReceived => "SYN-RECV",
        State::FinWait1 => "FIN-WAIT-1",
        State::FinWait2 => "FIN-WAIT-2",
        State::Closed => "UNCONN",
        State::CloseWait => "CLOSE-WAIT",
        State::LastAck => "LAST-ACK",
    }
}

fn unmapped(name: SocketAddrV6) -> SocketAddr {
    SocketAddr::new(name.ip().to_canonical(), name.port())
}

fn print(file: &SeqFile, line: core::fmt::Arguments<'_>) {
    seq_print!(file, "{}\n", line);
}

fn list_channel(file: &SeqFile, channel: &SocketChannel) {
    let ids = channel.state.lock().connections.ids();
    for id in ids {
        let state = channel.state.lock();
        let Some(it) = state.connections.get(id) else {
            continue;
        };
        let (request, phase, queues) = (it.request, it.state(), (it.unread(), it.unacknowledged()));
        let (uid, inode) = (it.owner.uid, it.owner.inode());
        drop(state);
        let [local, peer] = channel.names(&request).map(unmapped);
        let kind = type_name(request.kind == Kind::SeqPacket);
        let (phase, (unread, unsent), number) = (state_name(phase), queues, channel.number);
        print(
            file,
            format_args!("{kind} {phase} {unread} {unsent} {local} {peer} {uid} {inode} {number}"),
        );
    }
}

pub(super) fn list(file: &SeqFile, node: &Node) {
    let header = "Type State Recv-Q Send-Q Local Peer UID Inode Channel";
    print(file, format_args!("{header}"));
    for listener in node.listeners.lock().iter() {
        let (it, (queued, backlog)) = (listener.sock.describe(), listener.load());
        let (kind, uid, inode) = (type_name(it.has_messages), it.uid, it.inode);
        let name = SocketAddr::new(listener.name.ip(), listener.name.port());
        print(
            file,
            format_args!("{kind} LISTEN {queued} {backlog} {name} * {uid} {inode} -"),
        );
    }
    // The list is unlocked meanwhile, so that a reader does not hold up `connect`.
    let mut number = 0;
    let after = |number| {
        let channels = node.channels.lock();
        let mut all = channels.entries.iter().map(|it| &it.channel);
        all.find(|it| it.number > number).cloned()
    };
    while let Some(channel) = after(number) {
        list_channel(file, &channel);
        number = channel.number;
    }
}
