// SPDX-License-Identifier: GPL-2.0

//! The settings' parser: each accepted spelling, and each refusal with its message.

mod common;

use common::settings::{parse, Settings};
use tandem_protocol::{
    settings::{self, AllowList, Allowed, KEYS},
    with_keys,
};

const UNKNOWN_ADDRESS: &str = "expected a LID (0x26), GID (fe80::2:c903:0:1), port GUID \
    (0x0002c90300000001) or IP address; host names are not looked up";

/// The log line of the default settings with one changed.
fn shown(key: &str, value: &str) -> String {
    let mut settings = Settings::default();
    settings.set(key, value.as_bytes()).unwrap();
    settings.to_string()
}

/// Checks that each of `spellings` is accepted, and logged as `canonical`.
fn accepts(key: &str, canonical: &str, spellings: &[&str]) {
    let word = format!("{key}={canonical}");
    for value in [&[canonical], spellings].concat() {
        let line = shown(key, value);
        assert!(line.split(' ').any(|it| it == word), "{value:?}: {line}");
    }
}

/// The message for a bad value, which must change nothing.
fn refusal(key: &str, value: &[u8]) -> String {
    let mut settings = Settings::default();
    let error = settings.set(key, value).unwrap_err().to_string();
    assert_eq!(settings, Settings::default(), "{error}");
    error
}

/// Checks that each of `values` is refused with the message `expected`.
fn refuses(key: &str, values: &[&str], expected: &str) {
    for value in values {
        let message = refusal(key, value.as_bytes());
        assert_eq!(message, format!("{key}={value}: {expected}"));
    }
}

#[test]
fn the_defaults_are_the_documented_ones() {
    assert_eq!(
        parse("role=loopback").unwrap().to_string(),
        "role=loopback service=7470 mode=ping count=1000 size=64 depth=64 connect_timeout_ms=0 \
         peer_timeout_ms=5000 ack_timeout=16 retry_count=6 rnr_retry=7"
    );
    for (key, default) in KEYS {
        let mut settings = Settings::default();
        assert_eq!(settings.set(key, default.as_bytes()), Ok(()));
        assert_eq!(settings, Settings::default());
    }
}

#[test]
fn each_key_has_its_index_and_describes_its_default() {
    macro_rules! table {
        ($($index:literal $name:ident $default:literal $description:literal;)*) => {
            [$(($index, stringify!($name), $default, $description)),*]
        };
    }
    for (index, name, default, description) in with_keys!(table) {
        assert_eq!(KEYS[index], (name, default));
        let mention = format!("(default {default})");
        assert!(
            default.is_empty() || description.ends_with(&mention),
            "{name}"
        );
    }
}

#[test]
fn words_are_read_in_either_case() {
    for role in ["primary", "secondary", "loopback"] {
        accepts("role", role, &[&role.to_uppercase()]);
    }
    accepts("role", "loopback", &["Loopback"]);
    for mode in ["ping", "stream", "read", "write", "channel"] {
        accepts("mode", mode, &[&mode.to_uppercase()]);
    }
    accepts("connect", "manual", &["Manual"]);
    assert!(!parse("connect=manual connect=CM").unwrap().is_manual);

    let roles = "expected primary, secondary or loopback";
    refuses("role", &["primry", "prim", "primary,secondary", "1"], roles);
    let modes = "expected ping, stream, read, write or channel";
    refuses("mode", &["pong", "pings"], modes);
    refuses("connect", &["by hand", "1"], "expected cm or manual");
}

