// SPDX-License-Identifier: GPL-2.0

//! An endpoint's settings, and the one parser for parameters, configfs and sysfs.

// A complaint must not need memory.
#![allow(clippy::result_large_err)]

use crate::config::{Allowed, PeerName, Selector};
use core::{fmt, ops::RangeInclusive};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{AckTimeout, Path, PathOptions, RetryCount, ServiceLevel, Text};
use tandem_protocol::wire::{
    hello::{Mode, MIN_TIMEOUT_MS},
    number,
    refusal::{Reason, Refusal},
    MAX_MESSAGE,
};

const MAX_ALLOWED: usize = 32;
const MAX_TIMEOUT_MS: u64 = 3_600_000;

macro_rules! declare {
    ($($index:literal $name:ident $default:literal $description:literal;)*) => {
        mod parameters {
            rdma::text_params! { $($name = $default, $description;)* }
        }
        static PARAMETERS: &[&rdma::TextParam] = &[$(&parameters::$name),*];

        /// Each setting's name and default.
        pub(crate) const KEYS: &[(&str, &str)] = &[$((stringify!($name), $default)),*];
    };
}
with_keys!(declare);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Primary,
    Secondary,
    Loopback,
}

impl Role {
    const ALL: &[Self] = &[Self::Primary, Self::Secondary, Self::Loopback];

    fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Secondary => "secondary",
            Self::Loopback => "loopback",
        }
    }
}

/// One of a primary's two ways to its peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// `peer` and `device`.
    Main,
    /// `alt_peer` and `alt_device`.
    Alternate,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) role: Option<Role>,
    pub(crate) peer: Option<PeerName>,
    allow: Option<Arc<KVec<Allowed>>>,
    pub(crate) device: Option<Selector>,
    pub(crate) alt_peer: Option<PeerName>,
    pub(crate) alt_device: Option<Selector>,
    pub(crate) is_manual: bool,
    pub(crate) service: u16,
    pub(crate) mode: Mode,
    pub(crate) count: u64,
    pub(crate) size: u32,
    pub(crate) depth: usize,
    connect_timeout_ms: u32,
    pub(crate) peer_timeout_ms: u32,
    pub(crate) path: PathOptions,
    ack_timeout: Option<AckTimeout>,
    pub(crate) retry_count: RetryCount,
    pub(crate) rnr_retry: RetryCount,
}

/// What a value should have been.
type Expected = Text<200>;

fn within<T: TryFrom<u64>>(text: &str, range: RangeInclusive<u64>) -> Result<T, Expected> {
    let value = number::parse(text).filter(|value| range.contains(value));
    let (min, max) = range.into_inner();
    value
        .and_then(|value| value.try_into().ok())
        .ok_or_else(|| Text::new(format_args!("expected a number from {min} to {max}")))
}

/// A number that one of the library's types checks.
fn checked<T>(text: &str, new: fn(u8) -> Option<T>, max: u8) -> Result<T, Expected> {
    new(within(text, 0..=max.into())?).ok_or(Text::EMPTY)
}

fn one_of<T: Copy>(text: &str, all: &[T], name: fn(T) -> &'static str) -> Result<T, Expected> {
    let found = all
        .iter()
        .copied()
        .find(|&value| name(value).eq_ignore_ascii_case(text));
    found.ok_or_else(|| {
        let mut expected = Text::new("expected");
        for (index, &value) in all.iter().enumerate() {
            let joint = match index {
                0 => "",
                _ if index + 1 == all.len() => " or",
                _ => ",",
            };
            expected = Text::new(format_args!("{expected}{joint} {}", name(value)));
        }
        expected
    })
}

fn connect_word(is_manual: bool) -> &'static str {
    if is_manual {
        "manual"
    } else {
        "cm"
    }
}

fn address_list(text: &str) -> Result<Arc<KVec<Allowed>>, Expected> {
    let entries = text
        .split([',', ' ', '\n'])
        .filter(|entry| !entry.trim().is_empty());
    match entries.clone().count() {
        // A list of only commas must not turn into "everybody".
        0 => return Err(Text::new("expected a comma list of addresses")),
        1..=MAX_ALLOWED => {}
        _ => {
            return Err(Text::new(format_args!(
                "expected at most {MAX_ALLOWED} addresses"
            )))
        }
    }
    let (mut list, no_memory) = (KVec::new(), |_| Text::new("out of memory"));
    for entry in entries {
        let complain = |error| Text::new(format_args!("{}: {error}", Shown(entry.as_bytes())));
        list.push(entry.parse().map_err(complain)?, GFP_KERNEL)
            .map_err(no_memory)?;
    }
    Arc::new(list, GFP_KERNEL).map_err(no_memory)
}

/// A user's value, made safe for the log.
pub(crate) struct Shown<'a>(pub(crate) &'a [u8]);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, rest) = self.0.split_at(self.0.len().min(80));
        write!(
            f,
            "{}{}",
            start.escape_ascii(),
            if rest.is_empty() { "" } else { "..." }
        )
    }
}

