// SPDX-License-Identifier: GPL-2.0

//! Which requests a secondary takes, and which reason it gives for a refusal.

use crate::common::hello;
use rdma_address::{Address, Gid, PKey};
use tandem_protocol::{
    policy::admission::{admit, is_allowed, may_answer, may_queue, AllowEntry, RequestPath},
    wire::{
        hello::{Hello, Mode},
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
        admit(stranger, other, false, 256, &path, &junk),
        Err(Reason::NotAllowed.into())
    );
    assert_eq!(
        admit([], other, false, 256, &path, &junk),
        Err(Reason::WrongPort.into())
    );
    path.is_on_wrong_port = false;
    let wrong_partition = Refusal::new(Reason::WrongPartition, 0x8001);
    assert_eq!(
        admit([], other, false, 256, &path, &junk),
        Err(wrong_partition)
    );
    assert_eq!(
        admit([], limited, false, 256, &path, &junk),
        Err(Reason::NotTandem.into())
    );
    assert_eq!(
        admit([], None, false, 256, &path, &read),
        Err(Reason::NoRegions.into())
    );
    path.lacks_fast_registration = false;
    assert_eq!(
        admit([], None, false, 256, &path, &read),
        Err(Refusal::new(Reason::Full, 256))
    );
    assert_eq!(
        admit([], None, false, 255, &path, &read),
        Ok(hello(Mode::Read))
    );
}

#[test]
fn only_one_sided_checks_need_fast_registration_and_only_checks_are_limited() {
    let path = Path {
        lacks_fast_registration: true,
        ..Path::default()
    };
    let admitted = |checks| -> Vec<Mode> {
        let is_admitted =
            |&mode: &Mode| admit([], None, false, checks, &path, &hello(mode).encode()).is_ok();
        Mode::ALL.iter().copied().filter(is_admitted).collect()
    };
    assert_eq!(admitted(0), [Mode::Ping, Mode::Stream, Mode::Channel]);
    assert_eq!(admitted(256), [Mode::Channel]);
}

#[test]
fn a_key_at_only_one_end_is_refused_for_good_in_every_mode() {
    for &mode in Mode::ALL {
        for (primary, secondary, expected) in [
            (false, false, Ok(())),
            (true, true, Ok(())),
            (false, true, Err(Reason::PrimaryHasNoKey)),
            (true, false, Err(Reason::SecondaryHasNoKey)),
        ] {
            let request = Hello {
                has_key: primary,
                ..hello(mode)
            };
            let answer = admit([], None, secondary, 0, &Path::default(), &request.encode());
            assert_eq!(answer, expected.map(|()| request).map_err(Refusal::from));
            assert!(expected
                .err()
                .is_none_or(|it| it.is_about_keys() && !it.is_temporary()));
        }
    }
}

#[test]
fn a_request_for_the_old_channel_is_told_to_upgrade() {
    let mut request = hello(Mode::Channel).encode();
    request[6] = 3;
    for has_key in [false, true] {
        let refusal = admit([], None, has_key, 0, &Path::default(), &request).unwrap_err();
        assert!(!refusal.reason.is_temporary());
        assert_eq!(
            Refusal::decode(&refusal.encode()).unwrap().to_string(),
            "protocol version 1 was offered, but version 2 is needed; upgrade the older end"
        );
    }
}

#[test]
fn requests_wait_in_a_bounded_queue_while_a_dropped_qp_exists() {
    assert!(may_queue(256) && !may_queue(257));
    assert!(may_answer(3, 3) && !may_answer(4, 3));
}
