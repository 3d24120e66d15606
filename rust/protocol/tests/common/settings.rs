// SPDX-License-Identifier: GPL-2.0

//! Settings on the host.

use tandem_protocol::settings::{self, AllowList, Allowed, BadValue};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List(Vec<Allowed>);

impl AllowList for List {
    fn collect(entries: impl Iterator<Item = Allowed>) -> Option<Self> {
        Some(Self(entries.collect()))
    }

    fn entries(&self) -> &[Allowed] {
        &self.0
    }
}

pub type Settings = settings::Settings<List>;

/// Applies each `key=value` word of `line` to the defaults.
pub fn parse(line: &str) -> Result<Settings, BadValue<'_>> {
    let mut settings = Settings::default();
    for word in line.split_whitespace() {
        let (key, value) = word.split_once('=').unwrap();
        settings.set(key, value.as_bytes())?;
    }
    Ok(settings)
}
