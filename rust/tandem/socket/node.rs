// SPDX-License-Identifier: GPL-2.0

//! What all sockets of this node share: the ports, the listeners, and the channels with their endpoints.

use super::{
    channel::{is_loopback, Destination, Handle, Plan, SocketChannel},
    listener::Listener,
    owner::Owner,
    ports::Ports,
    probe::Probe,
    workload::ChannelWorkload,
    NAME,
};
use crate::{
    config::{Role, Settings},
    connection::{log::Log, stats::Time},
    endpoint::{BoxedWorkload, Common, Internal, Shared},
    fabric::{clock, fault::Code},
};
use core::{
    fmt::Display,
    net::{Ipv6Addr, SocketAddrV6},
};
use kernel::{
    new_mutex,
    prelude::*,
    str::CString,
    sync::{Arc, Mutex},
    time::Delta,
};
use rdma::{cm, Path, Text};
use rdma_support::{
    compat::errno::{ENETUNREACH, ENOBUFS},
    global::Global,
    memcg::total_memory,
    socket::ip,
    sysfs::{Directory, Group},
    task,
    worker::Waker,
};
use tandem_protocol::{
    policy::admission::{make_room, Unproven, MAX_UNPROVEN},
    socket::{address_of, Error as Failure, Request},
    wire::{
        hello::Hello,
        refusal::{Reason, Refusal},
        Side,
    },
};

pub(super) static NODE: Global<Node> = Global::empty();

/// How long unloading waits for the data of closed sockets.
const DELIVERY: Delta = Delta::from_secs(5);

/// The most channels of each side. One takes 4 MiB, so a small machine allows fewer.
fn max_channels() -> usize {
    (total_memory() >> 25).clamp(8, 128)
}

/// The functions that list the sysfs files. They are passed in, because `control` is a higher layer.
#[derive(Clone, Copy)]
pub(crate) struct SysfsLayout {
    /// The files of `/sys/class/tandem/sockets/`.
    pub(crate) node: fn(&Arc<Shared>) -> Result<KVec<Group>>,
    /// The files of its `channels/<number>/`.
    pub(crate) channel: fn(&Arc<Shared>, &Arc<SocketChannel>) -> Result<KVec<Group>>,
}

/// What only one side of a channel has.
pub(super) enum Origin {
    Outgoing {
        /// The address of the clients that have not chosen one. During an outage there may be no route
        /// to ask.
        source: Ipv6Addr,
        /// Whose `connect` has made it.
        uid: u32,
    },
    /// The primary's incarnation and GID.
    Incoming(u64, rdma::Gid),
}

/// A channel and what runs it. Dropping it waits for the endpoints, so the list must not be locked.
pub(super) struct Entry {
    _files: Directory,
    pub(super) probe: Option<Internal>,
    pub(super) endpoint: Internal,
    pub(super) channel: Arc<SocketChannel>,
    origin: Origin,
    pub(super) created: Time,
    /// When it was last seen with a connection that needs it, and with a queue pair.
    pub(super) used: Time,
    pub(super) connected: Time,
}

impl Entry {
    fn is_open(&self) -> bool {
        self.channel.state.lock().closed_with.is_none()
    }

    fn is_paired(&self) -> bool {
        self.channel.state.lock().pairing.is_paired()
    }

    fn has_incarnation(&self, incarnation: u64) -> bool {
        self.channel.state.lock().pairing.incarnation() == incarnation
    }
}

pub(super) struct Channels {
    pub(super) entries: KVec<KBox<Entry>>,
    /// `channels/` in sysfs, while channels can be made.
    directory: Option<Arc<Directory>>,
    last_number: u64,
}

impl Channels {
    fn of(&self, side: Side) -> impl Iterator<Item = &Entry> + Clone {
        let entries = self.entries.iter().map(|entry| &**entry);
        entries.filter(move |entry| entry.channel.side == side)
    }

