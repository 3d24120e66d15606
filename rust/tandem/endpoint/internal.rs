// SPDX-License-Identifier: GPL-2.0

//! Endpoints that the module makes for itself. Their maker gives them a workload and their files.

use super::{
    check_name, check_namespace,
    primary::Primary,
    registry::{Entry, Registry},
    secondary::{RequestQueue, Secondary},
    BoxedWorkload, Common, Shared,
};
use crate::{
    config::Settings,
    fabric::{Fabric, Watch},
};
use kernel::{prelude::*, sync::Arc};
use rdma::cm::Request;
use rdma_support::{
    new_worker,
    sysfs::{Device, Directory, Group},
    worker::Worker,
};

/// The node's devices.
pub(crate) fn fabric() -> Result<Arc<Fabric>> {
    Ok(Registry::get()?.fabric.clone())
}

/// A primary, or a secondary that gets its requests from a [`Front`]. Dropping it waits for its worker.
pub(crate) struct Internal {
    _worker: Worker,
    requests: RequestQueue,
    pub(crate) shared: Arc<Shared>,
}

impl Internal {
    #[inline(never)]
    pub(crate) fn new(
        name: &CStr,
        settings: &Settings,
        common: Common,
        workload: BoxedWorkload,
    ) -> Result<Self> {
        let mut worker = new_worker!("tandem::internal")?;
        let (name, waker) = (check_name(name)?, worker.waker());
        let shared = Shared::new(name, settings, waker.clone(), common, Some(workload))?;
        let watch = Watch::new(Registry::get()?.fabric.clone(), waker.clone())?;
        let requests = RequestQueue::new(waker)?;
        if settings.is_secondary() {
            let requests = Some(requests.clone());
            Secondary::spawn(&mut worker, shared.clone(), watch, None, requests)?;
        } else {
            shared.status.request_start()?;
            Primary::spawn(&mut worker, shared.clone(), watch, None)?;
        }
        Ok(Self {
            _worker: worker,
            requests,
            shared,
        })
    }

    /// Lets a secondary answer `request`.
    pub(crate) fn hand_over(&self, request: Request) {
        self.requests.push(request);
    }
}

/// A secondary that listens, and whose workload passes requests on to [`Internal`] endpoints.
///
/// Fields drop in order: the worker stops before the files and the name go.
pub(crate) struct Front {
    worker: Worker,
    device: Arc<Device>,
    _entry: Entry,
    pub(crate) shared: Arc<Shared>,
}

impl Front {
    /// Takes the name, and creates the `files`. It does not listen yet.
    #[inline(never)]
    pub(crate) fn new(
        name: &CStr,
        settings: &Settings,
        common: Common,
        workload: BoxedWorkload,
        files: fn(&Arc<Shared>) -> Result<KVec<Group>>,
    ) -> Result<Self> {
        check_namespace(name)?;
        let (registry, worker) = (Registry::get()?, new_worker!("tandem::front")?);
        let waker = worker.waker();
        let shared = Shared::new(check_name(name)?, settings, waker, common, Some(workload))?;
        let entry = Entry::new(registry.clone(), shared.clone())?;
        let device = Device::new(&registry.class, name, None, &files(&shared)?)?;
        let device = Arc::new(device, GFP_KERNEL)?;
        shared.status.set_device(Some(device.clone()));
        shared.log().result(settings);
        Ok(Self {
            worker,
            device,
            _entry: entry,
            shared,
        })
    }

    /// Creates an empty directory among its files.
    pub(crate) fn add_directory(&self, name: &CStr) -> Result<Directory> {
        Device::add_directory(&self.device, name)
    }

    /// Starts to listen, and waits for the worker's first run, which sets `state`.
    pub(crate) fn listen(&mut self) -> Result {
        let watch = Watch::new(Registry::get()?.fabric.clone(), self.worker.waker())?;
        Secondary::spawn(&mut self.worker, self.shared.clone(), watch, None, None)?;
        self.shared.run_worker();
        Ok(())
    }
}
