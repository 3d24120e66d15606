// SPDX-License-Identifier: GPL-2.0

//! Which local ports a primary tries for one of its peer's addresses.

use rdma_address::Address;

/// What the choice needs to know about the node.
pub trait Node {
    /// A local port.
    type Port;
    /// Why a port cannot carry traffic.
    type Cause: Copy + PartialEq;
    /// A network interface.
    type Netdev;

    /// The port has a link, but no subnet manager has configured it.
    const NO_SUBNET_MANAGER: Self::Cause;

    /// Whether `port` is InfiniBand, and not RoCE.
    fn is_infiniband(&self, port: &Self::Port) -> bool;

    /// Why `port` is not active, if it is not.
    fn obstacle(&self, port: &Self::Port) -> Option<Self::Cause>;

    /// Whether `peer` may be behind `port`, judging by its kind, its subnet prefix or its IP route.
    fn leads_to(&self, port: &Self::Port, peer: Address) -> bool;

    /// The netdev through which the routing table sends to `peer`.
    fn netdev_towards(&self, peer: Address) -> Option<Self::Netdev>;
}

/// No port is active.
pub struct Inactive<'a, N: Node> {
    /// The port that the user most likely meant.
    pub port: &'a N::Port,
    /// Why that port is not active.
    pub cause: N::Cause,
}

/// Why there is no port to try. A slice holds the ports that were still in question.
pub enum NoPort<'a, N: Node> {
    /// No port is active.
    Inactive(Inactive<'a, N>),
    /// The address could name a different peer behind each port.
    Ambiguous(&'a [N::Port]),
    /// The address is a LID or a GUID, but the ports are RoCE.
    NeedsInfiniBand(&'a [N::Port]),
    /// The IP route leaves through this netdev, which belongs to none of the ports.
    RoutedElsewhere(&'a [N::Port], N::Netdev),
    /// No route goes through any of several ports.
    Unrouted(&'a [N::Port]),
}

/// Moves the items that pass `test` to the front, in order, and returns how many they are.
fn move_to_front<T>(items: &mut [T], mut test: impl FnMut(&T) -> bool) -> usize {
    let mut passed = 0;
    for index in 0..items.len() {
        if test(&items[index]) {
            items.swap(passed, index);
            passed += 1;
        }
    }
    passed
}

/// Moves the active ports to the front, and returns them. Fails if all are inactive.
pub fn active<'a, N: Node>(
    node: &N,
    ports: &'a mut [N::Port],
) -> Result<&'a [N::Port], Inactive<'a, N>> {
    let (mut likeliest, mut index) = (None, 0);
    let count = move_to_front(ports, |port| {
        let obstacle = node.obstacle(port);
        // A port with a link is more likely to be the intended one.
        if likeliest.is_none() || obstacle == Some(N::NO_SUBNET_MANAGER) {
            likeliest = obstacle.map(|cause| (index, cause));
        }
        index += 1;
        obstacle.is_none()
    });
    match likeliest {
        Some((index, cause)) if count == 0 => Err(Inactive {
            port: &ports[index],
            cause,
        }),
        _ => Ok(&ports[..count]),
    }
}

/// Returns the ports from which to try `peer`, in their original order. It reorders `ports`.
///
/// `is_named` says that the user has named the ports, so an IP route that leaves elsewhere does not
/// rule them out.
pub fn select<'a, N: Node>(
    node: &N,
    ports: &'a mut [N::Port],
    peer: Address,
    is_named: bool,
) -> Result<&'a [N::Port], NoPort<'a, N>> {
    let leading = move_to_front(ports, |port| node.leads_to(port, peer));
    if leading == 0 {
        return select_unrouted(node, ports, peer, is_named);
    }
    // A link-local IPv6 address and a GID with the default prefix look alike. InfiniBand wins.
    let infiniband = move_to_front(&mut ports[..leading], |port| node.is_infiniband(port));
    let count = if infiniband == 0 { leading } else { infiniband };
    let ports = active(node, &mut ports[..count]).map_err(NoPort::Inactive)?;
    // GIDs and GUIDs are unique, so each subnet can be asked in turn. The same LID or link-local
    // address can belong to a different node in each network.
    if ports.len() > 1 && (matches!(peer, Address::Lid(_)) || infiniband == 0) {
        return Err(NoPort::Ambiguous(ports));
    }
    Ok(ports)
}

/// None of `ports` leads to `peer`. Returns a port to try anyway, or says what is wrong.
fn select_unrouted<'a, N: Node>(
    node: &N,
    ports: &'a mut [N::Port],
    peer: Address,
    is_named: bool,
) -> Result<&'a [N::Port], NoPort<'a, N>> {
    let Address::Gid(gid) = peer else {
        return Err(NoPort::NeedsInfiniBand(ports));
    };
    let ports = active(node, ports).map_err(NoPort::Inactive)?;
    let is_ip = gid.ip().is_ipv4() || !ports.iter().any(|port| node.is_infiniband(port));
    match node.netdev_towards(peer).filter(|_| is_ip && !is_named) {
        Some(netdev) => Err(NoPort::RoutedElsewhere(ports, netdev)),
        None if ports.len() > 1 => Err(NoPort::Unrouted(ports)),
        // Path resolution will say what is wrong.
        None => Ok(ports),
    }
}
