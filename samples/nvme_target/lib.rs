// SPDX-License-Identifier: GPL-2.0

//! An NVMe over RDMA target that exports one block device.
//!
//! ```text
//! target# insmod rdma_nvme_target.ko path=/dev/ram0 address=192.0.2.2
//! host#   nvme connect -t rdma -a 192.0.2.2 -n tandem
//! ```
//!
//! A host makes one RDMA connection for each NVMe queue: first the admin queue, which creates a
//! *controller*, and then that controller's I/O queues. Read the files in this order:
//!
//! - `listener.rs` accepts the connections.
//! - `queue.rs` moves each command's data between the host and the disk, and answers it.
//! - `admin.rs` and `identify.rs` have the commands that do not touch the disk's blocks.
//! - `subsystem.rs` is what the queues share, and `spec.rs` has the specification's formats.

#![forbid(unsafe_code)]

use core::net::{IpAddr, SocketAddr, SocketAddrV6};
use kernel::{prelude::*, str::CString, sync::Arc};
use rdma::{
    block::{BlockDevice, Mode},
    cma::Listener,
    Client, ClientHandler, Netdev, Text,
};

mod admin;
mod identify;
mod listener;
mod queue;
mod spec;
mod subsystem;

use subsystem::Subsystem;

module! {
    type: Target,
    name: "rdma_nvme_target",
    description: "NVMe over RDMA target for one block device",
    license: "GPL",
}

rdma::text_params! {
    path = "", "The block device to export, such as /dev/ram0 (required)";
    address = "", "The IP address to listen on, or 0.0.0.0 or :: for all (required)";
    port = "4420", "The port to listen on";
    nqn = "tandem", "The subsystem's name, which hosts give to 'nvme connect -n'";
}

/// Logs why the module does not load.
fn refuse(errno: Error, why: kernel::fmt::Arguments<'_>) -> Error {
    pr_err!("{}\n", why);
    errno
}

fn listening_address() -> Result<SocketAddr> {
    let text = address.parse::<Typed>()?;
    let text =
        text.ok_or_else(|| refuse(EINVAL, fmt!("say where to listen, as in address=192.0.2.2")))?;
    let (ip, zone) = rdma::split_zone(&text.0);
    let ip = ip.parse::<IpAddr>().map_err(|_| {
        refuse(
            EINVAL,
            fmt!(
                "address={:?}: give an IP address alone; the port goes in port=",
                text.0
            ),
        )
    })?;
    let number = port.parse()?.unwrap_or(spec::PORT);
    match (ip.to_canonical(), zone) {
        (IpAddr::V6(ip), Some(zone)) => match Netdev::find(zone) {
            Some(netdev) => Ok(SocketAddrV6::new(ip, number, 0, netdev.index()).into()),
            None => Err(refuse(
                ENODEV,
                fmt!("address={:?}: there is no such interface", text.0),
            )),
        },
        (_, Some(_)) => Err(refuse(
            EINVAL,
            fmt!("address={:?}: only IPv6 takes an interface", text.0),
        )),
        (ip, None) => Ok(SocketAddr::new(ip, number)),
    }
}

/// A parameter's text.
struct Typed(Text<{ spec::LONGEST_NQN }>);

impl core::str::FromStr for Typed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            _ if text.len() > spec::LONGEST_NQN => Err("it can have up to 223 bytes"),
            _ if text.contains(char::is_control) => Err("it has a control character"),
            _ => Ok(Self(Text::new(text))),
        }
    }
}

fn open_disk(name: &str) -> Result<BlockDevice> {
    let file = CString::try_from_fmt(fmt!("{}", name))?;
    let opened = match BlockDevice::open(&file, Mode::ReadWrite) {
        Err(EACCES | EROFS) => BlockDevice::open(&file, Mode::ReadOnly),
        opened => opened,
    };
    let disk = opened.map_err(|errno| match errno {
        ENOENT => refuse(errno, fmt!("path={:?}: there is no such file", name)),
        ENOTBLK => refuse(
            errno,
            fmt!(
                "path={:?}: not a block device; for a file, use losetup",
                name
            ),
        ),
        EBUSY => refuse(
            errno,
            fmt!("path={:?}: the device is mounted or otherwise in use", name),
        ),
        _ => refuse(errno, fmt!("path={:?}: cannot open it ({:?})", name, errno)),
    })?;
    if disk.size() < disk.block_size() as u64 {
        return Err(refuse(EINVAL, fmt!("path={:?}: the device is empty", name)));
    }
    Ok(disk)
}

/// `rdma_cm` chooses the devices, so there is nothing to do when one comes or goes.
struct Devices;

impl ClientHandler for Devices {}

struct Target {
    running: Option<(Listener, Client)>,
    _subsystem: Arc<Subsystem>,
}

impl kernel::Module for Target {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let file = path.parse::<Typed>()?;
        let file = file
            .ok_or_else(|| refuse(EINVAL, fmt!("say what to export, as in path=/dev/ram0")))?
            .0;
        let name = nqn
            .parse::<Typed>()?
            .filter(|name| &*name.0 != spec::DISCOVERY_NQN);
        let name = name
            .ok_or_else(|| refuse(EINVAL, fmt!("nqn must not be empty, or the discovery NQN")))?
            .0;
        let local = listening_address()?;
        let subsystem = Subsystem::new(name, &file, open_disk(&file)?)?;

        let log = |error: &rdma::Error| pr_err!("{}\n", error);
        let client = Client::register(module, c"rdma_nvme_target", Devices).inspect_err(log)?;
        let acceptor = listener::Acceptor::new(subsystem.clone());
        let listener = Listener::new(&client, local, acceptor).inspect_err(log)?;
        let access = match subsystem.disk.mode() {
            Mode::ReadOnly => "read-only",
            Mode::ReadWrite => "writable",
        };
        let (size, local) = (subsystem.disk.size(), Text::<64>::new(local));
        pr_info!(
            "exporting {} ({} bytes, {}) as {} on {}\n",
            file,
            size,
            access,
            name,
            local
        );
        Ok(Self {
            running: Some((listener, client)),
            _subsystem: subsystem,
        })
    }
}

/// Ends the connections first, so that the hosts do not wait. Closing the disk then waits for its bios.
impl Drop for Target {
    fn drop(&mut self) {
        if let Some((listener, client)) = self.running.take() {
            listener.close();
            client.close();
        }
    }
}
