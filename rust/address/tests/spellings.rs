// SPDX-License-Identifier: GPL-2.0

//! Every way to write an address gives the right value or the right error.

use proptest::{
    prelude::*,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};
use rdma_address::{Address, Gid, Guid, Lid, PKey, ParseError};
use std::net::Ipv6Addr;

fn parse(text: &str) -> Result<Address, ParseError> {
    text.parse()
}

fn for_all<S: Strategy>(values: S, check: impl Fn(S::Value)) {
    let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut runner = TestRunner::new_with_rng(Config::with_cases(5000), rng);
    let outcome = runner.run(&values, |value| {
        check(value);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn spellings_of_one_address_agree() {
    let guid = Guid(0x0005_ad00_0003_0655);
    let ipv4 = Gid([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 2]);
    let cases: [(Address, &[&str]); 4] = [
        (
            Address::Lid(Lid::new(38).unwrap()),
            &["38", "0x26", "0X0026", " 38\r\n", "038"],
        ),
        (
            Address::Guid(guid),
            &[
                "0x0005ad0000030655",
                "0x5ad0000030655",
                "0005AD0000030655",
                "0005:ad00:0003:0655\n",
                "00:05:ad:00:00:03:06:55",
            ],
        ),
        (
            Address::Gid(Gid::new(0xfe80 << 48, guid)),
            &[
                "fe80:0000:0000:0000:0005:ad00:0003:0655",
                "FE80::5:AD00:3:655",
                "[fe80::5:ad00:3:655]",
                "0xfe800000000000000005ad0000030655",
            ],
        ),
        (
            Address::Gid(ipv4),
            &[
                "192.0.2.2",
                "::ffff:192.0.2.2",
                "0000:0000:0000:0000:0000:ffff:c000:0202\n",
            ],
        ),
    ];
    for (address, spellings) in cases {
        for text in spellings {
            assert_eq!(parse(text), Ok(address), "{text:?}");
        }
    }
}

#[test]
fn each_mistake_gets_its_own_complaint() {
    let cases: [(ParseError, &[&str]); 6] = [
        (
            ParseError::Lid,
            &["0", "0x0", "0xc000", "0xffff", "65536", "0x10000"],
        ),
        (ParseError::Ipv4, &["192.0.2.256", "192.0.2", "192.0.02.1"]),
        (
            ParseError::Groups,
            &["fe80:0:0:0:5:ad00:3", "5:ad00:3:655", "fe80:::1"],
        ),
        (
            ParseError::Suffix,
            &["192.0.2.2/24", "192.0.2.2:7470", "fe80::1%eth0", "[::1]:1"],
        ),
        (
            ParseError::NotUnicast,
            &[
                "::",
                "0.0.0.0",
                "ff12::1",
                "::ffff:224.0.0.1",
                "0x0000000000000000",
            ],
        ),
        (
            ParseError::Unknown,
            &["", "node2", "node2.example", "-1", "+1", "0x", "0x+1"],
        ),
    ];
    for (error, mistakes) in cases {
        for text in mistakes {
            assert_eq!(parse(text), Err(error), "{text:?}");
        }
    }
}

#[test]
fn partition_keys() {
    for text in ["0xffff", "65535", "FFFF\n"] {
        assert_eq!(text.parse(), Ok(PKey::DEFAULT), "{text:?}");
    }
    for text in ["0", "0x8000", "0x10000", "", "default"] {
        assert_eq!(text.parse::<PKey>(), Err(ParseError::PKey), "{text:?}");
    }
}

#[test]
fn what_is_printed_reads_back() {
    for_all(
        (1..0xc000u16, 1..u64::MAX, 1 << 64..0xffu128 << 120),
        |(lid, guid, gid)| {
            let (lid, guid, gid) = (Lid::new(lid).unwrap(), Guid(guid), Gid(gid.to_be_bytes()));
            assert_eq!(parse(&lid.to_string()), Ok(Address::Lid(lid)));
            assert_eq!(parse(&guid.to_string()), Ok(Address::Guid(guid)));
            assert_eq!(
                parse(&Ipv6Addr::from(gid.0).to_string()),
                Ok(Address::Gid(gid))
            );
            assert_eq!(Gid::new(gid.subnet_prefix(), gid.guid()), gid);
        },
    );
}

#[test]
fn surrounding_space_never_matters() {
    for_all("[0-9a-fxX:.%/+é\\[\\]]{0,40}", |text| {
        assert_eq!(parse(&format!("\t{text} \r\n")), parse(&text));
    });
}

#[test]
fn a_gid_of_two_digit_groups_is_not_printed_as_a_guid() {
    let gid: Address = "22:22:44:44:22:44:44:010".parse().unwrap();
    assert_eq!(gid.to_string(), "0022:22:44:44:22:44:44:10");
    assert_eq!(gid.to_string().parse(), Ok(gid));
}
