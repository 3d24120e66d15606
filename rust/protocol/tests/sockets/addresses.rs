// SPDX-License-Identifier: GPL-2.0

//! The rules for ports, and an address as a channel's name.

use std::net::{IpAddr, Ipv6Addr};
use tandem_protocol::{
    socket::{address_of, name_of, Claim},
    wire::hello::Name,
};

fn address(text: &str) -> Ipv6Addr {
    match text.parse().unwrap() {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// An address, and a word for each option.
fn claim(text: &str) -> Claim {
    let words: Vec<_> = text.split(' ').collect();
    let number = |key| {
        words
            .iter()
            .find_map(|it| it.strip_prefix(key)?.parse().ok())
    };
    Claim {
        address: address(words[0]),
        is_ipv6_only: words.contains(&"v6only"),
        interface: number("if=").unwrap_or(0),
        reuses_address: words.contains(&"reuse"),
        shares_with: number("uid="),
        is_listening: words.contains(&"listen"),
    }
}

#[test]
fn sockets_conflict_where_their_addresses_and_interfaces_overlap() {
    for (a, b, conflicts) in [
        ("192.0.2.1", "192.0.2.1", true),
        ("192.0.2.1", "192.0.2.2", false),
        ("0.0.0.0", "192.0.2.1", true),
        ("0.0.0.0", "2001:db8::1", false),
        ("::", "0.0.0.0", true),
        ("::", "192.0.2.1", true),
        (":: v6only", "0.0.0.0", false),
        (":: v6only", "192.0.2.1", false),
        (":: v6only", "2001:db8::1", true),
        (":: v6only", "::", true),
        (":: if=1", ":: if=2", false),
        (":: if=1", ":: if=1", true),
        (":: if=1", "::", true),
        (":: reuse", ":: reuse", false),
        (":: reuse", "::", true),
        (":: reuse listen", ":: reuse listen", true),
        (":: uid=0 listen", ":: uid=0 listen", false),
        (":: uid=0", ":: uid=1", true),
        (":: uid=0", "::", true),
    ] {
        assert_eq!(claim(a).conflicts_with(&claim(b)), conflicts, "{a}, {b}");
        assert_eq!(claim(b).conflicts_with(&claim(a)), conflicts, "{b}, {a}");
    }
    let (bound, listener) = (claim(":: reuse"), claim(":: reuse listen"));
    assert!(bound.conflicts_with(&listener) && !listener.conflicts_with(&bound));
    assert_eq!(claim(":: if=1 reuse uid=0").exclusive(), claim(":: if=1"));
}

#[test]
fn the_closest_listener_gets_a_request() {
    let rank = |text: &str| claim(text).rank(address("192.0.2.1"), 1);
    let rising = [
        "::",
        "0.0.0.0",
        ":: if=1",
        "0.0.0.0 if=1",
        "192.0.2.1",
        "192.0.2.1 if=1",
    ];
    let ranks = rising.map(|it| rank(&format!("{it} listen")).unwrap());
    assert!(ranks.is_sorted_by(|a, b| a < b), "{ranks:?}");
    for other in [
        "192.0.2.1",
        "192.0.2.2 listen",
        ":: v6only listen",
        ":: if=2 listen",
    ] {
        assert_eq!(rank(other), None, "{other}");
    }
    assert_eq!(claim("0.0.0.0 listen").rank(address("::1"), 1), None);
}

#[test]
fn an_address_has_exactly_one_name() {
    let name = name_of(address("192.0.2.1"));
    assert_eq!(name.as_str(), "00000000000000000000ffffc0000201");
    for bits in [0, 1, 0x0123_4567_89ab_cdef << 60, u128::MAX] {
        assert_eq!(address_of(&name_of(bits.into())), Some(bits.into()));
    }
    for other in [
        "tandem0",
        "1",
        &name.as_str()[1..],
        &name.as_str().to_uppercase(),
    ] {
        assert_eq!(address_of(&Name::new(other.as_bytes()).unwrap()), None);
    }
}
