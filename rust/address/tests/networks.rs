// SPDX-License-Identifier: GPL-2.0

//! Subnets, and addresses that name their interface.

use rdma_address::{split_zone, Gid, ParseError, Subnet};
use std::net::IpAddr;

fn has(subnet: &str, address: &str) -> bool {
    let address: IpAddr = address.parse().unwrap();
    subnet
        .parse::<Subnet>()
        .unwrap()
        .contains(Gid::from(address))
}

#[test]
fn a_subnet_has_exactly_its_addresses() {
    for (subnet, inside, outside) in [
        ("192.0.2.0/24", "192.0.2.255", "192.0.3.0"),
        ("192.0.2.128/25", "192.0.2.128", "192.0.2.127"),
        ("192.0.2.7/32", "192.0.2.7", "192.0.2.6"),
        ("0.0.0.0/0", "203.0.113.1", "::1"),
        ("::/0", "2001:db8::1", "192.0.2.1"),
        ("::ffff:192.0.2.0/120", "192.0.2.9", "192.0.3.9"),
        (" FE80::/64\n", "fe80::5254:0:1:1", "fe80:0:0:1::1"),
    ] {
        assert!(has(subnet, inside) && !has(subnet, outside), "{subnet}");
    }
}

#[test]
fn a_subnet_shows_as_it_is_read() {
    for text in ["192.0.2.0/24", "0.0.0.0/0", "2001:db8::/32", "::/0"] {
        assert_eq!(text.parse::<Subnet>().unwrap().to_string(), text);
    }
}

#[test]
fn what_is_no_subnet_is_refused() {
    for text in [
        "192.0.2.0",
        "192.0.2.0/",
        "192.0.2.0/33",
        "::/129",
        "0x2/8",
        "192.0.2/24",
    ] {
        assert_eq!(text.parse::<Subnet>(), Err(ParseError::Subnet), "{text}");
    }
    for text in ["192.0.2.1/24", "2001:db8::1/64", "::ffff:0.0.0.0/95"] {
        assert_eq!(text.parse::<Subnet>(), Err(ParseError::HostBits), "{text}");
    }
}

#[test]
fn a_zone_is_split_off() {
    assert_eq!(
        split_zone("fe80::1%eth0.100\n"),
        ("fe80::1", Some("eth0.100"))
    );
    assert_eq!(split_zone("[fe80::1%3]"), ("fe80::1", Some("3")));
    assert_eq!(split_zone("192.0.2.1"), ("192.0.2.1", None));
}
