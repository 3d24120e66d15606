// SPDX-License-Identifier: GPL-2.0

//! Sockets: TCP's interface, over channels that are made on demand and outlive their connections.
//!
//! The rules of a connection are in [`tandem_protocol::socket`]. From the bottom up:
//!
//! | Module                   | Its job                                                     |
//! |--------------------------|-------------------------------------------------------------|
//! | [`owner`]                | A connection's memory, and waking its program               |
//! | [`ports`], [`listener`]  | Bound ports, and the connections that wait for `accept`     |
//! | [`paths`], [`lane`]      | The two paths to a peer, and a channel's place on them      |
//! | [`channel`]              | One channel's lock and connections                          |
//! | [`workload`], [`probe`]  | What a channel's endpoints carry                            |
//! | [`scout`]                | Finding out that a path works again                         |
//! | [`node`], [`reception`]  | Making the channels, for `connect` and for a peer's REQ     |
//! | [`timers`]               | Timeouts, and closing channels                              |
//! | [`file`], [`listing`]    | The system calls, and `/proc/net/tandem`                    |

mod channel;
mod file;
mod lane;
mod listener;
mod listing;
mod node;
mod owner;
mod paths;
mod ports;
mod probe;
mod reception;
mod scout;
mod timers;
mod workload;

pub(crate) use channel::SocketChannel;
pub(crate) use node::SysfsLayout;
pub(crate) use owner::usage;

use crate::{
    config::{Role, Settings},
    endpoint::{self, Common, Front},
};
use kernel::{prelude::*, sync::Arc, ModuleMetadata};
use node::{Node, NODE};
use rdma_support::{global::Publication, new_worker, socket::Protocol, worker::Worker};

/// One of the two IP protocol numbers that RFC 3692 leaves to experiments.
const PROTOCOL: u8 = 253;

const NAME: &CStr = c"sockets";

/// Lets programs open sockets. [`Sockets`] must exist until the result is dropped.
pub(crate) fn register<M: ModuleMetadata>() -> Result<Protocol> {
    Protocol::register::<file::File, M>(c"tandem", PROTOCOL)
}

/// All that `sockets=on` creates. Fields drop in order.
pub(crate) struct Sockets {
    _publication: Publication<Node>,
    _timers: Worker,
    _front: Front,
    node: Arc<Node>,
}

impl Sockets {
    #[inline(never)]
    pub(crate) fn new(settings: &Settings, layout: SysfsLayout) -> Result<Self> {
        let paths = paths::Paths::new(settings, endpoint::fabric()?)?;
        let settings = settings.for_sockets(Role::Secondary);
        let (common, mut timers) = (
            Common::new(NAME, &settings)?,
            new_worker!("tandem::sockets")?,
        );
        let node = Node::new(&settings, paths, common.clone(), timers.waker(), layout)?;
        let reception = KBox::new(reception::Reception(node.clone()), GFP_KERNEL)?;
        let mut front = Front::new(NAME, &settings, common, reception, layout.node)?;
        timers.assign(timers::Timers::new(node.clone(), front.shared.clone()))?;
        let directory = Arc::new(front.add_directory(c"channels")?, GFP_KERNEL)?;
        node.open(directory);
        front.listen().inspect_err(|_| node.close())?;
        Ok(Self {
            _publication: NODE.publish(node.clone()),
            _timers: timers,
            _front: front,
            node,
        })
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.node.deliver();
        self.node.close();
    }
}
