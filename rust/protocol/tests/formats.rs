// SPDX-License-Identifier: GPL-2.0

//! Hellos, refusals, frames, patterns and numbers: what is encoded decodes to the same, and junk is
//! refused.

mod common;

use proptest::{
    collection::vec,
    prelude::*,
    sample::{select, Index},
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};
use tandem_protocol::{
    check::pattern,
    wire::{
        frame::{self, Kind, Writer},
        hello::{Hello, Identity, Mode, Name, VERSION},
        number,
        refusal::{Reason, Refusal},
        MAX_MESSAGE,
    },
};

fn for_all<S: Strategy>(values: S, check: impl Fn(S::Value)) {
    let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut runner = TestRunner::new_with_rng(Config::with_cases(2000), rng);
    let result = runner.run(&values, |value| {
        check(value);
        Ok(())
    });
    result.unwrap();
}

fn hellos() -> impl Strategy<Value = Hello> {
    let name = vec(select(&b"azAZ09_-."[..]), 1..=32);
    let ids = (any::<[u64; 3]>(), 1..=u64::MAX, name);
    let sizes = (
        0..=MAX_MESSAGE as u32,
        256..=u32::MAX,
        1..=u16::MAX,
        100..=u32::MAX,
    );
    (select(Mode::ALL), ids, sizes, any::<bool>()).prop_map(|(mode, ids, sizes, has_key)| {
        let ([node, count, resumes], incarnation, name) = ids;
        let (size, frame_size, window, timeout_ms) = sizes;
        let name = Name::new(&name).unwrap();
        Hello {
            mode,
            identity: Identity { node, name },
            incarnation,
            resumes,
            count,
            size,
            frame_size,
            window,
            depth: resumes as u16,
            timeout_ms,
            has_key,
        }
    })
}

#[test]
fn a_hello_is_read_back_whatever_follows_it_but_not_if_cut_short() {
    let cases = (hellos(), vec(any::<u8>(), 0..100), 0..Hello::SIZE);
    for_all(cases, |(hello, padding, cut)| {
        let bytes = [&hello.encode()[..], &padding].concat();
        assert_eq!(Hello::decode(&bytes), Ok(hello));
        assert_eq!(Hello::decode(&bytes[..cut]), Err(Reason::NotTandem.into()));
    });
}

#[test]
fn a_hello_out_of_range_is_refused_with_its_reason() {
    let changes: [fn(&mut Hello); 5] = [
        |hello| hello.size = MAX_MESSAGE as u32 + 1,
        |hello| hello.incarnation = 0,
        |hello| hello.frame_size = 255,
        |hello| hello.window = 0,
        |hello| hello.timeout_ms = 99,
    ];
    for change in changes {
        let mut hello = common::hello(Mode::Ping);
        change(&mut hello);
        assert_eq!(
            Hello::decode(&hello.encode()),
            Err(Reason::Malformed.into())
        );
    }
    let good = common::hello(Mode::Ping).encode();
    let name = good.windows(7).position(|at| at == b"tandem0").unwrap();
    for (offset, byte, refusal) in [
        (0, b't', Reason::NotTandem.into()),
        (4, 99, Refusal::new(Reason::Version, 99)),
        (6, 0, Reason::UnknownMode.into()),
        (name, 0, Reason::Malformed.into()),
        (name + 1, b'\n', Reason::Malformed.into()),
    ] {
        let mut bytes = good;
        bytes[offset] = byte;
        assert_eq!(Hello::decode(&bytes), Err(refusal));
    }
}

#[test]
fn a_damaged_hello_is_refused_or_still_valid() {
    for_all(
        (hellos(), 0..Hello::SIZE, any::<u8>()),
        |(hello, at, byte)| {
            let mut bytes = hello.encode();
            bytes[at] = byte;
            if let Ok(read) = Hello::decode(&bytes) {
                assert_eq!(Hello::decode(&read.encode()), Ok(read));
                assert!(read
                    .identity
                    .name
                    .as_str()
                    .bytes()
                    .all(|byte| byte.is_ascii_graphic()));
            }
        },
    );
}

#[test]
fn a_refusal_of_any_version_is_read_and_has_a_message() {
    for_all(
        (any::<u16>(), 0..20u8, any::<u32>()),
        |(version, reason, detail)| {
            let bytes = [
                &b"TNDM"[..],
                &version.to_le_bytes(),
                &[reason, 0],
                &detail.to_le_bytes(),
            ]
            .concat();
            let refusal = Refusal::decode(&bytes).unwrap();
            assert_eq!((refusal.version, refusal.detail), (version, detail));
            assert_eq!(refusal.encode()[..], bytes);
            assert!(refusal.to_string().len() > 20);
            assert_eq!(Refusal::decode(&bytes[..11]), None);
        },
    );
    assert_eq!(Refusal::decode(&[0; 148]), None);
    assert_eq!(
        Refusal::new(Reason::Version, 99).to_string(),
        format!("protocol version 99 was offered, but version {VERSION} is needed; upgrade the older end")
    );
}

