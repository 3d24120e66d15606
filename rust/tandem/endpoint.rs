// SPDX-License-Identifier: GPL-2.0

//! Endpoints. An endpoint is one named [`primary`] or [`secondary`], which runs on a worker of its own.
//!
//! The worker and the sysfs files communicate through [`Shared`]. Its [`status::Status`] holds all
//! that they both read and change.

mod api;
mod directory;
mod internal;
mod manual;
mod primary;
mod registry;
mod remote_info;
mod secondary;
mod shared;
mod state;
mod status;

pub use api::Channel;
pub(crate) use internal::{fabric, Front, Internal};
pub(crate) use registry::{check_name, check_namespace, Registration, SysfsLayout};
pub(crate) use remote_info::store_remote_info;
pub(crate) use shared::{BoxedWorkload, Common, Shared};

use crate::{
    channel,
    config::{refuse, Role, Settings},
    fabric::Watch,
};
use directory::ConnectionsDirectory;
use kernel::{prelude::*, str::CString, sync::Arc};
use primary::Primary;
use rdma_support::{chardev::Node, new_worker, sysfs::Device, worker::Worker};
use registry::{Entry, Registry};
use secondary::Secondary;

/// A running endpoint. Fields drop in order: the worker stops before the files and the name go.
pub(crate) struct Endpoint {
    _worker: Worker,
    _node: Option<Node>,
    _entry: Entry,
    /// With `role=loopback`.
    _secondary: Option<KBox<Endpoint>>,
}

/// Refuses a channel whose device has not got its name. Writes to that name would go nowhere.
fn check_node(name: &CStr, node: &Node) -> Result {
    let path = CString::try_from_fmt(fmt!("/dev/tandem/{}", name))?;
    if node.is_displaced(&path) {
        let path = path.to_str()?;
        let why = "is not the device, as after a write before the endpoint existed; move it away";
        refuse(name, format_args!("{path} exists and {why}"));
        return Err(EEXIST);
    }
    Ok(())
}

impl Endpoint {
    /// It does not wait for a port or a peer, only for the worker's first run, which sets `state`.
    pub(crate) fn new(name: &CStr, settings: &Settings) -> Result<Self> {
        check_namespace(name)?;
        let mut secondary = None;
        if settings.role == Some(Role::Loopback) {
            let name = match name.to_bytes() {
                b"tandem0" => CString::try_from(c"tandem1")?,
                _ => CString::try_from_fmt(fmt!("{}-secondary", name))?,
            };
            let endpoint = Self::single(&name, &settings.with_role(Role::Secondary))?;
            secondary = Some(KBox::new(endpoint, GFP_KERNEL)?);
        }
        let mut endpoint = Self::single(name, settings)?;
        endpoint._secondary = secondary;
        Ok(endpoint)
    }

    fn single(name: &CStr, settings: &Settings) -> Result<Self> {
        let registry = Registry::get()?;
        let mut worker = new_worker!("tandem::endpoint")?;
        let (checked, common) = (check_name(name)?, Common::new(name, settings)?);
        let shared = Shared::new(checked, settings, worker.waker(), common, None)?;
        let entry = Entry::new(registry.clone(), shared.clone())?;
        shared.log().result(settings);
        if !settings.is_secondary() {
            shared.status.request_start()?;
        }

        let channel = shared.channel().cloned();
        let node = channel
            .map(|channel| {
                Node::new(
                    &registry.major,
                    Arc::new(channel::Device(channel), GFP_KERNEL)?,
                )
            })
            .transpose()?;
        let files = (registry.sysfs.endpoint)(&shared)?;
        let device = Device::new(&registry.class, name, node.as_ref(), &files)?;
        if let Some(node) = &node {
            check_node(name, node)?;
        }
        let device = Arc::new(device, GFP_KERNEL)?;
        shared.status.set_device(Some(device.clone()));

        let watch = Watch::new(registry.fabric.clone(), worker.waker())?;
        let directory = |name| ConnectionsDirectory::new(&device, name, registry.sysfs);
        if settings.is_secondary() {
            let directory = directory(c"connections")?;
            Secondary::spawn(&mut worker, shared, watch, Some(directory), None)?;
        } else {
            // Not `connections/`, by which programs recognise a secondary.
            let directory = (settings.connections > 1).then(|| directory(c"per_connection"));
            Primary::spawn(&mut worker, shared, watch, directory.transpose()?)?;
        }
        worker.waker().wake_and_wait();
        Ok(Self {
            _worker: worker,
            _node: node,
            _entry: entry,
            _secondary: None,
        })
    }
}
