// SPDX-License-Identifier: GPL-2.0

//! The parsed settings, in the types of the `kernel` and `rdma` crates.

use super::{Allowed, Selector};
use core::{fmt, ops::Deref};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{cm::ServiceId, AckTimeout, PathOptions, Port, RetryCount, ServiceLevel};
use tandem_protocol::{
    policy::Route,
    settings::{AllowList, Conflict, Role, KEYS},
};

/// Logs why a request to `endpoint` is refused, and returns `EINVAL`.
pub(crate) fn refuse(endpoint: &CStr, why: impl fmt::Display) -> Error {
    pr_err!("{}: {}\n", endpoint, format_args!("{why}"));
    EINVAL
}

/// The entries of `allow`. They are shared, so that cloning the settings cannot fail.
#[derive(Clone)]
pub(crate) struct SharedList(Arc<KVec<Allowed>>);

impl AllowList for SharedList {
    fn collect(entries: impl Iterator<Item = Allowed>) -> Option<Self> {
        let mut list = KVec::new();
        for entry in entries {
            list.push(entry, GFP_KERNEL).ok()?;
        }
        Arc::new(list, GFP_KERNEL).ok().map(Self)
    }

    fn entries(&self) -> &[Allowed] {
        &self.0
    }
}

type Parsed = tandem_protocol::settings::Settings<SharedList>;

/// An endpoint's settings.
///
/// Most are read from the parsed values, through `Deref`. The public fields here are those that
/// need a type of the kernel's; they hide the parsed values of the same names.
#[derive(Clone)]
pub(crate) struct Settings {
    parsed: Parsed,
    pub(crate) device: Option<Selector>,
    pub(crate) alt_device: Option<Selector>,
    /// `pkey`, `sl`, `tos` and `service`.
    pub(crate) path: PathOptions,
    pub(crate) retry_count: RetryCount,
    pub(crate) rnr_retry: RetryCount,
}

impl Deref for Settings {
    type Target = Parsed;

    fn deref(&self) -> &Parsed {
        &self.parsed
    }
}

impl From<Parsed> for Settings {
    /// The parser has checked the ranges, so no conversion fails.
    fn from(parsed: Parsed) -> Self {
        let retries = |count| RetryCount::new(count).unwrap_or(RetryCount::MAX);
        let mut path = PathOptions::default();
        path.pkey = parsed.pkey;
        path.service_level = parsed.sl.and_then(ServiceLevel::new);
        path.traffic_class = parsed.tos;
        path.service = Some(ServiceId::from_port(parsed.service));
        Self {
            device: parsed.device.map(Selector),
            alt_device: parsed.alt_device.map(Selector),
            path,
            retry_count: retries(parsed.retry_count),
            rnr_retry: retries(parsed.rnr_retry),
            parsed,
        }
    }
}

/// Changes one parsed value, or logs why it is refused.
fn set(parsed: &mut Parsed, endpoint: &CStr, key: &str, value: &[u8]) -> Result {
    let result = parsed.set(key, value);
    result.map_err(|error| refuse(endpoint, error))
}

impl Settings {
    /// Parses and checks all settings, and logs the first error. `value_of` maps an index of
    /// [`KEYS`] to that setting's text.
    pub(crate) fn parse<V: Deref<Target = CStr>>(
        endpoint: &CStr,
        value_of: impl FnMut(usize) -> Result<V>,
    ) -> Result<Self> {
        Self::parse_with(endpoint, value_of, Parsed::check)
    }

    /// As [`Self::parse`], with another `check`.
    pub(super) fn parse_with<V: Deref<Target = CStr>>(
        endpoint: &CStr,
        mut value_of: impl FnMut(usize) -> Result<V>,
        check: impl FnOnce(&Parsed) -> Result<(), Conflict>,
    ) -> Result<Self> {
        let mut parsed = Parsed::default();
        for (index, (key, _)) in KEYS.iter().enumerate() {
            set(&mut parsed, endpoint, key, value_of(index)?.to_bytes())?;
        }
        check(&parsed).map_err(|error| refuse(endpoint, error))?;
        Ok(parsed.into())
    }

    /// Checks one value without regard to the other settings, and logs an error.
    pub(crate) fn check_value(endpoint: &CStr, key: &str, value: &[u8]) -> Result {
        set(&mut Parsed::default(), endpoint, key, value)
    }

    /// Changes one setting. An empty value restores the default. A bad value is logged, and
    /// changes nothing.
    pub(crate) fn set(&mut self, endpoint: &CStr, key: &str, value: &[u8]) -> Result {
        set(&mut self.parsed, endpoint, key, value)?;
        *self = self.parsed.clone().into();
        Ok(())
    }

    pub(crate) fn set_count(&mut self, count: u64) {
        self.parsed.count = count;
    }

    pub(crate) fn with_role(&self, role: Role) -> Self {
        let mut settings = self.clone();
        settings.parsed.role = Some(role);
        settings
    }

    /// See [`Parsed::into_sockets`].
    pub(crate) fn for_sockets(&self, role: Role) -> Self {
        self.parsed.clone().into_sockets(role).into()
    }

    /// The route other than `route`, if `alt_peer` is set.
    pub(crate) fn other(&self, route: Route) -> Option<Route> {
        self.alt_peer.map(|_| route.other())
    }

    /// Whether `device` is unset, or `test` holds for `device` or `alt_device`.
    pub(crate) fn selects(&self, test: impl Fn(&Selector) -> bool) -> bool {
        let selectors = [&self.device, &self.alt_device];
        self.device.is_none() || selectors.into_iter().flatten().any(test)
    }

    /// Whether a secondary accepts requests on `port`.
    pub(crate) fn serves(&self, port: &Port) -> bool {
        self.selects(|selector| selector.matches(port))
    }

    pub(crate) fn connect_timeout(&self) -> Option<Delta> {
        (self.connect_timeout_ms != 0).then(|| Delta::from_millis(self.connect_timeout_ms.into()))
    }

    pub(crate) fn peer_timeout(&self) -> Delta {
        Delta::from_millis(self.peer_timeout_ms.into())
    }

    pub(crate) fn ack_timeout(&self, port: &Port) -> AckTimeout {
        let delay = port.device().limits().ack_delay;
        AckTimeout::new(self.ack_timeout_above(delay.get())).unwrap_or(AckTimeout::MAX)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parsed.fmt(f)
    }
}
