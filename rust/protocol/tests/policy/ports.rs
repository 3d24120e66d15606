// SPDX-License-Identifier: GPL-2.0

//! Which local ports a primary tries for an address.

use rdma_address::Address;
use tandem_protocol::policy::ports::{select, NoPort, Node};

/// A port is a string of words: a name that starts with `ib` or `roce`; `leads` if the peer may be
/// behind it; and `down` or `init` if it is not active. The field is the IP route's netdev.
struct Words(Option<&'static str>);

impl Node for Words {
    type Port = &'static str;
    type Cause = &'static str;
    type Netdev = &'static str;

    const NO_SUBNET_MANAGER: &'static str = "init";

    fn is_infiniband(&self, port: &&str) -> bool {
        port.starts_with("ib")
    }

    fn obstacle(&self, port: &&str) -> Option<&'static str> {
        ["down", "init"].into_iter().find(|it| port.contains(it))
    }

    fn leads_to(&self, port: &&str, _: Address) -> bool {
        port.contains("leads")
    }

    fn netdev_towards(&self, _: Address) -> Option<&'static str> {
        self.0
    }
}

fn choice(node: Words, ports: &'static str, peer: &str, is_named: bool) -> String {
    let names = |ports: &[&str]| {
        let names: Vec<_> = ports.iter().flat_map(|it| it.split(' ').next()).collect();
        names.join(" ")
    };
    let mut ports: Vec<_> = ports.split(", ").collect();
    match select(&node, &mut ports, peer.parse().unwrap(), is_named) {
        Ok(ports) => names(ports),
        Err(NoPort::Inactive(it)) => format!("{}: {}", it.cause, names(&[it.port])),
        Err(NoPort::Ambiguous(ports)) => format!("ambiguous: {}", names(ports)),
        Err(NoPort::NeedsInfiniBand(ports)) => format!("not InfiniBand: {}", names(ports)),
        Err(NoPort::RoutedElsewhere(ports, netdev)) => format!("via {netdev}: {}", names(ports)),
        Err(NoPort::Unrouted(ports)) => format!("unrouted: {}", names(ports)),
    }
}

const GUID: &str = "0x5254000000020001";
const LID: &str = "0x26";

#[test]
fn unique_addresses_are_tried_from_each_port_and_others_are_ambiguous() {
    for (ports, peer, expected) in [
        (
            "roce0, ib0 leads, ib1 leads down, ib2 leads",
            GUID,
            "ib0 ib2",
        ),
        (
            "roce0 leads, ib0 leads, ib1, ib2 leads",
            "fe80::2",
            "ib0 ib2",
        ),
        ("ib0 leads, ib1 leads", LID, "ambiguous: ib0 ib1"),
        ("ib0 leads down, ib1 leads", LID, "ib1"),
        (
            "roce0 leads, roce1 leads",
            "fe80::2",
            "ambiguous: roce0 roce1",
        ),
        ("ib0, roce0, roce1 leads", "192.0.2.2", "roce1"),
        ("roce0, roce1", LID, "not InfiniBand: roce0 roce1"),
    ] {
        assert_eq!(choice(Words(None), ports, peer, false), expected, "{ports}");
    }
}

#[test]
fn of_inactive_ports_one_with_a_link_is_reported() {
    for (ports, expected) in [
        ("ib0, ib1 leads down, ib2 leads down", "down: ib1"),
        (
            "ib0 leads down, ib1 leads init, ib2 leads down",
            "init: ib1",
        ),
        ("roce0 leads, ib0 leads down", "down: ib0"),
    ] {
        assert_eq!(choice(Words(None), ports, "fe80::2", false), expected);
    }
}

#[test]
fn without_a_route_only_a_single_port_is_tried() {
    for (route, ports, peer, is_named, expected) in [
        (None, "roce0 down, roce1", "192.0.2.2", false, "roce1"),
        (
            None,
            "roce0, roce1",
            "192.0.2.2",
            false,
            "unrouted: roce0 roce1",
        ),
        (None, "roce0 down", "192.0.2.2", false, "down: roce0"),
        (Some("eth9"), "ib0", "192.0.2.2", false, "via eth9: ib0"),
        (
            Some("eth9"),
            "roce0",
            "2001:db8::2",
            false,
            "via eth9: roce0",
        ),
        (Some("eth9"), "roce0", "192.0.2.2", true, "roce0"),
        // A default route matches a GID too.
        (Some("eth9"), "ib0", "fec0::2", false, "ib0"),
    ] {
        assert_eq!(
            choice(Words(route), ports, peer, is_named),
            expected,
            "{ports}, {peer}"
        );
    }
}
