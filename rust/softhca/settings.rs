// SPDX-License-Identifier: GPL-2.0

//! The module's parameters. Those that can change at run time are in `edge/shim.c`.

#![forbid(unsafe_code)]

use crate::adapter::limits::{Limits, MAX_PORTS};
use crate::edge::Netdev;
use core::fmt::Arguments;
use kernel::prelude::*;
use rdma_support::text::Text;

rdma_support::text_params! {
    netdevs = "", "The Ethernet device of each port, such as eth0,eth1. '-' is a port without a cable, and '/' starts another adapter. Required";
    limits = "normal", "normal (default), or small: one SGE, no inline data and 32 requests a queue";
    dma = "virtual", "virtual (default), or strict: reach only what consumers have mapped and synced. That needs swiotlb=force";
}

/// What consumers' DMA mappings do.
#[derive(Clone, Copy)]
pub(crate) enum Dma {
    /// Nothing: a DMA address is the CPU's.
    Virtual,
    /// They go through the DMA API, to bounce buffers.
    Strict,
}

/// What one adapter's ports are plugged into.
pub(crate) struct Cabling {
    pub(crate) ports: KVec<Option<Netdev>>,
    pub(crate) node_guid: u64,
}

fn refuse(name: &str, value: &[u8], why: Arguments<'_>) -> Error {
    let value = value.escape_ascii();
    pr_err!(
        "{}\n",
        Text::<256>::new(format_args!("{name}=\"{value}\": {why}"))
    );
    EINVAL
}

pub(crate) fn chosen_limits() -> Result<Limits> {
    let value = limits.value()?;
    match value.to_bytes().trim_ascii() {
        name if name.eq_ignore_ascii_case(b"normal") => Ok(Limits::NORMAL),
        name if name.eq_ignore_ascii_case(b"small") => Ok(Limits::SMALL),
        other => Err(refuse("limits", other, format_args!("use normal or small"))),
    }
}

pub(crate) fn chosen_dma() -> Result<Dma> {
    let value = dma.value()?;
    match value.to_bytes().trim_ascii() {
        name if name.eq_ignore_ascii_case(b"virtual") => Ok(Dma::Virtual),
        name if name.eq_ignore_ascii_case(b"strict") => Ok(Dma::Strict),
        other => Err(refuse("dma", other, format_args!("use virtual or strict"))),
    }
}

/// The MAC address, with two bytes added at the end for the ports to count in.
fn node_guid(mac: [u8; 6]) -> u64 {
    let [a, b, c, d, e, f] = mac;
    u64::from_be_bytes([a, b, c, d, e, f, 0, 0])
}

pub(crate) fn cabling() -> Result<KVec<Cabling>> {
    let value = netdevs.value()?;
    let value = value.to_bytes().trim_ascii();
    let refuse = |why: Arguments<'_>| refuse("netdevs", value, why);

    let mut adapters = KVec::<Cabling>::new();
    for names in value.split(|&byte| byte == b'/') {
        let mut ports = KVec::new();
        for name in names.split(|&byte| byte == b',').map(<[u8]>::trim_ascii) {
            let shown = name.escape_ascii();
            let netdev =
                match name {
                    b"-" => None,
                    b"" => Err(refuse(format_args!(
                        "name each port's Ethernet device, as in eth0,eth1"
                    )))?,
                    _ => Some(Netdev::find(name).ok_or_else(|| {
                        refuse(format_args!("there is no Ethernet device {shown}"))
                    })?),
                };
            let mut taken = adapters.iter().flat_map(|other| &other.ports);
            if netdev.is_some() && (ports.contains(&netdev) || taken.any(|other| *other == netdev))
            {
                return Err(refuse(format_args!("{shown} can serve only one port")));
            }
            ports.push(netdev, GFP_KERNEL)?;
        }
        if ports.len() > MAX_PORTS {
            return Err(refuse(format_args!(
                "an adapter has at most {MAX_PORTS} ports"
            )));
        }
        let Some(first) = ports.iter().flatten().next() else {
            return Err(refuse(format_args!(
                "an adapter needs a cable, to take its GUID from"
            )));
        };
        let node_guid = node_guid(first.mac);
        if adapters.iter().any(|other| other.node_guid == node_guid) {
            return Err(refuse(format_args!(
                "two adapters would share a MAC address, and so a GUID"
            )));
        }
        adapters.push(Cabling { ports, node_guid }, GFP_KERNEL)?;
    }
    Ok(adapters)
}
