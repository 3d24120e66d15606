// SPDX-License-Identifier: GPL-2.0

//! The list of endpoints, and the module-wide objects that they use.

use super::Shared;
use crate::{
    channel::SharedChannel,
    config::refuse,
    connection::view::View,
    fabric::{Fabric, Observer, Qp1Monitor},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    ModuleMetadata,
};
use rdma::{work::Work, Client};
use rdma_support::{
    chardev::Major,
    compat::errno::EOPNOTSUPP,
    global::{Global, Publication},
    netns,
    sysfs::{Class, Group},
};
use tandem_protocol::wire::hello::Name;

const MAX_ENDPOINTS: usize = 1024;

static REGISTRY: Global<Registry> = Global::empty();

/// The functions that list the sysfs files. They are passed in, because `control` is a higher layer.
#[derive(Clone, Copy)]
pub(crate) struct SysfsLayout {
    /// The files of `/sys/class/tandem/<endpoint>/`.
    pub(crate) endpoint: fn(&Arc<Shared>) -> Result<KVec<Group>>,
    /// The files of `connections/<number>/` and `per_connection/<number>/`.
    pub(crate) connection: fn(&Arc<View>) -> Result<KVec<Group>>,
}

#[pin_data]
pub(super) struct Registry {
    pub(super) fabric: Arc<Fabric>,
    pub(super) class: Arc<Class>,
    pub(super) major: Arc<Major>,
    pub(super) sysfs: SysfsLayout,
    #[pin]
    endpoints: Mutex<KVec<Arc<Shared>>>,
}

impl Registry {
    pub(super) fn get() -> Result<Arc<Self>> {
        REGISTRY.get().ok_or(ENODEV)
    }
}

/// Endpoints can be made while this exists.
pub(crate) struct Registration {
    _registry: Publication<Registry>,
    _monitor: Work,
    _client: Client,
}

impl Registration {
    pub(crate) fn new<M: ModuleMetadata>(
        module: &'static ThisModule,
        sysfs: SysfsLayout,
    ) -> Result<Self> {
        let fabric = Fabric::new()?;
        let client = Client::register(module, c"ib_tandem", Observer(fabric.clone()));
        let client = client.inspect_err(|error| pr_err!("{}\n", error))?;
        let monitor = Work::for_client(&client, Qp1Monitor::new(fabric.clone()))?;
        monitor.schedule();
        let registry = try_pin_init!(Registry {
            fabric,
            class: Class::new(c"tandem")?,
            major: Major::new::<M>(c"tandem", MAX_ENDPOINTS as u32)?,
            sysfs,
            endpoints <- new_mutex!(KVec::new()),
        });
        Ok(Self {
            _registry: REGISTRY.publish(Arc::pin_init(registry, GFP_KERNEL)?),
            _monitor: monitor,
            _client: client,
        })
    }
}

/// The channel of the endpoint called `name`.
pub(super) fn find_channel(name: &CStr) -> Result<Arc<SharedChannel>> {
    let registry = Registry::get()?;
    let endpoints = registry.endpoints.lock();
    let shared = endpoints.iter().find(|shared| shared.name() == name);
    shared.ok_or(ENOENT)?.channel().cloned().ok_or(EOPNOTSUPP)
}

/// Checks the name that a user chose for an endpoint, and logs why it is refused.
pub(crate) fn check_name(name: &CStr) -> Result<Name> {
    Name::new(name.to_bytes())
        .ok_or_else(|| refuse(name, "a name is 1 to 32 letters, digits, '_', '-' and '.'"))
}

/// Refuses a caller outside the initial network namespace. Tandem would use the host's network, while
/// the caller would expect its own.
pub(crate) fn check_namespace(name: &CStr) -> Result {
    if netns::is_initial() {
        return Ok(());
    }
    refuse(
        name,
        "network namespaces are not supported; do this in the initial namespace",
    );
    Err(EOPNOTSUPP)
}

/// An endpoint's entry in the list, which reserves its name. Dropping it also removes the endpoint's
/// sysfs directory and ends its channel.
pub(super) struct Entry {
    registry: Arc<Registry>,
    shared: Arc<Shared>,
}

impl Entry {
    pub(super) fn new(registry: Arc<Registry>, shared: Arc<Shared>) -> Result<Self> {
        let (name, mut endpoints) = (shared.name(), registry.endpoints.lock());
        if endpoints.iter().any(|other| other.name() == name) {
            refuse(name, "an endpoint of this name exists");
            return Err(EEXIST);
        }
        if endpoints.len() >= MAX_ENDPOINTS {
            refuse(
                name,
                format_args!("at most {MAX_ENDPOINTS} endpoints can exist"),
            );
            return Err(ENOSPC);
        }
        endpoints.push(shared.clone(), GFP_KERNEL)?;
        drop(endpoints);
        Ok(Self { registry, shared })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // This breaks a reference cycle: the device's files hold `shared`.
        self.shared.status.set_device(None);
        if let Some(channel) = self.shared.channel() {
            channel.remove();
        }
        let mut endpoints = self.registry.endpoints.lock();
        endpoints.retain(|other| !Arc::ptr_eq(other, &self.shared));
    }
}
