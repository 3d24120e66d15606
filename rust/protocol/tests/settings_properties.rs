// SPDX-License-Identifier: GPL-2.0

//! What holds for all settings, checked on seeded random values.

mod common;

use common::{
    settings::{parse, Settings},
    Dice, Seed,
};
use std::net::{Ipv4Addr, Ipv6Addr};
use tandem_protocol::{settings::KEYS, wire::hello::Mode};

fn address(dice: &mut Seed) -> String {
    // Groups of two digits make a GID look like a GUID.
    let bound = [0x100, 0xff00][dice.roll(2)];
    let groups = [(); 8].map(|()| (0x10 + dice.roll(bound - 0x10)) as u16);
    let address = match dice.roll(5) {
        0 => dice.between(1, 0xbfff).to_string(),
        1 => format!("{:#018x}", 1 + dice.roll(usize::MAX)),
        2 => Ipv4Addr::from(dice.between(1, 0xdfff_ffff) as u32).to_string(),
        3 => format!("fe80::{:x}", groups[0]),
        _ => groups.map(|group| format!("{group:04X}")).join(":"),
    };
    address + dice.pick(&["", "", "%eth0", "%ib0.8123", "%7"])
}

fn allow_entry(dice: &mut Seed) -> String {
    let len = dice.between(0, 32);
    let prefix = ((dice.roll(1 << 32) as u64) >> (32 - len) << (32 - len)) as u32;
    match dice.roll(3) {
        0 => format!("{}/{len}", Ipv4Addr::from(prefix)),
        1 => format!("{}/{len}", Ipv6Addr::from(u128::from(prefix) << 96)),
        _ => address(dice),
    }
}

/// A valid value for `key`.
fn value(dice: &mut Seed, key: &str) -> String {
    let (min, max) = match key {
        "role" => return dice.pick(&["primary", "secondary", "loopback"]).into(),
        "mode" => return dice.pick(Mode::ALL).name().into(),
        "connect" => return dice.pick(&["cm", "manual"]).into(),
        "key" => return dice.pick(&["tandem:cluster", "k", "a=b/é"]).into(),
        "peer" | "alt_peer" => return address(dice),
        "device" | "alt_device" => {
            return dice.pick(&["mlx5_0", "eth0.100@eth0"]).to_owned() + dice.pick(&["", ":", "/2"])
        }
        "allow" => {
            let entries = (0..dice.between(1, 32)).map(|_| allow_entry(dice));
            return entries.collect::<Vec<_>>().join(",");
        }
        "service" => (1, 65535),
        "count" => (0, usize::MAX - 1),
        "size" => (0, 1 << 20),
        "depth" => (1, 1024),
        "connections" => (1, 64),
        "connect_timeout_ms" => (0, u32::MAX as usize),
        "peer_timeout_ms" => (100, 3_600_000),
        "pkey" => (0x8001, 0xffff),
        "sl" => (0, 15),
        "tos" => (0, 255),
        "ack_timeout" => (0, 31),
        "retry_count" | "rnr_retry" => (0, 7),
        _ => panic!("add values for the new setting {key}"),
    };
    let number = dice.between(min, max);
    [number.to_string(), format!("{number:#x}")][dice.roll(2)].clone()
}

/// Valid values for about half of the keys. They need not go together.
fn random_settings(dice: &mut Seed) -> Settings {
    let mut settings = Settings::default();
    for (key, _) in KEYS {
        if dice.roll(2) == 0 {
            settings.set(key, value(dice, key).as_bytes()).unwrap();
        }
    }
    settings
}

fn assert_parses_back(settings: &Settings) {
    let (line, mut expected) = (settings.to_string(), settings.clone());
    // The line gives the ACK timeout in effect, and leaves out what the endpoint does not use.
    expected.ack_timeout = Some(settings.effective_ack_timeout());
    if settings.is_secondary() || settings.mode == Mode::Channel {
        (expected.count, expected.size) = (1000, 64);
    }
    assert_eq!(parse(&line), Ok(expected), "{line}");
}

#[test]
fn the_logged_line_parses_back() {
    for seed in 0..5000 {
        assert_parses_back(&random_settings(&mut Seed(seed)));
    }
}