#[test]
fn records_are_read_back_and_no_old_byte_is_sent() {
    let cases = (vec(0..300usize, 0..20), 256..700usize, any::<u64>());
    for_all(cases, |(lengths, size, sequence)| {
        let (mut buffer, mut expected) = (vec![0xa5; size], Vec::new());
        let mut writer = Writer::new(&mut buffer).unwrap();
        writer.header.sequence = sequence.into();
        for len in lengths {
            let Some(bytes) = writer.record(Kind::Data, len, usize::MAX) else {
                break;
            };
            bytes.fill(len as u8 & 0x7f);
            expected.push((bytes.len() == len, bytes.to_vec()));
        }
        let (written, len) = writer.finish();
        assert!(!buffer[frame::HEADER..len]
            .windows(2)
            .any(|pair| pair == [0xa5; 2]));
        let (header, mut records) = frame::parse(&buffer[..len]).unwrap();
        assert_eq!(header, written);
        let read = std::iter::from_fn(|| records.take().unwrap());
        let read: Vec<_> = read
            .map(|record| (record.last, record.bytes.to_vec()))
            .collect();
        assert_eq!(read, expected);
    });
}

#[test]
fn a_malformed_frame_is_named() {
    let violation = |flags: u8, body: &[u8]| {
        let mut bytes = [&[0; frame::HEADER], body].concat();
        bytes[2] = flags;
        let record = frame::parse(&bytes).and_then(|(_, mut records)| records.take());
        record.unwrap_err().0
    };
    let record =
        |len: u32, kind, flags| [&len.to_le_bytes()[..], &[kind, flags], &[0; 10]].concat();
    assert!(frame::parse(&[0; frame::HEADER - 1]).is_err());
    assert!(violation(0x80, &[]).contains("unknown flags"));
    for cut_off in [
        &[0; 7],
        &record(9, 1, 0)[..],
        &record(u32::MAX, 1, 0),
        &record(1, 1, 0)[..9],
    ] {
        assert!(violation(0, cut_off).contains("longer than its frame"));
    }
    for (kind, flags) in [(0, 0), (99, 0), (2, 0), (3, 1), (1, 2)] {
        assert!(violation(0, &record(8, kind, flags)).contains("unknown kind"));
    }
    for len in [0, 7] {
        assert!(violation(0, &record(len, 1, 1)).contains("unaligned"));
    }
}

#[test]
fn the_pattern_shows_the_first_wrong_byte_and_stale_or_shifted_data() {
    let cases = (
        0..u64::MAX,
        0..1000usize,
        1..200usize,
        any::<Index>(),
        1..=255u8,
    );
    for_all(cases, |(message, word, len, at, flip)| {
        let (offset, mut whole) = (8 * word, vec![0; 8 * word + len]);
        pattern::fill(message, 0, &mut whole);
        let part = &mut whole[offset..];
        assert_eq!(pattern::verify(message, offset, part), Ok(()));
        assert!(pattern::verify(message + 1, offset, part).is_err());
        assert!(pattern::verify(message, offset + 8, part).is_err());
        let at = at.index(len);
        part[at] ^= flip;
        let wrong = pattern::verify(message, offset, part).unwrap_err();
        assert_eq!(
            (
                wrong.message,
                wrong.offset as usize,
                wrong.found,
                wrong.expected
            ),
            (message, offset + at, part[at], part[at] ^ flip)
        );
    });
}

#[test]
fn numbers_and_sizes_are_read_as_people_write_them() {
    for_all(any::<u64>(), |value| {
        for text in [
            format!("{value}"),
            format!(" {value:#x}\n"),
            format!("0X{value:X}"),
        ] {
            assert_eq!(number::parse_size(&text), Some(value));
        }
        assert_eq!(
            number::parse_size(&format!("{value}k")),
            value.checked_mul(1024)
        );
    });
    for text in [
        "1M",
        "1 MiB",
        "1mb",
        "1024K",
        "1_048_576",
        "0x400k",
        "1048576B",
    ] {
        assert_eq!(number::parse_size(text), Some(1 << 20), "{text}");
    }
    for text in [
        "",
        "k",
        "-1",
        "0x",
        "_1",
        "1.5M",
        "1G",
        "1é",
        "18446744073709551616",
    ] {
        assert_eq!(number::parse_size(text), None, "{text}");
    }
}
