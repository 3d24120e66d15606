// SPDX-License-Identifier: GPL-2.0

//! The limits of the tables and of the buffers.

use crate::rig::{Rig, FAR, NEAR};
use tandem_protocol::{
    channel::{Access::*, Error, Exit, BUFFER, MAX_FILES, MAX_STREAMS},
    wire::MAX_MESSAGE,
};

#[test]
fn the_largest_message_fits() {
    assert_eq!(
        Rig::with_buffer(BUFFER).channel(NEAR).max_message(),
        MAX_MESSAGE
    );
}

#[test]
fn too_many_files_are_refused_until_one_is_closed() {
    let mut rig = Rig::new();
    let files: Vec<_> = (0..MAX_FILES).map(|_| rig.open(NEAR, Read)).collect();
    assert_eq!(rig.channel(NEAR).open(Write), Err(Error::TooManyFiles));
    rig.leave(files[7], Exit::Clean);
    rig.send(&["data"]);
    let reader = rig.open(FAR, Read);
    rig.expect(reader, &["data", "<end>", "<nothing>"]);
}

/// Sends numbered transfers without waiting, until `open` refuses. Returns how many it sent.
fn send_until_refused(rig: &mut Rig) -> usize {
    for number in 0.. {
        rig.deliver();
        match rig.channel(NEAR).open(Write) {
            Ok(id) => {
                let writer = crate::rig::File(NEAR, id);
                rig.write(writer, &format!("{number}")).unwrap();
                rig.leave(writer, Exit::Clean);
            }
            Err(error) => {
                assert_eq!(error, Error::TooManyTransfers);
                return number;
            }
        }
    }
    unreachable!()
}

fn expect_numbered(rig: &mut Rig, count: usize) {
    let reader = rig.open(FAR, Read);
    (0..count).for_each(|number| rig.expect(reader, &[&format!("{number}"), "<end>"]));
    rig.expect(reader, &["<nothing>"]);
    assert_eq!(rig.channel(NEAR).streams.free(), MAX_STREAMS.into());
}

#[test]
fn too_many_transfers_in_an_outage_are_refused_and_the_others_arrive() {
    let mut rig = Rig::with_buffer(BUFFER);
    rig.network.cut();
    let count = send_until_refused(&mut rig);
    assert_eq!(count, usize::from(MAX_STREAMS) - 1);
    rig.connect();
    expect_numbered(&mut rig, count);
}

#[test]
fn twenty_thousand_tiny_transfers_can_wait_for_a_reader() {
    let mut rig = Rig::with_buffer(BUFFER);
    let count = send_until_refused(&mut rig);
    assert!(rig.channel(FAR).unread().messages > 20_000);
    expect_numbered(&mut rig, count);
}

#[test]
fn a_client_gets_its_end_while_all_other_streams_are_taken() {
    let mut rig = Rig::with_buffer(BUFFER);
    let (client, server) = (rig.start(FAR, Both, &["work"]), rig.open(NEAR, Both));
    rig.expect(server, &["work"]);
    rig.network.cut();
    let count = send_until_refused(&mut rig);
    rig.leave(server, Exit::Killed);
    rig.connect();
    (0..count).for_each(|number| rig.expect(client, &[&format!("{number}"), "<end>"]));
    rig.expect(client, &["<Aborted>"]);
}
