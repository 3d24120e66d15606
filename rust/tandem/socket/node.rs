// SPDX-License-Identifier: GPL-2.0

//! What all sockets of this node share: the ports, the listeners, and the channels with their endpoints.
//!
//! [`clients`] makes the channels that `connect` needs, and [`servers`] those that peers ask for.
//! [`homing`] brings a channel back to its own path.

mod clients;
mod homing;
mod servers;

use super::{
    channel::{Connections, Plan, SocketChannel},
    lane::{Lane, Place},
    listener::Listener,
    paths::Paths,
    ports::Ports,
    scout::Scout,
    workload::ChannelWorkload,
    NAME,
};
use crate::{
    config::{Role, Settings},
    connection::{log::Log, stats::Time},
    endpoint::{BoxedWorkload, Common, Internal, Shared},
    fabric::fault::Code,
};
use core::{fmt::Display, net::Ipv6Addr};
use kernel::{
    new_mutex,
    prelude::*,
    str::CString,
    sync::{Arc, Mutex},
    time::Delta,
};
use rdma_support::{
    compat::errno::ENETUNREACH,
    global::Global,
    memcg::total_memory,
    sysfs::{Directory, Group},
    task,
    worker::Waker,
};
use tandem_protocol::{policy::lanes::Homing, socket::Error as Failure, wire::Side};

pub(super) static NODE: Global<Node> = Global::empty();

/// How long unloading waits for the data of closed sockets.
const DELIVERY: Delta = Delta::from_secs(5);

/// The most channels of each side. One takes 4 MiB, so a small machine allows fewer.
fn max_channels(connections: usize) -> usize {
    (total_memory() >> 25).clamp(8, 128 * connections.clamp(1, 8))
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
    scout: Option<Scout>,
    homing: Homing,
    pub(super) endpoint: Internal,
    pub(super) channel: Arc<SocketChannel>,
    origin: Origin,
    pub(super) created: Time,
    /// When it was last seen with a connection that needs it, and with a queue pair.
    pub(super) used: Time,
    pub(super) connected: Time,
    /// When there was last no room for another channel to the same address.
    crowded: Option<Time>,
}

impl Entry {
    fn is_open(&self) -> bool {
        self.channel.state.lock().closed_with.is_none()
    }

    fn is_paired(&self) -> bool {
        self.channel.state.lock().pairing.is_paired()
    }
}

pub(super) struct Channels {
    pub(super) entries: KVec<KBox<Entry>>,
    /// `channels/` in sysfs, while channels can be made.
    directory: Option<Arc<Directory>>,
    last_number: u64,
    /// The most of each side.
    limit: usize,
}

impl Channels {
    fn of(&self, side: Side) -> impl Iterator<Item = &Entry> + Clone {
        let entries = self.entries.iter().map(|entry| &**entry);
        entries.filter(move |entry| entry.channel.side == side)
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
    paths: Arc<Paths>,
    common: Common,
    layout: SysfsLayout,
}

impl Node {
    pub(super) fn new(
        settings: &Settings,
        paths: Arc<Paths>,
        common: Common,
        timers: Waker,
        layout: SysfsLayout,
    ) -> Result<Arc<Self>> {
        let channels = Channels {
            entries: KVec::new(),
            directory: None,
            last_number: 0,
            limit: max_channels(settings.connections),
        };
        let node = try_pin_init!(Self {
            channels <- new_mutex!(channels),
            listeners <- new_mutex!(KVec::new()),
            ports: Ports::new()?,
            log: common.log(NAME)?,
            timers,
            settings: settings.clone(),
            paths,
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
        connections: Connections,
        settings: &Settings,
        (origin, place): (Origin, Place),
    ) -> Result<usize> {
        let directory = channels.directory.clone().ok_or(ENETUNREACH)?;
        channels.entries.reserve(1, GFP_KERNEL)?;
        let memory = KBox::<Entry>::new_uninit(GFP_KERNEL)?;
        channels.last_number += 1;
        let (number, now) = (channels.last_number, Time::now());
        let channel = SocketChannel::new(
            number,
            plan,
            connections,
            Lane::new(place, self.paths.clone(), self.timers.clone())?,
            self.ports.clone(),
            self.timers.clone(),
        )?;
        let workload = ChannelWorkload {
            channel: channel.clone(),
            peer_timeout: settings.peer_timeout(),
        };
        let endpoint = self.start(number, settings, KBox::new(workload, GFP_KERNEL)?)?;
        let files = (self.layout.channel)(&endpoint.shared, &channel)?;
        let name = CString::try_from_fmt(fmt!("{}", number))?;
        channels.entries.push_within_capacity(memory.write(Entry {
            _files: Directory::add(&directory, &name, &files)?,
            probe: None,
            scout: None,
            homing: Homing::default(),
            endpoint,
            channel,
            origin,
            created: now,
            used: now,
            connected: now,
            crowded: None,
        }))?;
        self.timers.wake();
        Ok(channels.entries.len() - 1)
    }
}
