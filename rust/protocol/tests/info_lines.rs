// SPDX-License-Identifier: GPL-2.0

//! The line of `connect=manual` parses back however it is pasted, and each error names its field.

mod common;

use common::{hello, Dice, Seed};
use std::net::Ipv6Addr;
use tandem_protocol::wire::{
    hello::{Hello, Mode},
    info_line::{InfoLine, ParseError},
    refusal::{Reason, Refusal},
    Side, MAX_MESSAGE,
};

const FIELDS: [&str; 9] = [
    "role", "qpn", "psn", "gid", "lid", "pkey", "mtu", "grh", "hello",
];

fn random_info(dice: &mut Seed) -> InfoLine {
    let groups = [(); 8].map(|()| dice.between(0, 0xffff) as u16);
    let mapped = Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, groups[0], groups[1]);
    InfoLine {
        side: [Side::Primary, Side::Secondary][dice.roll(2)],
        qpn: dice.between(2, 0xff_fffe) as u32,
        psn: dice.between(0, 0xff_ffff) as u32,
        gid: [groups.into(), mapped][dice.roll(2)],
        lid: dice.between(0, 0xbfff) as u16,
        pkey: (dice.between(1, 0x7fff) | (dice.roll(2) << 15)) as u16,
        mtu: 256 << dice.roll(5),
        grh: dice.roll(2) == 1,
        hello: Hello {
            count: dice.roll(usize::MAX) as u64,
            size: dice.between(0, MAX_MESSAGE) as u32,
            incarnation: 1 + dice.roll(usize::MAX) as u64,
            has_key: dice.roll(2) == 1,
            ..hello(Mode::ALL[dice.roll(Mode::ALL.len())])
        },
    }
}

fn samples(count: u64) -> impl Iterator<Item = (InfoLine, String)> {
    let infos = (0..count).map(|seed| random_info(&mut Seed(seed)));
    infos.map(|info| (info, info.to_string()))
}

/// Returns `line` with `words` in place of `field` and its value.
fn replaced(line: &str, field: &str, words: &str) -> String {
    let is_field = |word: &str| word.split_once('=').unwrap().0 == field;
    let words = line
        .split(' ')
        .map(|word| if is_field(word) { words } else { word });
    words.collect::<Vec<_>>().join(" ")
}

/// Parses a bad `line`, and checks that the error's message starts with `field`.
fn parse_error(line: &str, field: &str) -> ParseError {
    let error = line.parse::<InfoLine>().expect_err(line);
    let message = error.to_string();
    assert!(
        message.starts_with(&format!("{field}: ")),
        "{line}: {message}"
    );
    error
}

#[test]
fn the_line_has_its_documented_form() {
    let info = InfoLine {
        side: Side::Primary,
        qpn: 0x11,
        psn: 0x5a3c01,
        gid: "fe80::5254:0:1:1".parse().unwrap(),
        lid: 1,
        pkey: 0xffff,
        mtu: 4096,
        grh: false,
        hello: hello(Mode::Ping),
    };
    let line = info.to_string();
    let (fields, digits) = line.split_once(" hello=").unwrap();
    assert_eq!(
        fields,
        "role=primary qpn=0x11 psn=0x5a3c01 gid=fe80::5254:0:1:1 lid=0x1 pkey=0xffff mtu=4096 grh=0"
    );
    assert!(digits.starts_with("544e444d010001") && digits.len() == 176);
}

#[test]
fn a_line_is_read_back_however_it_is_pasted() {
    let pastes: [fn(&str) -> String; 11] = [
        str::to_owned,
        |line| format!("{line}\n"),
        |line| format!(" \t{line} \r\n\r\n"),
        |line| format!("\u{feff}{line}"),
        |line| format!("node1# cat local_info\r\n{line}\r\nnode1# "),
        |line| format!("'{line}'"),
        |line| format!("`{line}`"),
        |line| format!("\"local_info\": \"{line}\","),
        |line| line.to_uppercase().replace(' ', "\u{a0}"),
        |line| line.rsplit(' ').collect::<Vec<_>>().join("\r\n"),
        |line| format!("alt_lid=0 {line} future=1"),
    ];
    for (info, line) in samples(1000) {
        for pasted in pastes.map(|paste| paste(&line)) {
            assert_eq!(pasted.parse(), Ok(info), "{pasted:?}");
        }
        let decimal = replaced(&line, "qpn", &format!("qpn={}", info.qpn));
        assert_eq!(decimal.parse(), Ok(info));
    }
}