#[test]
fn each_number_has_its_range() {
    let ranges: [(&str, u64, u64); 11] = [
        ("service", 1, 65535),
        ("count", 0, u64::MAX),
        ("depth", 1, 1024),
        ("connections", 1, 64),
        ("connect_timeout_ms", 0, u32::MAX.into()),
        ("peer_timeout_ms", 100, 3_600_000),
        ("sl", 0, 15),
        ("tos", 0, 255),
        ("ack_timeout", 0, 31),
        ("retry_count", 0, 7),
        ("rnr_retry", 0, 7),
    ];
    for (key, min, max) in ranges {
        // The log does not mention a single connection.
        let first_logged = if key == "connections" { min + 1 } else { min };
        for n in [first_logged, max] {
            let spellings = [format!("{n:#x}"), format!("0X{n:X}"), format!("0_0{n}")];
            accepts(
                key,
                &n.to_string(),
                &spellings.each_ref().map(String::as_str),
            );
        }
        let (min, max) = (i128::from(min), i128::from(max));
        // The last two would be in range if the parser dropped their high bits.
        let outside = [min - 1, max + 1, min + (1 << 64), max + (1 << 32)].map(|n| n.to_string());
        let expected = format!("expected a number from {min} to {max}");
        refuses(key, &outside.each_ref().map(String::as_str), &expected);
        refuses(
            key,
            &["many", "+1", "1.0", "1k", "0x", "1 2", "_1"],
            &expected,
        );
    }
}

#[test]
fn sizes_take_units() {
    accepts("size", "0", &["0k", "0B"]);
    accepts("size", "1024", &["1k", "0x400"]);
    accepts(
        "size",
        "65536",
        &[" 64k ", "64K", "64 KiB", "64kb", "65_536"],
    );
    accepts("size", "1048576", &["1M", "1m", "1 MiB", "1MB", "1024k"]);
    let values = [
        "-1", "2M", "2m", "1048577", "1025k", "1.5k", "1G", "k", "4096M",
    ];
    refuses("size", &values, "expected 0 to 1M bytes, such as 64 or 64k");
}

#[test]
fn a_peer_is_read_as_the_usual_tools_print_it() {
    let spellings: [(&str, &[&str]); 7] = [
        ("0x26", &["38", "0X26", "0x0026"]),
        ("0xbfff", &["49151"]),
        (
            "0x0002c90300000001",
            &[
                "0x2c90300000001",
                "0002c90300000001",
                "0002:c903:0000:0001",
                "00:02:C9:03:00:00:00:01",
            ],
        ),
        (
            "192.0.2.2",
            &[" 192.0.2.2 ", "::ffff:192.0.2.2", "::FFFF:c000:202"],
        ),
        (
            "2001:db8::2",
            &[
                "2001:0DB8:0000:0000:0000:0000:0000:0002",
                "[2001:db8::2]",
                "0x20010db8000000000000000000000002",
            ],
        ),
        ("fe80::100:2%eth0.100", &["[FE80::100:2%eth0.100]"]),
        ("fe80::2%3", &[]),
    ];
    for key in ["peer", "alt_peer", "allow"] {
        for (canonical, spellings) in spellings {
            accepts(key, canonical, spellings);
        }
    }
}

#[test]
fn a_bad_peer_is_told_what_it_resembles() {
    let cases: [(&[&str], &str); 7] = [
        (&["nobody", "node2.example"], UNKNOWN_ADDRESS),
        (
            &["0", "0xc000", "65537"],
            "expected a unicast LID, 1 to 0xbfff; 0 means that no subnet manager has assigned one, \
             and 0xc000 and above are multicast",
        ),
        (
            &["192.0.2.256", "192.0.2", "192.0.02.2"],
            "expected an IPv4 address of four numbers, 0 to 255, without leading zeros",
        ),
        (
            &["fe80:0:0:0:5254:0:2", "fe80::1::2"],
            "expected a GID or IPv6 address of eight hexadecimal groups, or fewer with '::', or a \
             GUID of four",
        ),
        (
            &["192.0.2.2:7470", "192.0.2.2/24", "[2001:db8::2]:7470"],
            "expected an address alone, without a suffix such as :port or /prefix",
        ),
        (
            &["0.0.0.0", "::", "255.255.255.255", "ff02::1"],
            "expected one port's address, not a zero, broadcast or multicast one",
        ),
        (
            &["fe80::2%", "fe80::2%a/b", "fe80::2%sixteen_letters_"],
            "expected a netdev's name or index after '%'",
        ),
    ];
    for key in ["peer", "alt_peer"] {
        for (values, expected) in cases {
            refuses(key, values, expected);
        }
    }
}