    /// The limit, if any, that keeps user `uid` from making a channel. Any user can think of addresses
    /// of this node, and of addresses that nobody has. Those must not use up the channels of all.
    fn limit_reached(&self, uid: u32, is_local: bool) -> Option<(usize, &'static str)> {
        let (all, most) = (|| self.of(Side::Primary), max_channels());
        let is_own =
            |it: &Entry| matches!(it.origin, Origin::Outgoing { uid: own, .. } if own == uid);
        let unfinished = all().filter(|it| is_own(it) && !it.is_paired()).count();
        let local = all().filter(|it| is_local && it.channel.is_local).count();
        let limits = [
            (all().count(), most, "channels"),
            (local, most / 4, "channels to this node itself"),
            (unfinished, most / 4 * 3, "unfinished channels of one user"),
        ];
        let reached = limits.into_iter().find(|(count, limit, _)| count >= limit);
        reached.map(|(_, limit, what)| (limit, what))
    }

    fn has_primary(&self, incarnation: u64) -> bool {
        self.of(Side::Primary)
            .any(|it| it.has_incarnation(incarnation))
    }
}

#[pin_data]
pub(super) struct Node {
    #[pin]
    pub(super) channels: Mutex<Channels>,
    #[pin]
    pub(super) listeners: Mutex<KVec<Arc<Listener>>>,
    pub(super) ports: Arc<Ports>,
    pub(super) log: Log,
    pub(super) timers: Waker,
    /// Those of a secondary.
    settings: Settings,
    common: Common,
    layout: SysfsLayout,
}

impl Node {
    pub(super) fn new(
        settings: &Settings,
        common: Common,
        timers: Waker,
        layout: SysfsLayout,
    ) -> Result<Arc<Self>> {
        let channels = Channels {
            entries: KVec::new(),
            directory: None,
            last_number: 0,
        };
        let node = try_pin_init!(Self {
            channels <- new_mutex!(channels),
            listeners <- new_mutex!(KVec::new()),
            ports: Ports::new()?,
            log: common.log(NAME)?,
            timers,
            settings: settings.clone(),
            common,
            layout,
        });
        Arc::pin_init(node, GFP_KERNEL)
    }

    /// Lets channels be made, and shown in `directory`.
    pub(super) fn open(&self, directory: Arc<Directory>) {
        self.channels.lock().directory = Some(directory);
    }

    /// Waits for up to [`DELIVERY`] until the peers have what was written to closed sockets.
    pub(super) fn deliver(&self) {
        let undelivered = |it: &KBox<Entry>| {
            let state = it.channel.state.lock();
            // A peer that has unloaded its module will take no more.
            usize::from(state.absent_since.is_none()) * state.connections.undelivered()
        };
        let count = || -> usize { self.channels.lock().entries.iter().map(undelivered).sum() };
        let start = Time::now();
        while count() != 0 && start.elapsed() < DELIVERY && !task::is_interrupted() {
            task::nap(Delta::from_millis(10));
        }
        if let count @ 1.. = count() {
            let why = "closed connections are reset, since their peers have not taken all data";
            self.warn(Code::ChannelReset, format_args!("{count} {why}"));
        }
    }

    /// Removes every channel, for good.
    pub(super) fn close(&self) {
        let mut channels = self.channels.lock();
        let (entries, _directory) = (
            core::mem::take(&mut channels.entries),
            channels.directory.take(),
        );
        drop(channels);
        entries.into_iter().for_each(Self::remove);
    }

    /// Stops the endpoint, which says goodbye, and only then closes the channel.
    pub(super) fn remove(entry: KBox<Entry>) {
        let channel = entry.channel.clone();
        drop(entry);
        channel.close(Failure::Reset);
    }

    pub(super) fn warn(&self, code: Code, why: impl Display) {
        self.log.fault("", &code.because(why));
    }

    fn start(&self, number: u64, settings: &Settings, workload: BoxedWorkload) -> Result<Internal> {
        let name = CString::try_from_fmt(fmt!("{}.{}", NAME, number))?;
        Internal::new(&name, settings, self.common.clone(), workload)
    }

    /// The settings of a primary. Without a `peer`, it connects to one of this node's ports.
    #[inline(never)]
    fn primary(&self, peer: Option<&str>) -> Result<KBox<Settings>> {
        let mut settings = KBox::new(self.settings.for_sockets(Role::Primary), GFP_KERNEL)?;
        settings.set(NAME, "peer", peer.unwrap_or_default().as_bytes())?;
        Ok(settings)
    }

