// SPDX-License-Identifier: GPL-2.0

//! Errors that say which step failed, why, and what to try.

use super::{CompletionStatus, Event, Mtu, RejectReason, ServiceId};
use core::net::{IpAddr, SocketAddr};
use kernel::{alloc::AllocError, error::code::*};
use rdma_address::{Address, Gid, PKey};
use rdma_support::compat::errno::{
    EADDRINUSE, EADDRNOTAVAIL, ECONNABORTED, ECONNREFUSED, ECONNRESET, EDEADLK, EHOSTUNREACH,
    ENETDOWN, EPROTO,
};

/// The result of a call into this crate.
pub type Result<T = ()> = core::result::Result<T, Error>;

/// A string that is stored in `rust_rdma.ko`. Create it with `phrase!`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Phrase(pub(crate) &'static &'static str);

impl core::fmt::Debug for Phrase {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.0.fmt(f)
    }
}

/// A failed call: the step that failed, and its [`Cause`].
///
/// It displays as one line that says what to try, and `?` converts it to a
/// [`kernel::error::Error`].
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use rdma::{Address, Cause, Path, PathOptions, Port};
///
/// /// Returns `None` if it is worth trying again later.
/// fn try_resolve(port: &Port, peer: Address) -> Result<Option<Path>> {
///     match Path::resolve(port, peer, PathOptions::default()) {
///         Ok(path) => Ok(Some(path)),
///         Err(error) if error.cause() == Cause::LinkDown => Ok(None),
///         Err(error) => {
///             pr_err!("{}\n", error);
///             Err(error.into())
///         }
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Error {
    step: Phrase,
    cause: Cause,
}