#[test]
fn a_device_is_a_name_with_an_optional_port() {
    let (longest, too_long) = ("x".repeat(63), "x".repeat(64));
    for key in ["device", "alt_device"] {
        accepts(key, "rxe0", &["rxe0:", "rxe0/"]);
        accepts(key, "rxe0/1", &["rxe0:1", "rxe0/01"]);
        accepts(key, "eth0.100", &["eth0.100@eth0", "eth0.100@eth0:"]);
        accepts(key, &longest, &[]);
        refuses(
            key,
            &[
                "rxe0/0", "rxe0/x", "rxe0/1/2", "/1", "@eth0", "a b", "a,b", &too_long,
            ],
            "expected a device (mlx5_0), a port (mlx5_0/1) or a netdev (eth0)",
        );
    }
}

#[test]
fn a_pkey_is_hexadecimal_or_decimal() {
    accepts("pkey", "0x8123", &["33059", "0X8123"]);
    accepts("pkey", "0xffff", &["ffff", "FFFF"]);
    accepts("pkey", "0x0001", &["1"]);
    let expected = "expected a P_Key, 0x0001 to 0xffff except 0x8000";
    refuses("pkey", &["0", "0x8000", "0x10001", "default"], expected);
}

#[test]
fn allow_is_a_list_of_addresses_and_subnets() {
    accepts(
        "allow",
        "203.0.113.0/24,::/0",
        &[
            "203.0.113.0/24, ::/0",
            "203.0.113.0/24 ::/0",
            ",203.0.113.0/24,\r\n::/0,",
        ],
    );
    accepts("allow", "192.0.2.9,2001:db8::1", &["192.0.2.9,2001:DB8::1"]);
    accepts(
        "allow",
        "192.0.2.1%eth0.100,0xb",
        &["192.0.2.1%eth0.100,11"],
    );
    let lids = |count| {
        (1..=count)
            .map(|lid| format!("{lid:#x}"))
            .collect::<Vec<_>>()
            .join(",")
    };
    accepts("allow", &lids(32), &[]);

    assert!(refusal("allow", lids(33).as_bytes()).ends_with("...: expected at most 32 addresses"));
    refuses(
        "allow",
        &[",", ", ,"],
        "expected a comma-separated list of addresses",
    );
    refuses(
        "allow",
        &["192.0.2.2,nobody"],
        &format!("nobody: {UNKNOWN_ADDRESS}"),
    );
    refuses(
        "allow",
        &["0x1,192.0.2.0/33"],
        "192.0.2.0/33: expected a subnet, such as 192.0.2.0/24 or 2001:db8::/64",
    );
    refuses(
        "allow",
        &["192.0.2.1/24"],
        "192.0.2.1/24: this could mean one host or its subnet; leave out the /prefix, or write the \
         subnet's first address",
    );
}

#[test]
fn allow_is_refused_when_it_cannot_be_stored() {
    struct NoMemory;

    impl AllowList for NoMemory {
        fn collect(_: impl Iterator<Item = Allowed>) -> Option<Self> {
            None
        }

        fn entries(&self) -> &[Allowed] {
            &[]
        }
    }
    let error = settings::Settings::<NoMemory>::default().set("allow", b"0x1");
    assert_eq!(error.unwrap_err().to_string(), "allow=0x1: out of memory");
}

#[test]
fn a_refused_value_is_made_safe_for_the_log() {
    assert_eq!(
        refusal("mode", b"a\x1b[2J\nb\n"),
        r"mode=a\x1b[2J\nb: expected ping, stream, read, write or channel"
    );
    assert_eq!(
        refusal("peer", b"\xff\0"),
        r"peer=\xff\x00: expected UTF-8 text"
    );
    assert_eq!(
        refusal("connect", &[b'x'; 4096]),
        format!("connect={}...: expected cm or manual", "x".repeat(80))
    );
    refuses("colour", &["red", ""], "no such setting");
}

#[test]
fn settings_that_go_together_are_accepted() {
    for line in [
        "",
        "role=primary peer=0x2",
        "role=primary peer=0x2 mode=channel alt_peer=0xc",
        "role=primary peer=0x2 alt_peer=0xc device=softhca0/1 alt_device=softhca0/2",
        "role=primary connect=manual device=rxe0",
        "role=secondary connect=manual allow=0x1",
        "role=secondary device=softhca0/1 alt_device=softhca0/2",
        "role=loopback allow=192.0.2.1 mode=channel",
        "role=primary peer=0x2 alt_peer=0xc mode=read connections=64",
        "role=loopback mode=channel connections=1",
        "mode=channel connections=2",
    ] {
        assert_eq!(parse(line).unwrap().check(), Ok(()), "{line}");
    }
}

