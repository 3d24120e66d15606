// SPDX-License-Identifier: GPL-2.0

//! Requests and answers, case by case.

use crate::rig::{Rig, FAR, NEAR};
use tandem_protocol::channel::{Access::*, Cause, Error, Exit};

#[test]
fn the_answer_to_a_client_that_has_left_reaches_no_later_client() {
    for exit in [Exit::Clean, Exit::Failed, Exit::Killed] {
        for is_answered_first in [false, true] {
            let mut rig = Rig::new();
            let (alice, server) = (rig.start(NEAR, Both, &["alice?"]), rig.open(FAR, Both));
            rig.expect(server, &["alice?"]);
            if is_answered_first {
                rig.write(server, "alice!").unwrap();
                rig.deliver();
            }
            rig.leave(alice, exit);
            let bob = rig.start(NEAR, Both, &["bob?"]);
            if !is_answered_first {
                rig.write(server, "alice!").unwrap();
            }
            let end = if exit == Exit::Killed {
                "<Aborted>"
            } else {
                "<end>"
            };
            rig.expect(server, &[end, "bob?"]);
            assert_eq!(rig.write(server, "bob!"), Ok(()));
            rig.expect(bob, &["bob!", "<nothing>"]);
            assert_eq!(rig.channel(NEAR).take_drop(), Some((Cause::AskerLeft, 6)));
            assert_eq!(rig.close(server), Ok(true));
        }
    }
}

#[test]
fn a_server_can_restart_between_clients() {
    for exit in [Exit::Clean, Exit::Killed] {
        let mut rig = Rig::new();
        for _ in 0..3 {
            let (client, server) = (rig.start(NEAR, Both, &["ping"]), rig.open(FAR, Both));
            rig.expect(server, &["ping"]);
            rig.write(server, "pong").unwrap();
            rig.expect(client, &["pong"]);
            assert_eq!(rig.close(client), Ok(true));
            rig.leave(server, exit);
        }
    }
}

#[test]
fn a_server_that_leaves_without_an_answer_ends_the_read() {
    let cases = [
        (Both, Exit::Clean, "<end>"),
        (Both, Exit::Killed, "<Aborted>"),
        (Read, Exit::Killed, "<Aborted>"),
    ];
    for (access, exit, end) in cases {
        let mut rig = Rig::new();
        let (client, server) = (rig.start(NEAR, Both, &["work"]), rig.open(FAR, access));
        rig.expect(server, &["work"]);
        rig.leave(server, exit);
        rig.expect(client, &[end, "<nothing>"]);
    }
}

#[test]
fn another_file_can_read_the_answer_unless_the_asker_has_failed() {
    let cases = [
        (None, "answer"),
        (Some(Exit::Clean), "answer"),
        (Some(Exit::Failed), "<nothing>"),
        (Some(Exit::Killed), "<nothing>"),
    ];
    for (exit, expected) in cases {
        let mut rig = Rig::new();
        let (reader, server) = (rig.open(NEAR, Read), rig.open(FAR, Both));
        let asker = rig.start(NEAR, Both, &["request"]);
        rig.expect(server, &["request"]);
        exit.into_iter().for_each(|exit| rig.leave(asker, exit));
        rig.write(server, "answer").unwrap();
        rig.expect(reader, &[expected]);
    }
}

#[test]
fn clean_askers_on_both_sides_of_a_killed_one_do_not_pass_its_answer_on() {
    let mut rig = Rig::new();
    let (reader, server) = (rig.open(NEAR, Read), rig.open(FAR, Both));
    let [first, killed, last] = ["1", "2", "3"].map(|it| rig.start(NEAR, Both, &[it]));
    rig.expect(server, &["1", "2"]);
    rig.leave(killed, Exit::Killed);
    rig.leave(first, Exit::Clean);
    rig.leave(last, Exit::Clean);
    rig.write(server, "for the killed one").unwrap();
    rig.expect(reader, &["<nothing>"]);
}

#[test]
fn a_killed_server_never_gives_a_clean_end_although_its_last_answer_was_for_another() {
    let mut rig = Rig::new();
    let (client, server) = (rig.start(NEAR, Both, &["request"]), rig.open(FAR, Both));
    rig.expect(server, &["request"]);
    rig.write(server, "half").unwrap();
    rig.expect(client, &["half"]);
    let other = rig.start(NEAR, Both, &["other"]);
    rig.leave(other, Exit::Killed);
    rig.expect(server, &["other"]);
    rig.write(server, "for the other").unwrap();
    rig.leave(server, Exit::Killed);
    let empty = rig.open(FAR, Write);
    rig.leave(empty, Exit::Clean);
    rig.expect(client, &["<Aborted>"]);
}

#[test]
fn a_client_can_write_and_read_with_separate_commands() {
    let mut rig = Rig::new();
    let server = rig.open(FAR, Both);
    rig.send(&["request"]);
    rig.expect(server, &["request", "<end>"]);
    rig.write(server, "answer").unwrap();
    assert_eq!(rig.close(server), Ok(true));
    let reader = rig.open(NEAR, Read);
    rig.expect(reader, &["answer", "<end>"]);
}

#[test]
fn a_close_that_owes_an_end_still_reports_lost_messages() {
    let mut rig = Rig::new();
    let (file, reader) = (rig.start(NEAR, Both, &["one", "two"]), rig.open(FAR, Read));
    rig.expect(reader, &["one"]);
    rig.leave(reader, Exit::Clean);
    let asker = rig.start(FAR, Both, &["request"]);
    rig.expect(file, &["request"]);
    assert_eq!(rig.close(file), Err(Error::BrokenPipe));
    rig.expect(asker, &["<end>"]);
}

#[test]
fn a_client_that_outlives_its_server_is_told_when_it_writes_again() {
    for (exit, end) in [(Exit::Clean, "<end>"), (Exit::Killed, "<Aborted>")] {
        let mut rig = Rig::new();
        let (client, server) = (rig.start(NEAR, Both, &["ping"]), rig.open(FAR, Both));
        rig.expect(server, &["ping"]);
        rig.write(server, "pong").unwrap();
        rig.leave(server, exit);
        rig.expect(client, &["pong", end]);
        assert_eq!(rig.write(client, "again"), Err(Error::BrokenPipe));
    }
}

#[test]
fn under_a_supervisor_the_next_server_takes_over_the_client() {
    let mut rig = Rig::new();
    let _supervisor = rig.open(FAR, Read);
    let (client, first) = (rig.start(NEAR, Both, &["1"]), rig.open(FAR, Both));
    rig.expect(first, &["1"]);
    rig.write(first, "got 1").unwrap();
    rig.expect(client, &["got 1"]);
    rig.write(client, "2").unwrap();
    rig.leave(first, Exit::Killed);
    rig.expect(client, &["<Aborted>"]);
    rig.write(client, "3").unwrap();

    let second = rig.open(FAR, Both);
    for (request, answer) in [("2", "got 2"), ("3", "got 3")] {
        rig.expect(second, &[request]);
        rig.write(second, answer).unwrap();
        rig.expect(client, &[answer]);
    }
}