/// Logs why `endpoint`'s settings are refused.
pub(crate) fn refuse(endpoint: &CStr, why: impl fmt::Display) -> Error {
    pr_err!("{}: {}\n", endpoint, format_args!("{why}"));
    EINVAL
}

impl Settings {
    /// Reads every setting from `value_of` its index. Each failure is logged.
    pub(crate) fn parse<V: core::ops::Deref<Target = CStr>>(
        endpoint: &CStr,
        mut value_of: impl FnMut(usize) -> Result<V>,
    ) -> Result<Self> {
        let mut settings = Self::blank();
        for (index, (key, _)) in KEYS.iter().enumerate() {
            settings.set(endpoint, key, value_of(index)?.to_bytes())?;
        }
        if let Some(why) = settings.conflict() {
            return Err(refuse(endpoint, why));
        }
        match (settings.role, settings.peer, settings.allowed().first()) {
            (Some(Role::Primary), None, _) if !settings.is_manual => Err(refuse(
                endpoint,
                "role=primary needs peer=: the secondary's LID, GID, port GUID or IP address",
            )),
            (Some(Role::Secondary | Role::Loopback) | None, Some(peer), _) => Err(refuse(
                endpoint,
                format_args!(
                    "peer={peer}: only for role=primary; a secondary limits its peers with allow="
                ),
            )),
            (Some(Role::Primary), _, Some(&first)) => Err(refuse(
                endpoint,
                format_args!(
                    "allow={first}: only for role=secondary; a primary names its peer with peer="
                ),
            )),
            _ => Ok(settings),
        }
    }

