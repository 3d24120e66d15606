// SPDX-License-Identifier: GPL-2.0

//! One-way transfers, case by case.

use crate::rig::{Rig, FAR, NEAR};
use tandem_protocol::{
    channel::{Access::*, Backlog, Cause, Error, Exit},
    stream::Goodbye,
};

#[test]
fn a_killed_writer_gives_what_it_sent_and_then_an_error() {
    let mut rig = Rig::new();
    let writer = rig.start(NEAR, Write, &["one", "two"]);
    rig.leave(writer, Exit::Killed);
    rig.send(&["next"]);
    let reader = rig.open(FAR, Read);
    rig.expect(reader, &["one", "two", "<Aborted>", "next", "<end>"]);
}

#[test]
fn a_transfer_ends_with_its_last_writer_and_any_of_them_can_spoil_it() {
    let mut rig = Rig::new();
    let reader = rig.open(FAR, Read);
    for (is_spoilt, end) in [(false, "<end>"), (true, "<Aborted>")] {
        let [first, second] = ["one", "two"].map(|it| rig.start(NEAR, Write, &[it]));
        assert!(rig.channel(NEAR).is_writer(second.1));
        if is_spoilt {
            rig.channel(NEAR).mark_incomplete(first.1);
        }
        assert_eq!(rig.close(first), Ok(true));
        rig.expect(reader, &["one", "two", "<nothing>"]);
        assert_eq!(rig.close(second), Ok(true));
        rig.expect(reader, &[end]);
    }
}

#[test]
fn an_empty_transfer_is_a_transfer() {
    let mut rig = Rig::new();
    let files: [&[&str]; 3] = [&["first"], &[], &["third"]];
    files.iter().for_each(|messages| rig.send(messages));
    for messages in files {
        let reader = rig.open(FAR, Read);
        rig.expect(reader, &[messages, &["<end>"]].concat());
        rig.leave(reader, Exit::Clean);
    }
}

#[test]
fn a_reader_that_leaves_early_drops_the_rest_and_breaks_the_pipe() {
    let mut rig = Rig::new();
    let writers = ["123456789", "abc"].map(|it| rig.start(NEAR, Write, &[it]));
    let reader = rig.open(FAR, Read);
    assert_eq!(rig.read_some(reader, 4), "1234");
    rig.leave(reader, Exit::Clean);
    assert_eq!(rig.dropped(FAR), (1, 8));
    assert_eq!(rig.channel(FAR).take_drop(), Some((Cause::ReaderLeft, 8)));

    for _ in 0..2 {
        assert_eq!(rig.write(writers[0], "more"), Err(Error::BrokenPipe));
    }
    rig.send(&["next"]);
    // The loss is reported once for each file.
    assert_eq!(rig.close(writers[0]), Ok(true));
    assert_eq!(rig.close(writers[1]), Err(Error::BrokenPipe));
    let reader = rig.open(FAR, Read);
    rig.expect(reader, &["next", "<end>", "<nothing>"]);
}

#[test]
fn nobody_fails_if_only_the_end_was_left() {
    let mut rig = Rig::new();
    let (writer, reader) = (rig.start(NEAR, Write, &["all"]), rig.open(FAR, Read));
    rig.expect(reader, &["all"]);
    rig.leave(reader, Exit::Clean);
    assert_eq!(rig.dropped(FAR), (0, 0));
    assert_eq!(rig.close(writer), Ok(true));
    let reader = rig.open(FAR, Read);
    rig.expect(reader, &["<nothing>"]);
}

#[test]
fn under_a_supervisor_the_next_reader_starts_at_the_next_message() {
    let mut rig = Rig::new();
    let writer = rig.start(NEAR, Write, &["first", "second"]);
    let [_supervisor, reader] = [(); 2].map(|()| rig.open(FAR, Read));
    assert_eq!(rig.read_some(reader, 2), "fi");
    rig.leave(reader, Exit::Killed);
    assert_eq!(
        rig.channel(FAR).take_drop(),
        Some((Cause::ReaderLeftMessage, 3))
    );
    let reader = rig.open(FAR, Read);
    rig.expect(reader, &["second"]);
    assert_eq!(rig.write(writer, "third"), Ok(()));
    assert_eq!(rig.close(writer), Ok(true));
    rig.expect(reader, &["third", "<end>"]);
}

