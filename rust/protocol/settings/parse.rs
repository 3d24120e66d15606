// SPDX-License-Identifier: GPL-2.0

//! The parser: each setting's syntax and range.

use super::{
    AllowList, Allowed, BadValue, Expected, Role, Settings, KEYS, MAX_ALLOWED, MAX_CONNECTIONS,
};
use crate::wire::{
    hello::{Mode, MAX_DEPTH, MIN_TIMEOUT_MS},
    number, MAX_MESSAGE,
};
use core::ops::RangeInclusive;

const MAX_TIMEOUT_MS: u64 = 3_600_000;

fn within<T: TryFrom<u64>>(text: &str, range: RangeInclusive<u64>) -> Result<T, Expected> {
    number::parse(text)
        .filter(|value| range.contains(value))
        .and_then(|value| value.try_into().ok())
        .ok_or(Expected::Number(*range.start(), *range.end()))
}

fn size(text: &str) -> Result<u32, Expected> {
    let size = number::parse_size(text).filter(|&size| size <= MAX_MESSAGE as u64);
    Ok(size.ok_or(Expected::Size)? as u32)
}

/// The one of `all` whose name is `text`, in upper or lower case.
fn named<T: Copy>(text: &str, all: &[T], name: fn(T) -> &'static str) -> Option<T> {
    let mut all = all.iter().copied();
    all.find(|&value| name(value).eq_ignore_ascii_case(text))
}

fn role(text: &str) -> Result<Role, Expected> {
    named(text, Role::ALL, Role::name).ok_or(Expected::Role)
}

fn is_manual(text: &str) -> Result<bool, Expected> {
    let name = |is_manual| if is_manual { "manual" } else { "cm" };
    named(text, &[false, true], name).ok_or(Expected::Connect)
}

/// Parses an optional setting, which an empty text leaves unset.
fn optional<'a, T, E>(
    text: &'a str,
    parse: impl FnOnce(&'a str) -> Result<T, E>,
) -> Result<Option<T>, E> {
    (!text.is_empty()).then(|| parse(text)).transpose()
}

/// The part of a [`BadValue`] that the parser of one value supplies.
struct Error<'a> {
    entry: Option<&'a str>,
    expected: Expected,
}

impl<E: Into<Expected>> From<E> for Error<'_> {
    fn from(expected: E) -> Self {
        Self {
            entry: None,
            expected: expected.into(),
        }
    }
}

fn allow_list<L: AllowList>(text: &str) -> Result<L, Error<'_>> {
    let entries = text
        .split([',', ' ', '\n'])
        .filter(|entry| !entry.trim().is_empty());
    match entries.clone().count() {
        // A list of only commas must not come to mean "allow all".
        0 => return Err(Expected::List.into()),
        1..=MAX_ALLOWED => {}
        _ => return Err(Expected::ShorterList.into()),
    }
    for entry in entries.clone() {
        entry.parse::<Allowed>().map_err(|expected| Error {
            entry: Some(entry),
            expected,
        })?;
    }
    Ok(L::collect(entries.flat_map(str::parse)).ok_or(Expected::Memory)?)
}

impl<L: AllowList> Settings<L> {
    /// Changes the setting `key`. White space around `value` is ignored, and an empty value
    /// restores the default.
    ///
    /// # Errors
    ///
    /// If the setting does not take `value`. Nothing has changed then.
    pub fn set<'a>(&mut self, key: &'a str, value: &'a [u8]) -> Result<(), BadValue<'a>> {
        let value = value.trim_ascii();
        let default = KEYS.iter().find(|(name, _)| *name == key);
        let result = match (core::str::from_utf8(value), default) {
            (Ok(""), Some((_, default))) => self.assign(key, default),
            (Ok(text), _) => self.assign(key, text),
            (Err(_), _) => Err(Expected::Text.into()),
        };
        result.map_err(|Error { entry, expected }| BadValue {
            key,
            value,
            entry,
            expected,
        })
    }

    fn assign<'a>(&mut self, key: &str, text: &'a str) -> Result<(), Error<'a>> {
        match key {
            "role" => self.role = optional(text, role)?,
            "peer" => self.peer = optional(text, str::parse)?,
            "allow" => self.allow = optional(text, allow_list)?,
            "device" => self.device = optional(text, str::parse)?,
            "service" => self.service = within(text, 1..=u16::MAX.into())?,
            "mode" => self.mode = named(text, Mode::ALL, Mode::name).ok_or(Expected::Mode)?,
            "count" => self.count = within(text, 0..=u64::MAX)?,
            "size" => self.size = size(text)?,
            "depth" => self.depth = within(text, 1..=MAX_DEPTH as u64)?,
            "connections" => self.connections = within(text, 1..=MAX_CONNECTIONS as u64)?,
            "connect_timeout_ms" => self.connect_timeout_ms = within(text, 0..=u32::MAX.into())?,
            "peer_timeout_ms" => {
                self.peer_timeout_ms = within(text, MIN_TIMEOUT_MS.into()..=MAX_TIMEOUT_MS)?
            }
            "pkey" => self.pkey = optional(text, str::parse)?,
            "sl" => self.sl = optional(text, |text| within(text, 0..=15))?,
            "tos" => self.tos = optional(text, |text| within(text, 0..=255))?,
            "ack_timeout" => self.ack_timeout = optional(text, |text| within(text, 0..=31))?,
            "retry_count" => self.retry_count = within(text, 0..=7)?,
            "rnr_retry" => self.rnr_retry = within(text, 0..=7)?,
            "alt_peer" => self.alt_peer = optional(text, str::parse)?,
            "alt_device" => self.alt_device = optional(text, str::parse)?,
            "key" => self.key = optional(text, str::parse)?,
            "connect" => self.is_manual = is_manual(text)?,
            _ => return Err(Expected::KnownKey.into()),
        }
        Ok(())
    }
}