    /// Makes a channel with its endpoint, and returns its index.
    #[inline(never)]
    fn add(
        &self,
        channels: &mut Channels,
        plan: &Plan,
        settings: &Settings,
        origin: Origin,
    ) -> Result<usize> {
        let directory = channels.directory.clone().ok_or(ENETUNREACH)?;
        channels.entries.reserve(1, GFP_KERNEL)?;
        let place = KBox::<Entry>::new_uninit(GFP_KERNEL)?;
        channels.last_number += 1;
        let (number, now) = (channels.last_number, Time::now());
        let channel = SocketChannel::new(number, plan, self.ports.clone(), self.timers.clone())?;
        let workload = ChannelWorkload {
            channel: channel.clone(),
            peer_timeout: settings.peer_timeout(),
        };
        let endpoint = self.start(number, settings, KBox::new(workload, GFP_KERNEL)?)?;
        let files = (self.layout.channel)(&endpoint.shared, &channel)?;
        let name = CString::try_from_fmt(fmt!("{}", number))?;
        channels.entries.push_within_capacity(place.write(Entry {
            _files: Directory::add(&directory, &name, &files)?,
            probe: None,
            endpoint,
            channel,
            origin,
            created: now,
            used: now,
            connected: now,
        }))?;
        self.timers.wake();
        Ok(channels.entries.len() - 1)
    }

    /// Starts to ask the primary at the far end of `path` whether it still has `channel`.
    #[inline(never)]
    pub(super) fn probe(&self, channel: &Arc<SocketChannel>, path: &Path) -> Result<Internal> {
        let (gid, netdev) = (path.dgid(), path.source().netdev);
        let is_link_local = Ipv6Addr::from(gid.0).is_unicast_link_local();
        let peer = match netdev.filter(|_| is_link_local) {
            Some(netdev) => Text::<64>::new(format_args!("{gid}%{netdev}")),
            None => Text::new(gid),
        };
        let mut settings = self.primary(Some(&peer))?;
        settings.set(NAME, "connect_timeout_ms", b"0")?;
        settings.path.pkey = netdev.is_none().then(|| path.pkey());
        let probe = Probe {
            channel: channel.clone(),
            peer_timeout: settings.peer_timeout(),
        };
        self.start(channel.number, &settings, KBox::new(probe, GFP_KERNEL)?)
    }
}

/// Clients.
impl Node {
    #[inline(never)]
    fn add_outgoing(
        &self,
        channels: &mut Channels,
        destination: Destination,
        uid: u32,
    ) -> Result<usize> {
        let Destination { address, scope } = destination;
        let ip = address.to_canonical();
        let peer = match scope {
            0 => Text::new(ip),
            _ => Text::new(format_args!("{ip}%{scope}")),
        };
        let is_local = ip::interface_of(address, scope).is_some();
        if let Some((limit, what)) = channels.limit_reached(uid, is_local) {
            let why = Text::<128>::new(format_args!(
                "{peer}: the limit of {limit} {what} is reached"
            ));
            self.warn(Code::NoMemory, why);
            return Err(ENOBUFS);
        }
        let Some(source) = ip::source_towards(address, scope) else {
            self.warn(Code::NoPath, format_args!("no route to {peer}"));
            return Err(ENETUNREACH);
        };
        let settings = self.primary(Some(&*peer).filter(|_| !is_loopback(address)))?;
        let plan = Plan {
            side: Side::Primary,
            peer,
            destination,
            is_local,
        };
        self.add(channels, &plan, &settings, Origin::Outgoing { source, uid })
    }