#[test]
fn a_shared_file_can_skip_the_rest_of_a_message() {
    let mut rig = Rig::new();
    rig.send(&["first", "second"]);
    let reader = rig.open(FAR, Read);
    assert_eq!(rig.read_some(reader, 2), "fi");
    (0..2).for_each(|_| rig.channel(FAR).skip_rest_of_message(reader.1));
    rig.expect(reader, &["second", "<end>"]);
}

#[test]
fn there_is_one_reader_and_one_that_read_nothing_drops_nothing() {
    let mut rig = Rig::new();
    let [first, second] = [(); 2].map(|()| rig.open(FAR, Read));
    rig.expect(first, &["<nothing>"]);
    rig.send(&["data"]);
    rig.expect(second, &["<Busy>"]);
    [first, second]
        .into_iter()
        .for_each(|it| rig.leave(it, Exit::Killed));
    let third = rig.open(FAR, Read);
    rig.expect(third, &["data", "<end>"]);
}

#[test]
fn a_close_waits_for_the_peer_through_an_outage() {
    let mut rig = Rig::new();
    rig.network.cut();
    let writer = rig.start(NEAR, Write, &["data"]);
    let mark = rig.channel(NEAR).close(writer.1, Exit::Clean).unwrap();
    assert_eq!(rig.wait(writer, mark), Ok(false));
    let backlog = Backlog {
        messages: 1,
        bytes: 4,
    };
    assert_eq!(rig.channel(NEAR).unsent(), backlog);
    rig.connect();
    assert_eq!(rig.wait(writer, mark), Ok(true));
    assert_eq!(rig.channel(FAR).unread(), backlog);
}

#[test]
fn finished_transfers_outlive_their_sender_and_a_cut_one_ends_in_an_error() {
    let mut rig = Rig::new();
    rig.send(&["finished"]);
    rig.start(NEAR, Write, &["cut"]);
    rig.deliver();
    rig.reload_near();
    rig.send(&["new"]);
    let reader = rig.open(FAR, Read);
    rig.expect(
        reader,
        &["finished", "<end>", "cut", "<Reset>", "new", "<end>"],
    );
}

#[test]
fn a_file_that_sees_a_reset_reads_what_had_arrived_and_then_fails() {
    let mut rig = Rig::new();
    rig.send(&["finished"]);
    rig.start(NEAR, Write, &["cut"]);
    let old = rig.open(FAR, Both);
    rig.deliver();
    rig.reload_near();
    rig.send(&["new"]);
    assert_eq!(rig.write(old, "late"), Err(Error::Reset));
    rig.expect(old, &["finished", "<end>", "cut", "<Reset>", "<Reset>"]);
    let new = rig.open(FAR, Read);
    rig.expect(new, &["new", "<end>"]);
}

#[test]
fn a_file_that_sees_a_reset_still_learns_of_an_earlier_one() {
    let mut rig = Rig::new();
    rig.start(NEAR, Write, &["cut"]);
    rig.deliver();
    rig.reload_near();
    rig.send(&["whole"]);
    let reader = rig.open(FAR, Read);
    rig.reload_near();
    rig.expect(reader, &["cut", "<Reset>", "whole", "<end>", "<Reset>"]);
}

#[test]
fn a_reset_does_not_hide_a_broken_pipe() {
    let mut rig = Rig::new();
    let (writer, reader) = (rig.start(NEAR, Write, &["one", "two"]), rig.open(FAR, Read));
    rig.expect(reader, &["one"]);
    rig.leave(reader, Exit::Clean);
    rig.deliver();
    rig.network.cut();
    rig.channel(NEAR).reset();
    assert_eq!(rig.close(writer), Err(Error::BrokenPipe));
}

#[test]
fn a_goodbye_arrives_even_if_the_peer_has_no_room() {
    let mut rig = Rig::new();
    let longest = "x".repeat(rig.channel(NEAR).max_message());
    rig.send(&[&longest]);
    rig.start(NEAR, Write, &[&longest]);
    rig.deliver();
    rig.channel(NEAR).streams.say_goodbye();
    rig.deliver();
    assert_eq!(rig.channel(FAR).streams.goodbye(), Goodbye::Received);
}
