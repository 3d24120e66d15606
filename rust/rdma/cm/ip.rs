// SPDX-License-Identifier: GPL-2.0

//! The header that `rdma_cm` puts in the private data of a REQ.

use super::REQ_PRIVATE_DATA;
use crate::{
    device::LinkLayer,
    path::Path,
    runtime::{Cause, During, Phrase, Result},
};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The size of `struct cma_hdr`, which is private to `cma.c`.
const HEADER: usize = 36;

/// The start of the private data in every REQ of `rdma_cm`, which most RDMA programs use.
///
/// To reach such a program, connect to [`super::ServiceId::from_port`] with [`Self::encode`] as the
/// private data. To serve one, listen on that service, and [`Self::decode`] each request. A REP
/// has no such header.
#[doc(alias = "rdma_connect", alias = "cma_hdr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    /// The address that connects. The port only labels the connection.
    pub source: SocketAddr,
    /// The address that it connects to. An `rdma_cm` listener checks that this is an address of the
    /// netdev that the REQ came through, which on InfiniBand means IPoIB.
    pub destination: IpAddr,
}

impl IpHeader {
    /// Bytes of a REQ's private data that are left for the program.
    pub const PRIVATE_DATA: usize = REQ_PRIVATE_DATA - HEADER;

    /// The addresses of a RoCE path. An InfiniBand path has none.
    pub fn for_path(path: &Path, source_port: u16) -> Option<Self> {
        (path.port().link_layer() == LinkLayer::RoceV2).then(|| Self {
            source: SocketAddr::new(path.source().gid.ip(), source_port),
            destination: path.dgid().ip(),
        })
    }

    /// The header, followed by up to [`Self::PRIVATE_DATA`] bytes for the listener.
    ///
    /// # Errors
    ///
    /// - [`Cause::Limit`] if `private_data` is too long.
    /// - [`Cause::Mismatch`] if one address is IPv4 and the other IPv6.
    pub fn encode(&self, private_data: &[u8]) -> Result<[u8; REQ_PRIVATE_DATA]> {
        const STEP: Phrase = phrase!("making the rdma_cm header");
        let len = private_data.len();
        Cause::limit(
            phrase!("bytes of private data"),
            len,
            0..=Self::PRIVATE_DATA,
        )
        .during(STEP)?;
        let (version, source, destination) = match (self.source.ip(), self.destination) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                (4, from.to_ipv6_compatible(), to.to_ipv6_compatible())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => (6, from, to),
            _ => return Err(mismatch!("one address is IPv4, and the other IPv6").during(STEP)),
        };
        let mut bytes = [0; REQ_PRIVATE_DATA];
        bytes[1] = version << 4;
        bytes[2..4].copy_from_slice(&self.source.port().to_be_bytes());
        bytes[4..20].copy_from_slice(&source.octets());
        bytes[20..HEADER].copy_from_slice(&destination.octets());
        bytes[HEADER..][..len].copy_from_slice(private_data);
        Ok(bytes)
    }

    /// Splits a request's private data, if it starts with such a header. The addresses are only what
    /// the peer claims.
    pub fn decode(bytes: &[u8; REQ_PRIVATE_DATA]) -> Option<(Self, &[u8; Self::PRIVATE_DATA])> {
        let address = |field: &[u8]| match (bytes[0], bytes[1] >> 4) {
            (0, 4) => Some(IpAddr::V4(Ipv4Addr::from(*field.last_chunk::<4>()?))),
            (0, 6) => Some(IpAddr::V6(Ipv6Addr::from(*field.last_chunk::<16>()?))),
            _ => None,
        };
        let port = u16::from_be_bytes([bytes[2], bytes[3]]);
        let header = Self {
            source: SocketAddr::new(address(&bytes[4..20])?, port),
            destination: address(&bytes[20..HEADER])?,
        };
        Some((header, bytes.last_chunk()?))
    }
}