#[test]
fn a_pasted_value_works_like_a_clean_one() {
    let pastes: [fn(&str) -> String; 5] = [
        |value| format!("{value}\n"),
        |value| format!(" \t{value} \r\n\r\n"),
        |value| value.replace(',', ", "),
        |value| value.replace(',', "\r\n"),
        |value| value.replace("0x", "0X"),
    ];
    for seed in 0..300 {
        let dice = &mut Seed(seed);
        for (key, _) in KEYS {
            let (value, mut clean) = (value(dice, key), Settings::default());
            clean.set(key, value.as_bytes()).unwrap();
            for text in pastes.map(|paste| paste(&value)) {
                let mut pasted = Settings::default();
                pasted.set(key, text.as_bytes()).unwrap();
                assert_eq!(pasted, clean, "{key}={text:?}");
            }
        }
    }
}

#[test]
fn an_empty_value_restores_the_default() {
    for seed in 0..200 {
        let dice = &mut Seed(seed);
        let mut settings = random_settings(dice);
        for (key, _) in KEYS {
            let empty = dice.pick(&["", "\n", " \t "]);
            settings.set(key, empty.as_bytes()).unwrap();
        }
        assert_eq!(settings, Settings::default(), "seed {seed}");
    }
}

/// A valid value, usually of `key`, with up to three random edits.
fn damaged(dice: &mut Seed, key: &str) -> Vec<u8> {
    const JUNK: [&str; 20] = [
        "",
        " ",
        "\n",
        "\0",
        ",",
        ":",
        "::",
        "/",
        "%",
        "@",
        "[",
        "]",
        ".",
        "-",
        "_",
        "0",
        "f",
        "é",
        "\u{a0}",
        "99999999999999999999",
    ];
    let other = dice.pick(KEYS).0;
    let key = dice.pick(&[key, key, key, other]);
    let mut bytes = value(dice, key).into_bytes();
    for _ in 0..=dice.roll(3) {
        let start = dice.roll(bytes.len() + 1);
        let end = bytes.len().min(start + dice.roll(3));
        let (any_byte, junk) = ([dice.roll(256) as u8], dice.pick(&JUNK).as_bytes());
        bytes.splice(start..end, dice.pick(&[junk, junk, &any_byte]).to_vec());
    }
    bytes
}

#[test]
fn a_damaged_value_is_valid_or_refused_in_one_printable_line() {
    let (mut valid, mut refused) = (0, 0);
    for seed in 0..3000 {
        let dice = &mut Seed(seed);
        let before = random_settings(dice);
        for (key, _) in KEYS {
            let (value, mut settings) = (damaged(dice, key), before.clone());
            if let Err(error) = settings.set(key, &value) {
                let line = error.to_string();
                assert!(line.starts_with(&format!("{key}=")), "{line}");
                assert!(
                    line.bytes().all(|byte| (b' '..=b'~').contains(&byte)),
                    "{line:?}"
                );
                // printk cuts a line off at about 1000 bytes.
                assert!(line.len() < 900, "{line}");
                assert_eq!(settings, before, "{line}");
                refused += 1;
            } else {
                assert_parses_back(&settings);
                valid += 1;
            }
        }
    }
    assert!(
        valid > 2000 && refused > 2000,
        "{valid} valid, {refused} refused"
    );
}

#[test]
fn the_default_ack_timeout_is_the_longest_that_fits_in_half_the_peer_timeout() {
    for seed in 0..2000 {
        let mut settings = random_settings(&mut Seed(seed));
        if let Some(given) = settings.ack_timeout.take() {
            let line = format!("ack_timeout={given}");
            assert_eq!(parse(&line).unwrap().effective_ack_timeout(), given);
        }
        let tries = u64::from(settings.retry_count) + 1;
        let total_ns = tries * (4096 << settings.effective_ack_timeout());
        let limit_ns = u64::from(settings.peer_timeout_ms) * 1_000_000 / 2;
        assert!(
            total_ns <= limit_ns && 2 * total_ns > limit_ns,
            "{settings}"
        );
    }
}

#[test]
fn only_a_default_ack_timeout_is_raised_above_the_adapters_delay() {
    let above = |line, delay| parse(line).unwrap().ack_timeout_above(delay);
    // Broadcom's delay is 16, and Soft-RoCE's 15.
    assert_eq!([15, 16].map(|delay| above("count=1", delay)), [16, 17]);
    assert_eq!(above("ack_timeout=16", 16), 16);
    assert_eq!(above("peer_timeout_ms=200", 16), 11);
}
