// SPDX-License-Identifier: GPL-2.0

//! Making and removing endpoints.

pub(crate) mod log;
pub(crate) mod manual;
pub(crate) mod primary;
pub(crate) mod secondary;
pub(crate) mod status;

use crate::{
    channel::Generations,
    config::{refuse, Role, Settings},
    control::sysfs,
    endpoint::{primary::Primary, secondary::Secondary, status::Shared},
    fabric::{Fabric, Observer, Qp1Monitor, Watch},
};
use kernel::{
    new_mutex,
    prelude::*,
    str::CString,
    sync::{Arc, Mutex},
};
use rdma::{work::Work, Client};
use rdma_support::{
    chardev::{Major, Node},
    global::{Global, Publication},
    netns, new_worker,
    sysfs::{Class, Device},
    worker::Worker,
};
use tandem_protocol::wire::hello::{Mode, Name};

const MAX_ENDPOINTS: usize = 1024;

static SERVICES: Global<Services> = Global::empty();

/// What all endpoints share.
#[pin_data]
struct Services {
    fabric: Arc<Fabric>,
    class: Arc<Class>,
    major: Arc<Major>,
    #[pin]
    endpoints: Mutex<KVec<Arc<Shared>>>,
}

/// Endpoints can be made while this exists.
pub(crate) struct Registration {
    _services: Publication<Services>,
    _monitor: Work,
    _client: Client,
}

impl Registration {
    pub(crate) fn new(module: &'static ThisModule) -> Result<Self> {
        let fabric = Fabric::new()?;
        let client = Client::register(module, c"ib_tandem", Observer(fabric.clone()));
        let client = client.inspect_err(|error| pr_err!("{}\n", error))?;
        let monitor = Work::for_client(&client, Qp1Monitor::new(fabric.clone()))?;
        monitor.schedule();
        let services = try_pin_init!(Services {
            fabric,
            class: Class::new(c"tandem")?,
            major: Major::new::<crate::LocalModule>(c"tandem", MAX_ENDPOINTS as u32)?,
            endpoints <- new_mutex!(KVec::new()),
        });
        let services = SERVICES.publish(Arc::pin_init(services, GFP_KERNEL)?);
        Ok(Self {
            _services: services,
            _monitor: monitor,
            _client: client,
        })
    }
}

/// The channel of the endpoint called `name`.
pub(crate) fn find_channel(name: &CStr) -> Result<Arc<Generations>> {
    let services = SERVICES.get().ok_or(ENODEV)?;
    let endpoints = services.endpoints.lock();
    let shared = endpoints
        .iter()
        .find(|shared| *shared.log.name == *name)
        .ok_or(ENOENT)?;
    shared.generations.clone().ok_or(EOPNOTSUPP)
}

/// Checks a name that a user chose.
pub(crate) fn check_name(name: &CStr) -> Result<Name> {
    Name::new(name.to_bytes())
        .ok_or_else(|| refuse(name, "a name is 1 to 32 letters, digits, '_', '-' and '.'"))
}

/// Refuses a caller in another network namespace, who would take the host's network for its own.
pub(crate) fn check_namespace(name: &CStr) -> Result {
    if netns::is_initial() {
        return Ok(());
    }
    refuse(
        name,
        "network namespaces are not supported; Tandem uses only the host's, so do this there",
    );
    Err(EOPNOTSUPP)
}

/// An endpoint's place in the list, which keeps its name unique.
struct Listing(Arc<Services>, Arc<Shared>);

impl Listing {
    fn new(services: Arc<Services>, shared: Arc<Shared>) -> Result<Self> {
        let mut endpoints = services.endpoints.lock();
        if endpoints.iter().any(|other| other.name == shared.name) {
            refuse(&shared.log.name, "an endpoint of this name exists");
            return Err(EEXIST);
        }
        if endpoints.len() >= MAX_ENDPOINTS {
            refuse(
                &shared.log.name,
                format_args!("at most {MAX_ENDPOINTS} endpoints can exist"),
            );
            return Err(ENOSPC);
        }
        endpoints.push(shared.clone(), GFP_KERNEL)?;
        drop(endpoints);
        Ok(Self(services, shared))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let shared = &self.1;
        // The device's files hold `shared`, and removing them waits for calls that take its lock.
        let device = shared.status.lock().device.take();
        drop(device);
        if let Some(generations) = &shared.generations {
            generations.remove();
        }
        self.0
            .endpoints
            .lock()
            .retain(|other| !Arc::ptr_eq(other, shared));
    }
}

/// A running endpoint. Fields drop in order: the worker stops before its files and name go.
pub(crate) struct Endpoint {
    _worker: Worker,
    _node: Option<Node>,
    _listing: Listing,
    /// With `role=loopback`.
    _secondary: Option<KBox<Endpoint>>,
}

impl Endpoint {
    /// It does not wait for the fabric, but `state` is true when it returns.
    pub(crate) fn new(name: &CStr, settings: &Settings) -> Result<Self> {
        check_namespace(name)?;
        let mut secondary = None;
        if settings.role == Some(Role::Loopback) {
            let twin = match name.to_bytes() {
                b"tandem0" => CString::try_from(c"tandem1")?,
                _ => CString::try_from_fmt(fmt!("{}-secondary", name))?,
            };
            secondary = Some(KBox::new(
                Self::single(&twin, &settings.with_role(Role::Secondary))?,
                GFP_KERNEL,
            )?);
        }
        let mut endpoint = Self::single(name, settings)?;
        endpoint._secondary = secondary;
        Ok(endpoint)
    }

    fn single(name: &CStr, settings: &Settings) -> Result<Self> {
        let services = SERVICES.get().ok_or(ENODEV)?;
        let mut worker = new_worker!("tandem::endpoint")?;
        let generations = (settings.mode == Mode::Channel)
            .then(|| Generations::new(settings.peer_timeout()))
            .transpose()?;
        let shared = Shared::new(
            check_name(name)?,
            name.try_into()?,
            settings,
            worker.waker(),
            generations.clone(),
        )?;
        let listing = Listing::new(services.clone(), shared.clone())?;
        shared.log.outcome(settings);
        if !settings.is_secondary() {
            shared.order_start()?;
        }

        let node = generations
            .map(|generations| Node::new(&services.major, generations))
            .transpose()?;
        let device = Device::new(
            &services.class,
            name,
            node.as_ref(),
            &sysfs::endpoint(&shared)?,
        )?;
        let device = Arc::new(device, GFP_KERNEL)?;
        shared.status.lock().device = Some(device.clone());

        let watch = Watch::new(services.fabric.clone(), worker.waker())?;
        if settings.is_secondary() {
            let connections = Device::add_directory(&device, c"connections")?;
            worker.start(Secondary::new(shared, watch, connections)?)?;
        } else {
            worker.start(Primary::new(shared, watch))?;
        }
        worker.waker().wake_and_wait();
        Ok(Self {
            _worker: worker,
            _node: node,
            _listing: listing,
            _secondary: None,
        })
    }
}
