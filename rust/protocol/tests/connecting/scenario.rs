// SPDX-License-Identifier: GPL-2.0

//! Everything that a run starts from: the fabric, its faults and both ends' settings.

use crate::{
    common::{Dice, Seed},
    fabric::{between, Fabric, Fault, Ms, Port},
};
use rdma_address::Address;
use tandem_protocol::policy::admission::AllowEntry;

/// The end of a fault that stays.
const NEVER: Ms = Ms::MAX;

#[derive(Debug)]
pub struct Scenario {
    pub fabric: Fabric,
    /// `peer` and `device`, and then `alt_peer` and `alt_device` if they are set.
    pub routes: Vec<(Address, Option<usize>)>,
    pub is_channel: bool,
    /// The primary's `connect_timeout_ms`.
    pub connect_timeout: Option<Ms>,
    /// The secondary's `connect_timeout_ms`.
    pub secondary_timeout: Option<Ms>,
    /// The primary's and the secondary's.
    pub peer_timeout_ms: [u32; 2],
    pub allow: Vec<AllowEntry<'static>>,
    /// Other primaries that `allow` covers.
    pub welcome: Vec<Port>,
    /// Other primaries that `allow` does not cover, unless it is empty.
    pub unwelcome: Vec<Port>,
}

impl Scenario {
    /// A channel without timeouts, to a secondary that allows all.
    pub fn new(fabric: Fabric, routes: Vec<(Address, Option<usize>)>) -> Self {
        Self {
            fabric,
            routes,
            is_channel: true,
            connect_timeout: None,
            secondary_timeout: None,
            peer_timeout_ms: [5000; 2],
            allow: Vec::new(),
            welcome: vec![Port::roce(0, 8, 1), Port::roce(0, 8, 127)],
            unwelcome: vec![Port::roce(0, 8, 128), Port::infiniband(0, 0, 1, 0x300, 99)],
        }
    }

    /// Valid settings on a random fabric, with up to 12 faults that end.
    ///
    /// If there are two routes, one of them may also break for good.
    pub fn random(dice: &mut Seed) -> Self {
        let fabric = Fabric::random(dice);
        let ports = fabric.local.len();
        let mut used = vec![dice.roll(ports)];
        if ports > 1 && dice.roll(4) != 0 {
            used.push((used[0] + 1 + dice.roll(ports - 1)) % ports);
        }
        let peers: Vec<_> = (used.iter().map(|&it| fabric.remote[it].any_address(dice))).collect();
        // A LID is ambiguous without `device`.
        let is_named = dice.roll(4) == 0 || peers.iter().any(|it| matches!(it, Address::Lid(_)));
        let devices = used.iter().map(|&port| is_named.then_some(port));

        let mut scenario = Self::new(fabric, peers.into_iter().zip(devices).collect());
        scenario.is_channel = dice.roll(4) != 0;
        scenario.secondary_timeout = (dice.roll(3) == 0).then(|| between(dice, 1000..20_000));
        scenario.peer_timeout_ms = [(); 2].map(|()| between(dice, 500..5000) as u32);
        if dice.roll(3) != 0 {
            scenario.restrict(dice);
        }
        for _ in 0..dice.roll(13) {
            let start = between(dice, 0..20_000).saturating_sub(2000);
            let longest = [100, 3000, 20_000][dice.roll(3)];
            let span = start..start + between(dice, 1..longest);
            (scenario.fabric.faults).push((Fault::random(dice, ports), span));
        }
        if used.len() == 2 && dice.roll(2) == 0 {
            let port = used[dice.roll(2)];
            let fault = match dice.roll(3) {
                // A check does not fail over once it has connected.
                0 if scenario.is_channel => Fault::LargePacketsLost(port),
                1 => Fault::LocalLinkDown(port),
                _ => Fault::RemoteLinkDown(port),
            };
            let start = between(dice, 0..20_000).saturating_sub(5000);
            scenario.fabric.faults.push((fault, start..NEVER));
        }
        scenario
    }

    /// Sets `allow` to the primary's ports and the welcome others.
    fn restrict(&mut self, dice: &mut Seed) {
        const ZONES: [&str; 4] = ["0", "1", "2", "3"];
        self.allow = vec![AllowEntry::Subnet("10.0.8.0/25".parse().unwrap())];
        for port in &self.fabric.local {
            let zone = (dice.roll(2) == 0).then_some(ZONES[port.network]);
            (self.allow).push(AllowEntry::Peer(port.any_address(dice), zone));
        }
        // The same address is allowed on one network, but not on another.
        let twin = Port::roce(0, 9, 1);
        (self.allow).push(AllowEntry::Peer(Address::Gid(twin.gid), Some("9")));
        self.welcome.push(twin);
        self.unwelcome.push(Port { network: 7, ..twin });
    }

    /// When the last fault starts or ends.
    pub fn last_change(&self) -> Ms {
        let faults = self.fabric.faults.iter();
        let times = faults.flat_map(|(_, span)| [span.start, span.end]);
        times.filter(|&time| time != NEVER).max().unwrap_or(0)
    }
}