    /// Why the alternate path or `connect=manual` does not go with the rest.
    fn conflict(&self) -> Option<&'static str> {
        let has_alternate = self.alt_peer.is_some() || self.alt_device.is_some();
        Some(if self.is_manual && self.mode == Mode::Channel {
            "connect=manual: only for checks; mode=channel needs the CM to reconnect"
        } else if self.is_manual && (self.peer.is_some() || has_alternate) {
            "connect=manual: takes no peer, alt_peer or alt_device; the address comes from remote_info"
        } else if self.alt_peer.is_some() && self.role != Some(Role::Primary) {
            "alt_peer: only for role=primary; a secondary takes the alternate path that it is given"
        } else if has_alternate && self.alt_peer.is_none() && !self.is_secondary() {
            "alt_device needs alt_peer=: the secondary's address on the alternate path"
        } else {
            return None;
        })
    }

    /// The module's parameters, unless they give no role.
    pub(crate) fn from_parameters() -> Result<Option<Self>> {
        let settings = Self::parse(c"tandem0", |index| PARAMETERS[index].value())?;
        Ok(settings.role.map(|_| settings))
    }

    /// Values for [`Self::set`] to replace. The defaults are in the list of keys.
    pub(crate) fn blank() -> Self {
        Self {
            role: None,
            peer: None,
            allow: None,
            device: None,
            alt_peer: None,
            alt_device: None,
            is_manual: false,
            service: 0,
            mode: Mode::Ping,
            count: 0,
            size: 0,
            depth: 0,
            connect_timeout_ms: 0,
            peer_timeout_ms: 0,
            path: PathOptions::default(),
            ack_timeout: None,
            retry_count: RetryCount::MAX,
            rnr_retry: RetryCount::MAX,
        }
    }

    /// Changes one setting; an empty value means its default. A bad one is logged and changes nothing.
    pub(crate) fn set(&mut self, endpoint: &CStr, key: &str, value: &[u8]) -> Result {
        let value = value.trim_ascii();
        let default = KEYS.iter().find(|(name, _)| *name == key).ok_or(ENOENT)?.1;
        let text = core::str::from_utf8(value).map_err(|_| Text::new("expected UTF-8 text"));
        text.and_then(|text| self.assign(key, if text.is_empty() { default } else { text }))
            .map_err(|expected| {
                refuse(endpoint, format_args!("{key}={}: {expected}", Shown(value)))
            })
    }

    fn assign(&mut self, key: &str, text: &str) -> Result<(), Expected> {
        match key {
            _ if text.is_empty() => {}
            "role" => self.role = Some(one_of(text, Role::ALL, Role::name)?),
            "peer" => self.peer = Some(text.parse()?),
            "allow" => self.allow = Some(address_list(text)?),
            "device" => self.device = Some(text.parse().map_err(Text::new)?),
            "alt_peer" => self.alt_peer = Some(text.parse()?),
            "alt_device" => self.alt_device = Some(text.parse().map_err(Text::new)?),
            "connect" => self.is_manual = one_of(text, &[false, true], connect_word)?,
            "service" => self.service = within(text, 1..=u16::MAX.into())?,
            "mode" => self.mode = one_of(text, Mode::ALL, Mode::name)?,
            "count" => self.count = within(text, 0..=u64::MAX)?,
            "size" => {
                let size = number::parse_size(text).filter(|&size| size <= MAX_MESSAGE as u64);
                self.size =
                    size.ok_or(Text::new("expected 0 to 1M bytes, such as 64 or 64k"))? as u32;
            }
            "depth" => self.depth = within(text, 1..=1024)?,
            "connect_timeout_ms" => self.connect_timeout_ms = within(text, 0..=u32::MAX.into())?,
            "peer_timeout_ms" => {
                self.peer_timeout_ms = within(text, MIN_TIMEOUT_MS.into()..=MAX_TIMEOUT_MS)?
            }
            "pkey" => self.path.pkey = Some(text.parse().map_err(Text::new)?),
            "sl" => {
                self.path.service_level =
                    Some(checked(text, ServiceLevel::new, ServiceLevel::MAX.get())?)
            }
            "tos" => self.path.traffic_class = Some(within(text, 0..=255)?),
            "ack_timeout" => {
                self.ack_timeout = Some(checked(text, AckTimeout::new, AckTimeout::MAX.get())?)
            }
            "retry_count" => {
                self.retry_count = checked(text, RetryCount::new, RetryCount::MAX.get())?
            }
            "rnr_retry" => self.rnr_retry = checked(text, RetryCount::new, RetryCount::MAX.get())?,
            _ => return Err(Text::new("no such setting")),
        }
        Ok(())
    }

    pub(crate) fn with_role(&self, role: Role) -> Self {
        Self {
            role: Some(role),
            ..self.clone()
        }
    }

    pub(crate) fn is_secondary(&self) -> bool {
        self.role == Some(Role::Secondary)
    }

    /// The route that is not `route`, if there is one.
    pub(crate) fn other(&self, route: Route) -> Option<Route> {
        self.alt_peer.map(|_| match route {
            Route::Main => Route::Alternate,
            Route::Alternate => Route::Main,
        })
    }

    /// Whether a secondary takes requests on `port`.
    pub(crate) fn serves(&self, port: &rdma::Port) -> bool {
        let mut selectors = [self.device, self.alt_device].into_iter().flatten();
        self.device.is_none() || selectors.any(|selector| selector.matches(port))
    }

    fn allowed(&self) -> &[Allowed] {
        self.allow.as_ref().map_or(&[], |list| list)
    }

    pub(crate) fn allows(&self, path: &Path) -> bool {
        self.allow.is_none() || self.allowed().iter().any(|entry| entry.admits(path))
    }

    /// Whether a secondary takes a request along `path`.
    pub(crate) fn admit(&self, path: &Path) -> Result<(), Refusal> {
        let mut selectors = [self.device, self.alt_device].into_iter().flatten();
        if !self.allows(path) {
            return Err(Reason::NotAllowed.into());
        }
        if self.device.is_some() && !selectors.any(|selector| selector.admits(path)) {
            return Err(Reason::WrongPort.into());
        }
        match self.path.pkey {
            Some(pkey) if !pkey.is_same_partition(path.pkey()) => {
                Err(Refusal::new(Reason::WrongPartition, pkey.get().into()))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn connect_timeout(&self) -> Option<Delta> {
        (self.connect_timeout_ms != 0).then(|| Delta::from_millis(self.connect_timeout_ms.into()))
    }

    pub(crate) fn peer_timeout(&self) -> Delta {
        Delta::from_millis(self.peer_timeout_ms.into())
    }

    pub(crate) fn ack_timeout(&self) -> AckTimeout {
        let tries = i64::from(self.retry_count.get()) + 1;
        let each = Delta::from_nanos(self.peer_timeout().as_nanos() / 2 / tries);
        self.ack_timeout.unwrap_or(AckTimeout::at_most(each))
    }
}

/// The settings in effect, for the log.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn optional(
            f: &mut fmt::Formatter<'_>,
            key: &str,
            value: Option<impl fmt::Display>,
        ) -> fmt::Result {
            value.map_or(Ok(()), |value| write!(f, " {key}={value}"))
        }
        write!(f, "role={}", self.role.map_or("", Role::name))?;
        optional(f, "peer", self.peer)?;
        for (index, address) in self.allowed().iter().enumerate() {
            write!(f, "{}{}", if index == 0 { " allow=" } else { "," }, address)?;
        }
        optional(f, "device", self.device)?;
        optional(f, "alt_peer", self.alt_peer)?;
        optional(f, "alt_device", self.alt_device)?;
        optional(f, "connect", self.is_manual.then_some(connect_word(true)))?;
        write!(f, " service={} mode={}", self.service, self.mode.name())?;
        if !self.is_secondary() && self.mode != Mode::Channel {
            write!(f, " count={} size={}", self.count, self.size)?;
        }
        write!(
            f,
            " depth={} connect_timeout_ms={}",
            self.depth, self.connect_timeout_ms
        )?;
        write!(f, " peer_timeout_ms={}", self.peer_timeout_ms)?;
        optional(f, "pkey", self.path.pkey)?;
        optional(f, "sl", self.path.service_level)?;
        optional(f, "tos", self.path.traffic_class)?;
        write!(
            f,
            " ack_timeout={} retry_count={}",
            self.ack_timeout(),
            self.retry_count
        )?;
        write!(f, " rnr_retry={}", self.rnr_retry)
    }
}