/// A refused request: the reason, and what was not posted.
pub struct Refused<T>(pub Error, pub T);

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.0
    }
}

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Cause {
    /// The device was removed, or its client unregistered.
    Revoked,
    /// The call is not allowed in the caller's context. Either it would sleep in atomic context, or
    /// it would take the lock of a queue pair or region in a queue pair's handler or with
    /// interrupts off.
    AtomicContext,
    /// The core or the driver failed with this errno and no further detail, or memory ran out.
    Errno(kernel::error::Error),
    /// A size or count is out of range.
    Limit {
        /// What was counted.
        what: &'static str,
        /// The value given.
        asked: usize,
        /// The lowest allowed.
        min: usize,
        /// The highest allowed.
        max: usize,
    },
    /// The arguments do not fit each other or the adapter: for example, they belong to different
    /// protection domains. The text says what is wrong.
    Mismatch(&'static str),
    /// The port has no link.
    LinkDown,
    /// The port has a link, but no subnet manager serves it.
    NoSubnetManager,
    /// The port is not a member of this partition.
    MissingPKey(PKey),
    /// The port has no source address from which to reach this peer.
    NoSourceAddress(Address),
    /// Neither the routing table nor the subnet administrator has a path to this peer.
    NoPath(Address),
    /// The subnet administrator has no path to this peer in the requested partition.
    Partition {
        /// The peer's address.
        peer: Address,
        /// The port's own P_Key for that partition. If its top bit is clear, the port is a limited
        /// member.
        pkey: PKey,
        /// Another partition that does have a path to the peer, if there is one.
        usable: Option<PKey>,
    },
    /// The subnet administrator, or `ibacm` in its place, gave a path record that cannot be used. The
    /// text says why.
    BadPathRecord(&'static str),
    /// The route's MTU has dropped to this value, which is below the path's MTU.
    RouteMtu(Mtu),
    /// ARP or neighbour discovery for this peer got no answer.
    NoNeighbour(Address),
    /// The port no longer has this GID, which is the path's source address.
    StalePath(Gid),
    /// The service already has a listener on this device.
    ServiceInUse(ServiceId),
    /// The port cannot send connection manager messages along the path.
    CmUnavailable,
    /// Soft-RoCE has permanently stopped QP1, which carries the connection manager's messages.
    Qp1Failed,
    /// A connection manager message got no answer.
    NoAnswer,
    /// The peer sent a REJ.
    Rejected(RejectReason),
    /// The peer rejected the path's MTU, and supports only this smaller MTU. Resolve the path again
    /// with [`crate::PathOptions::max_mtu`].
    PeerMtu(Mtu),
    /// Our handler refused the peer's REP.
    Refused,
    /// The peer gave up before the handshake was over.
    Withdrawn,
    /// One end closed the connection.
    Disconnected,
    /// A work request failed.
    Completion(CompletionStatus),
    /// The adapter stopped the queue pair and reported this event.
    Event(Event),
    /// Every slot of the send queue, of the table of requests or of the mailbox is in use.
    QueueFull,
    /// This local address is on no interface of an RDMA device.
    NotAnRdmaAddress(IpAddr),
    /// The route to this peer leaves through an interface that has no RDMA device.
    NoRdmaRoute(IpAddr),
    /// Another `rdma_cm` listener has this address and port.
    AddressInUse(SocketAddr),
    /// The local address was removed, or has moved to another interface or port.
    AddressChanged,
}

impl Error {
    /// The step that failed, such as "sending the REQ".
    pub fn step(&self) -> &'static str {
        self.step.0
    }

    /// What went wrong.
    pub fn cause(&self) -> Cause {
        self.cause
    }
}

impl Cause {
    pub(crate) fn during(self, step: Phrase) -> Error {
        Error { step, cause: self }
    }

    /// Fails with [`Cause::Limit`] unless `asked` is in `range`. `what` names the unit.
    #[inline(always)]
    pub(crate) fn limit(
        what: Phrase,
        asked: usize,
        range: core::ops::RangeInclusive<usize>,
    ) -> core::result::Result<(), Self> {
        let (min, max) = range.into_inner();
        if (min..=max).contains(&asked) {
            return Ok(());
        }
        Err(Self::Limit {
            what: what.0,
            asked,
            min,
            max,
        })
    }
}

impl From<kernel::error::Error> for Cause {
    fn from(errno: kernel::error::Error) -> Self {
        Self::Errno(errno)
    }
}

impl From<AllocError> for Cause {
    fn from(_: AllocError) -> Self {
        Self::Errno(ENOMEM)
    }
}

/// A result that does not yet name its step.
pub(crate) type CauseResult<T = ()> = core::result::Result<T, Cause>;

/// Adds the failed step to a result's error, which makes it an [`Error`].
pub(crate) trait During<T> {
    fn during(self, step: Phrase) -> Result<T>;
}

impl<T, E: Into<Cause>> During<T> for core::result::Result<T, E> {
    #[inline]
    fn during(self, step: Phrase) -> Result<T> {
        self.map_err(|cause| cause.into().during(step))
    }
}

impl From<Error> for kernel::error::Error {
    fn from(error: Error) -> Self {
        match error.cause {
            Cause::Revoked => ENODEV,
            Cause::AtomicContext => EDEADLK,
            Cause::Errno(errno) => errno,
            Cause::Limit { .. } | Cause::Mismatch(_) => EINVAL,
            Cause::LinkDown | Cause::NoSubnetManager | Cause::CmUnavailable | Cause::Qp1Failed => {
                ENETDOWN
            }
            Cause::MissingPKey(_) | Cause::NoSourceAddress(_) | Cause::StalePath(_) => {
                EADDRNOTAVAIL
            }
            Cause::NoPath(_) | Cause::Partition { .. } | Cause::NoNeighbour(_) => EHOSTUNREACH,
            Cause::BadPathRecord(_) => EPROTO,
            Cause::RouteMtu(_) => EMSGSIZE,
            Cause::ServiceInUse(_) => EADDRINUSE,
            Cause::NoAnswer => ETIMEDOUT,
            Cause::Rejected(_) | Cause::PeerMtu(_) | Cause::Refused => ECONNREFUSED,
            Cause::Withdrawn => ECONNABORTED,
            Cause::Disconnected => ECONNRESET,
            Cause::Completion(_) | Cause::Event(_) => EIO,
            Cause::QueueFull => EAGAIN,
            Cause::NotAnRdmaAddress(_) | Cause::AddressChanged => EADDRNOTAVAIL,
            Cause::NoRdmaRoute(_) => EHOSTUNREACH,
            Cause::AddressInUse(_) => EADDRINUSE,
        }
    }
}

display!(for Error, |error, f| write!(f, "{}: {}", error.step(), error.cause));

display!(for Cause, |cause, f| match *cause {
    Cause::Revoked => f.write_str("the device was removed, or its client unregistered (ENODEV)"),
    Cause::AtomicContext => f.write_str(
        "not allowed in a QP's handler, under a spin lock or with interrupts off; defer it to an rdma::work::Work"
    ),
    Cause::Errno(ENOMEM) => f.write_str("out of memory or adapter resources (ENOMEM, -12)"),
    Cause::Errno(errno) => {
        write!(f, "refused with {errno:?} ({}); see the driver's log", errno.to_errno())
    }
    Cause::Limit { what, asked, min, max } => write!(f, "{asked} {what}, but {min} to {max} fit"),
    Cause::Mismatch(what) => f.write_str(what),
    Cause::LinkDown => f.write_str("the link is down; check the cable and the other end's port"),
    Cause::NoSubnetManager => {
        f.write_str("the link is up, but no subnet manager answers; start opensm on one node")
    }
    Cause::MissingPKey(pkey) => {
        // People write 8001 for 0x8001.
        let decimal = pkey.get();
        write!(f, "the port lacks P_Key {pkey} (decimal {decimal}); check the subnet manager's partitions")
    }
    Cause::NoSourceAddress(peer) => {
        write!(f, "the port has no address from which to reach {peer}; check 'ip address'")
    }
    Cause::NoPath(peer @ Address::Guid(_)) => write!(
        f,
        "no path to {peer}; if that is a node GUID, use the peer's port GUID, which 'ibstat' shows"
    ),
    Cause::NoPath(peer) => write!(
        f,
        "no path to {peer}; check the address, and that the peer is up and in this network or partition"
    ),
    Cause::Partition { peer, pkey, usable } => {
        write!(f, "no path to {peer} with P_Key {pkey}: ")?;
        f.write_str(match (pkey.is_full_member(), usable) {
            (true, _) => "the peer is not in that partition",
            (false, Some(_)) => "this port is a limited member, and the peer is not a full member",
            (false, None) => "this port is a limited member, which reaches only full members",
        })?;
        match usable {
            Some(usable) => write!(f, "; P_Key {usable} has a path"),
            None => f.write_str("; no other partition has a path either, so check the address too"),
        }
    }
    Cause::BadPathRecord(why) => write!(f, "the path record {why}"),
    Cause::RouteMtu(mtu) => write!(
        f,
        "large packets are lost: the route now carries an MTU of only {mtu}, which the next connection will use"
    ),
    Cause::NoNeighbour(peer) => {
        write!(f, "nobody answers at {peer}; check the address and that the peer is up")
    }
    Cause::StalePath(gid) => write!(f, "the port no longer has GID {gid}; resolve the path again"),
    Cause::ServiceInUse(service) => write!(f, "service {service} already has a listener here"),
    Cause::CmUnavailable => f.write_str(
        "ib_cm has no agent on the port, or its driver refused the address; see the driver's log"
    ),
    Cause::Qp1Failed => f.write_str(
        "Soft-RoCE has stopped this node's QP1, so no CM message can leave or arrive; \
         recreate the device with 'rdma link delete' and 'rdma link add'"
    ),
    Cause::NoAnswer => f.write_str(
        "no answer from the peer; check that it is up, has an RDMA device there and has loaded ib_cm"
    ),
    Cause::Rejected(reason) => write!(f, "REJ {reason}"),
    Cause::PeerMtu(mtu) => write!(f, "REJ {}; its MTU is {mtu}", RejectReason::INVALID_MTU),
    Cause::Refused => f.write_str("we refused the peer's REP"),
    Cause::Withdrawn => f.write_str("the peer gave up before the handshake was over"),
    Cause::Disconnected => f.write_str("the connection was closed"),
    Cause::Completion(status) => write!(f, "completion status {status}"),
    Cause::Event(event) => write!(f, "event {event}"),
    Cause::QueueFull => f.write_str("the send queue is full; continue when a send completes"),
    Cause::NotAnRdmaAddress(address) => {
        write!(f, "no RDMA device has the address {address}; compare 'ip address' with 'rdma link'")
    }
    Cause::NoRdmaRoute(peer) => {
        write!(f, "the route to {peer} has no RDMA device; compare 'ip route get {peer}' with 'rdma link'")
    }
    Cause::AddressInUse(address) => {
        write!(f, "{address} already has a listener; 'rdma resource show cm_id' names it")
    }
    Cause::AddressChanged => f.write_str("the local address was removed, or has moved"),
});