#[test]
fn a_missing_or_repeated_field_is_named() {
    for (_, line) in samples(20) {
        for (field, word) in FIELDS.into_iter().zip(line.split(' ')) {
            let without = replaced(&line, field, "");
            assert_eq!(parse_error(&without, field), ParseError::Missing(field));
            let twice = format!("{line} {word}");
            assert_eq!(parse_error(&twice, field), ParseError::Repeated(field));
        }
    }
    assert_eq!(parse_error("", "role"), ParseError::Missing("role"));
}

#[test]
fn a_malformed_field_is_named() {
    let (_, line) = samples(1).next().unwrap();
    let digits = line.split_once("hello=").unwrap().1;
    let hellos = [
        format!("{digits}0"),
        format!("{digits}00"),
        format!("0x{digits}"),
        format!("g{}", &digits[1..]),
        format!("{}\n{}", &digits[..80], &digits[80..]),
    ];
    let values: [&[&str]; 9] = [
        &["loopback", "primry"],
        &["0", "1", "0xffffff", "0x100000011"],
        &["0x1000000", "0x100000000"],
        &["fe80:1", "192.0.2.1", "1:2:3:4:5:6:7", "fe80::1%ib0"],
        &["0xc000", "0x10001"],
        &["0", "0x8000", "0x10001"],
        &["0", "128", "1500", "8192", "0x100000100"],
        &["2", "yes"],
        &hellos.each_ref().map(String::as_str),
    ];
    for (field, values) in FIELDS.into_iter().zip(values) {
        for value in [values, &["", "-1", "é", "=1", "18446744073709551616"]].concat() {
            let found = parse_error(&replaced(&line, field, &format!("{field}={value}")), field);
            assert!(
                matches!(found, ParseError::Invalid(..)),
                "{value}: {found:?}"
            );
        }
    }
}

#[test]
fn a_refused_hello_keeps_its_reason() {
    let (mut info, line) = samples(1).next().unwrap();
    let with_start = |start| line.replace("hello=544e444d0100", start);
    info.hello.window = 0;
    for (line, refusal) in [
        (with_start("hello=004e444d0100"), Reason::NotTandem.into()),
        (
            with_start("hello=544e444d0200"),
            Refusal::new(Reason::Version, 2),
        ),
        (info.to_string(), Reason::Malformed.into()),
    ] {
        assert_eq!(parse_error(&line, "hello"), ParseError::Hello(refusal));
    }
}

#[test]
fn a_line_that_is_cut_off_at_either_end_is_refused() {
    for (_, line) in samples(20) {
        for cut in 1..line.len() {
            for part in [&line[..cut], &line[cut..]] {
                assert!(part.parse::<InfoLine>().is_err(), "{part}");
            }
        }
    }
}

#[test]
fn a_damaged_line_is_refused_or_still_valid() {
    let (dice, mut valid) = (&mut Seed(0), 0);
    for (_, mut line) in samples(5000) {
        let at = dice.roll(line.len());
        let junk = ["", " ", "=", "0", "f", "_", ":", "\0", "é", "'"][dice.roll(10)];
        line.replace_range(at..at + dice.roll(2), junk);
        match line.parse::<InfoLine>() {
            Ok(read) => {
                assert_eq!(read.to_string().parse(), Ok(read));
                valid += 1;
            }
            Err(error) => assert!(FIELDS.contains(&error.to_string().split(':').next().unwrap())),
        }
    }
    assert!((500..4500).contains(&valid), "{valid}");
}