    /// Sends `request` to `destination`, on a new channel if need be. If the client has no address, it
    /// gets one. Returns the connection and the client's name.
    pub(super) fn connect(
        &self,
        destination: Destination,
        mut request: Request,
        owner: Owner,
        timeout_ms: u32,
    ) -> Result<(Handle, SocketAddrV6)> {
        let mut channels = self.channels.lock();
        let leads_there = |it: &KBox<Entry>| {
            it.channel.side == Side::Primary
                && it.channel.destination == destination
                && it.is_open()
        };
        let index = match channels.entries.iter().position(leads_there) {
            Some(index) => index,
            None => self.add_outgoing(&mut channels, destination, owner.uid)?,
        };
        let entry = &channels.entries[index];
        let is_unnamed = request.client.ip().to_canonical().is_unspecified();
        if let (&Origin::Outgoing { source, .. }, true) = (&entry.origin, is_unnamed) {
            let scope = u32::from(source.is_unicast_link_local()) * destination.scope;
            request.client = SocketAddrV6::new(source, request.client.port(), 0, scope);
        }
        // The list stays locked until the channel has the request, or the timers could find it idle.
        let channel = entry.channel.clone();
        let mut state = channel.state.lock();
        let id = state.connections.connect(owner, request);
        let failure = state.closed_with.map_or(ENOBUFS, super::owner::errno);
        state.was_used = true;
        id.inspect(|&id| state.connections.set_timeout(id, timeout_ms));
        drop(state);
        drop(channels);
        SocketChannel::unlock_and_send(channel.state.lock());
        Ok((Handle::new(channel, id.ok_or(failure)?), request.client))
    }
}

/// Servers.
impl Node {
    /// Whether a channel of this node is a primary with `incarnation`.
    pub(super) fn has_primary(&self, incarnation: u64) -> bool {
        self.channels.lock().has_primary(incarnation)
    }

    /// Passes `request` to its channel's endpoint, which it makes if the channel is new. Returns a
    /// request that wants to resume a channel that is gone.
    #[inline(never)]
    pub(super) fn hand_over(&self, request: cm::Request, hello: &Hello) -> Option<cm::Request> {
        let mut channels = self.channels.lock();
        let is_its_own = |it: &KBox<Entry>| {
            matches!(it.origin, Origin::Incoming(theirs, _) if theirs == hello.incarnation)
                && it.is_open()
        };
        let index = match channels.entries.iter().position(is_its_own) {
            Some(index) => Ok(index),
            None if hello.resumes != 0 => return Some(request),
            None => self.add_incoming(&mut channels, request.path().dgid(), hello),
        };
        match index {
            Ok(index) => channels.entries[index].endpoint.hand_over(request),
            Err(refusal) => {
                let from = request.path().dgid();
                self.warn(
                    Code::Rejected,
                    format_args!("refused a REQ from {from}: {refusal}"),
                );
                // If the REJ cannot be sent, the primary has gone or will try again.
                let _ = request.reject(&refusal.encode());
            }
        }
        None
    }

    #[inline(never)]
    fn add_incoming(
        &self,
        channels: &mut Channels,
        from: rdma::Gid,
        hello: &Hello,
    ) -> Result<usize, Refusal> {
        let address = address_of(&hello.identity.name).ok_or(Reason::Malformed)?;
        let (all, limit) = (|| channels.of(Side::Secondary), max_channels());
        // Until a primary has proved that it holds the key, its channel counts against a small limit.
        let paired = all().filter(|it| it.is_paired()).count();
        if paired >= limit || all().count() >= limit + 2 * MAX_UNPROVEN {
            return Err(Refusal::new(Reason::Full, limit as u32));
        }
        let unproven = channels.entries.iter().enumerate();
        let unproven = unproven.filter_map(|(slot, it)| match it.origin {
            Origin::Incoming(_, peer) if it.is_open() && !it.is_paired() => {
                let age = clock::duration(it.created.elapsed());
                Some(Unproven { slot, age, peer })
            }
            _ => None,
        });
        if let Some(slot) = make_room(unproven, from, false)? {
            channels.entries[slot].channel.close(Failure::Reset);
        }
        let plan = Plan {
            side: Side::Secondary,
            peer: Text::new(from),
            destination: Destination { address, scope: 0 },
            is_local: channels.has_primary(hello.incarnation),
        };
        let origin = Origin::Incoming(hello.incarnation, from);
        let added = self.add(channels, &plan, &self.settings, origin);
        Ok(added.or(Err(Reason::Resources))?)
    }
}
