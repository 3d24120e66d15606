// SPDX-License-Identifier: GPL-2.0

//! Parses addresses in the forms that `ibstat`, `ibv_devinfo`, `ip` and sysfs print.

use crate::{Address, Gid, Guid, Lid, PKey};
use core::{net::IpAddr, str::FromStr};

/// Why text could not be parsed. Its message says which forms are accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParseError {
    /// The text resembles no kind of address.
    Unknown,
    /// A number outside the unicast LIDs.
    Lid,
    /// Digits and dots that are not a valid IPv4 address.
    Ipv4,
    /// Text with colons that is not a valid GID, GUID or IPv6 address.
    Groups,
    /// An address with a port, prefix length or zone after it.
    Suffix,
    /// A zero, broadcast or multicast address.
    NotUnicast,
    /// Not a partition key.
    PKey,
    /// Not an address and a prefix length.
    Subnet,
    /// A subnet whose address has bits set beyond the prefix, such as `192.0.2.1/24`.
    HostBits,
}

impl ParseError {
    pub(crate) fn text(self) -> &'static str {
        match self {
            Self::Unknown => {
                "expected a LID (0x26), GID (fe80::2:c903:0:1), port GUID (0x0002c90300000001) \
                 or IP address; host names are not looked up"
            }
            Self::Lid => {
                "expected a unicast LID, 1 to 0xbfff; 0 means that no subnet manager has assigned \
                 one, and 0xc000 and above are multicast"
            }
            Self::Ipv4 => {
                "expected an IPv4 address of four numbers, 0 to 255, without leading zeros"
            }
            Self::Groups => {
                "expected a GID or IPv6 address of eight hexadecimal groups, or fewer with '::', \
                 or a GUID of four"
            }
            Self::Suffix => "expected an address alone, without a suffix such as :port or /prefix",
            Self::NotUnicast => {
                "expected one port's address, not a zero, broadcast or multicast one"
            }
            Self::PKey => "expected a P_Key, 0x0001 to 0xffff except 0x8000",
            Self::Subnet => "expected a subnet, such as 192.0.2.0/24 or 2001:db8::/64",
            Self::HostBits => {
                "this could mean one host or its subnet; leave out the /prefix, or write the \
                 subnet's first address"
            }
        }
    }
}

fn without_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

/// Like `from_str_radix`, but refuses a sign.
fn digits(text: &str, radix: u32) -> Option<u128> {
    u128::from_str_radix(text, radix)
        .ok()
        .filter(|_| !text.starts_with('+'))
}

fn gid(ip: IpAddr) -> Result<Address, ParseError> {
    let ip = ip.to_canonical();
    if ip.is_unspecified() || ip.is_multicast() || ip == IpAddr::from([255; 4]) {
        return Err(ParseError::NotUnicast);
    }
    Ok(Address::Gid(Gid::from(ip)))
}

fn guid(value: u64) -> Result<Address, ParseError> {
    match value {
        0 => Err(ParseError::NotUnicast),
        _ => Ok(Address::Guid(Guid(value))),
    }
}

/// Parses `0005:ad00:0003:0655` or `00:05:ad:00:00:03:06:55`.
fn grouped_guid(text: &str) -> Option<u64> {
    let width = match text.split(':').count() {
        4 => 4,
        8 => 2,
        _ => return None,
    };
    text.split(':').try_fold(0, |value: u64, group| {
        let group = digits(group, 16).filter(|_| group.len() == width)?;
        Some((value << (4 * width)) | group as u64)
    })
}

/// Parses a single number. The count of its digits decides whether it is a LID, a GUID or a GID.
fn number(text: &str) -> Result<Address, ParseError> {
    let (value, hex_digits) = match (without_0x(text), text.len()) {
        (Some(hex), _) => (digits(hex, 16), hex.len()),
        (None, 16 | 32) => (digits(text, 16), text.len()),
        (None, _) => (digits(text, 10), 0),
    };
    let value = value.ok_or(ParseError::Unknown)?;
    match hex_digits {
        // opensm prints GUIDs without their leading zeros.
        11..=16 => guid(value as u64),
        32 => gid(value.to_be_bytes().into()),
        17.. => Err(ParseError::Unknown),
        _ => {
            let lid = u16::try_from(value).ok().and_then(Lid::new);
            lid.map(Address::Lid).ok_or(ParseError::Lid)
        }
    }
}

/// Splits `fe80::1%eth0` or `[fe80::1%eth0]` into the address and the interface's name, if any.
pub fn split_zone(text: &str) -> (&str, Option<&str>) {
    let text = without_brackets(text.trim());
    match text.split_once('%') {
        Some((address, zone)) => (address, Some(zone)),
        None => (text, None),
    }
}

fn without_brackets(text: &str) -> &str {
    let inner = text
        .strip_prefix('[')
        .and_then(|text| text.strip_suffix(']'));
    inner.unwrap_or(text)
}

impl FromStr for Address {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = without_brackets(text.trim());

        // Try a GUID first: the IPv6 parser would also accept eight two-digit groups.
        if let Some(value) = grouped_guid(text) {
            return guid(value);
        }
        if let Ok(ip) = text.parse() {
            return gid(ip);
        }
        let before_suffix = text.split(['/', '%']).next().unwrap_or(text);
        if before_suffix.parse::<IpAddr>().is_ok() || text.parse::<core::net::SocketAddr>().is_ok()
        {
            Err(ParseError::Suffix)
        } else if text.contains(':') {
            Err(ParseError::Groups)
        } else if text.contains('.') && text.chars().all(|c| c == '.' || c.is_ascii_digit()) {
            Err(ParseError::Ipv4)
        } else {
            number(text)
        }
    }
}

impl FromStr for PKey {
    type Err = ParseError;

    /// Accepts `0x8001` and `32769`. Text such as `ffff`, which cannot be decimal, is hexadecimal.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let value = match without_0x(text) {
            Some(hex) => digits(hex, 16),
            None => digits(text, 10).or_else(|| digits(text, 16)),
        };
        let value = value.and_then(|value| u16::try_from(value).ok());
        value.and_then(PKey::new).ok_or(ParseError::PKey)
    }
}