#[test]
fn settings_that_conflict_are_named() {
    let cases: [(&[&str], &str); 9] = [
        (
            &["role=primary connect=manual connections=2", "role=secondary connect=manual connections=2"],
            "connections: must be 1 with connect=manual; local_info describes one QP",
        ),
        (
            &["role=loopback mode=channel connections=2", "role=secondary mode=channel connections=64"],
            "connections: must be 1 with mode=channel, which keeps its messages in order on one QP",
        ),
        (
            &["role=primary", "role=primary alt_peer=0xc", "role=primary allow=0x1"],
            "role=primary needs peer=: the secondary's LID, GID, port GUID or IP address",
        ),
        (
            &["role=secondary peer=192.0.2.2", "role=loopback peer=192.0.2.2", "peer=192.0.2.2"],
            "peer=192.0.2.2: only for role=primary; a secondary limits its peers with allow=",
        ),
        (
            &["role=primary peer=0x2 allow=1,3", "role=primary connect=manual allow=1"],
            "allow=0x1: only for role=secondary; a primary names its peer with peer=",
        ),
        (
            &["role=primary connect=manual mode=channel", "role=secondary connect=manual mode=channel"],
            "connect=manual: only for checks; mode=channel needs the CM to reconnect",
        ),
        (
            &[
                "role=primary connect=manual peer=192.0.2.2",
                "role=primary connect=manual alt_peer=0xc",
                "role=secondary connect=manual alt_device=softhca0/2",
            ],
            "connect=manual: takes no peer, alt_peer or alt_device; the address comes from remote_info",
        ),
        (
            &["role=secondary alt_peer=0xc", "role=loopback alt_peer=0xc"],
            "alt_peer: only for role=primary; a secondary takes the alternate path that it is given",
        ),
        (
            &["role=primary peer=0x2 alt_device=softhca0/2", "role=loopback alt_device=softhca0/2"],
            "alt_device needs alt_peer=: the secondary's address on the alternate path",
        ),
    ];
    for (lines, expected) in cases {
        for line in lines {
            let conflict = parse(line).unwrap().check().expect_err(line);
            assert_eq!(conflict.to_string(), expected, "{line}");
        }
    }
}

#[test]
fn the_sockets_take_two_paths_without_a_role() {
    let check = |line| parse(line).unwrap().check_with_sockets();
    for line in [
        "device=eth0",
        "device=eth0 alt_device=eth1",
        "peer=192.0.2.2 alt_peer=198.51.100.2",
        "peer=192.0.2.2 alt_peer=0xc alt_device=softhca0/2",
    ] {
        assert_eq!(check(line), Ok(()), "{line}");
    }
    for line in [
        "alt_device=eth1",
        "peer=192.0.2.2",
        "alt_peer=198.51.100.2",
        "peer=0x2 alt_peer=0xc",
    ] {
        assert_eq!(check(line), Err(settings::Conflict::SocketsNeedPair));
    }
    let without_peer = Err(settings::Conflict::PrimaryNeedsPeer);
    assert_eq!(check("role=primary"), without_peer);
}

#[test]
fn the_sockets_keep_connections() {
    let settings = parse("connections=4").unwrap();
    assert_eq!(
        settings.into_sockets(settings::Role::Primary).connections,
        4
    );
}

#[test]
fn a_key_is_one_printable_word() {
    accepts("key", "tandem:cluster", &[" tandem:cluster\n"]);
    for name in ["Tandem:A", "a/b,c=d", "clé", &"k".repeat(127)] {
        accepts("key", name, &[]);
    }
    assert_eq!(parse("key=a key=").unwrap().key, None);
    for name in [
        "a b",
        "a\nb",
        "a\0",
        "\x1b[m",
        &"k".repeat(128),
        &"é".repeat(64),
    ] {
        let message = refusal("key", name.as_bytes());
        assert!(
            message.contains("expected a key's description"),
            "{message}"
        );
        assert!(!message.contains(char::is_control), "{message}");
    }
}
