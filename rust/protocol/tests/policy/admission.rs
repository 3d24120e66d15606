// SPDX-License-Identifier: GPL-2.0

//! Which requests a secondary takes, and which reason it gives for a refusal.

use crate::common::hello;
use rdma_address::{Address, Gid, PKey};
use tandem_protocol::{
    policy::admission::{admit, is_allowed, may_answer, may_queue, AllowEntry, RequestPath},
    wire::{
        hello::Mode,
        refusal::{Reason, Refusal},
    },
};

/// A path from 192.0.2.1 over eth0.
#[derive(Default)]
struct Path {
    is_on_wrong_port: bool,
    lacks_fast_registration: bool,
}

impl RequestPath for Path {
    fn peer_gid(&self) -> Gid {
        std::net::IpAddr::from([192, 0, 2, 1]).into()
    }

    fn is_from(&self, address: Address) -> bool {
        address == Address::Gid(self.peer_gid())
    }

    fn is_on_netdev(&self, netdev: &str) -> bool {
        netdev == "eth0"
    }

    fn is_on_served_port(&self) -> bool {
        !self.is_on_wrong_port
    }

    fn pkey(&self) -> PKey {
        PKey::DEFAULT
    }

    fn has_fast_registration(&self) -> bool {
        !self.lacks_fast_registration
    }
}

fn peer<'a>(address: &str, zone: Option<&'a str>) -> AllowEntry<'a> {
    AllowEntry::Peer(address.parse().unwrap(), zone)
}

#[test]
fn any_entry_of_allow_suffices_and_an_empty_list_allows_all() {
    let subnet = |text: &str| AllowEntry::Subnet(text.parse().unwrap());
    for (allow, expected) in [
        (vec![], true),
        (vec![peer("192.0.2.1", None)], true),
        (vec![peer("192.0.2.2", None)], false),
        (vec![peer("192.0.2.1", Some("eth0"))], true),
        (vec![peer("192.0.2.1", Some("eth1"))], false),
        (vec![peer("192.0.2.2", Some("eth0"))], false),
        (vec![subnet("192.0.2.2/31"), subnet("::/0")], false),
        (vec![subnet("192.0.2.2/31"), subnet("192.0.2.0/31")], true),
    ] {
        assert_eq!(
            is_allowed(allow.clone(), &Path::default()),
            expected,
            "{allow:?}"
        );
    }
}

#[test]
fn the_first_objection_is_the_reason() {
    let (read, junk) = (hello(Mode::Read).encode(), [0; 4]);
    let (stranger, other, limited) = (
        [peer("192.0.2.2", None)],
        PKey::new(0x8001),
        PKey::new(0x7fff),
    );
    let mut path = Path {
        is_on_wrong_port: true,
        lacks_fast_registration: true,
    };
    assert_eq!(
        admit(stranger, other, 256, &path, &junk),
        Err(Reason::NotAllowed.into())
    );
    assert_eq!(
        admit([], other, 256, &path, &junk),
        Err(Reason::WrongPort.into())
    );
    path.is_on_wrong_port = false;
    let wrong_partition = Refusal::new(Reason::WrongPartition, 0x8001);
    assert_eq!(admit([], other, 256, &path, &junk), Err(wrong_partition));
    assert_eq!(
        admit([], limited, 256, &path, &junk),
        Err(Reason::NotTandem.into())
    );
    assert_eq!(
        admit([], None, 256, &path, &read),
        Err(Reason::NoRegions.into())
    );
    path.lacks_fast_registration = false;
    assert_eq!(
        admit([], None, 256, &path, &read),
        Err(Refusal::new(Reason::Full, 256))
    );
    assert_eq!(admit([], None, 255, &path, &read), Ok(hello(Mode::Read)));
}

#[test]
fn only_one_sided_checks_need_fast_registration_and_only_checks_are_limited() {
    let path = Path {
        lacks_fast_registration: true,
        ..Path::default()
    };
    let admitted = |checks| -> Vec<Mode> {
        let is_admitted =
            |&mode: &Mode| admit([], None, checks, &path, &hello(mode).encode()).is_ok();
        Mode::ALL.iter().copied().filter(is_admitted).collect()
    };
    assert_eq!(admitted(0), [Mode::Ping, Mode::Stream, Mode::Channel]);
    assert_eq!(admitted(256), [Mode::Channel]);
}

#[test]
fn requests_wait_in_a_bounded_queue_while_a_dropped_qp_exists() {
    assert!(may_queue(256) && !may_queue(257));
    assert!(may_answer(3, 3) && !may_answer(4, 3));
}
