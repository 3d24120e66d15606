// SPDX-License-Identifier: GPL-2.0

//! The files of `qp/`: what the adapter reports, decoded.

use core::fmt::{self, Display, Write};
use kernel::{prelude::CStr, time::Delta};
use rdma::{qp::Attributes, Gid};

/// A GID as `/sys/class/infiniband` shows it, so that the two compare equal.
pub(crate) struct FullGid(pub(crate) Gid);

impl Display for FullGid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups = core::net::Ipv6Addr::from(self.0 .0)
            .segments()
            .into_iter()
            .enumerate();
        groups.try_for_each(|(index, group)| {
            write!(f, "{}{group:04x}", if index == 0 { "" } else { ":" })
        })
    }
}

/// Shows nothing for what does not apply.
struct Maybe<T>(Option<T>);

impl<T: Display> Display for Maybe<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_ref().map_or(Ok(()), |value| value.fmt(f))
    }
}

struct Mac([u8; 6]);

impl Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, g] = self.0;
        write!(f, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
    }
}

/// In microseconds; 0 is for ever.
fn microseconds(time: Option<Delta>) -> i64 {
    time.map_or(0, Delta::as_micros_ceil)
}

/// Files that each path has, and `alt_` ones that are empty without an alternate.
macro_rules! files {
    (|$qp:ident| { $($name:literal => $value:expr,)* } |$path:ident| { $($path_name:literal => $path_value:expr,)* }) => {
        pub(crate) const NAMES: &[&CStr] = &[
            $(kernel::c_str!($name),)*
            $(kernel::c_str!($path_name), kernel::c_str!(concat!("alt_", $path_name)),)*
        ];

        pub(crate) fn show($qp: &Attributes, file: &str, out: &mut dyn Write) -> fmt::Result {
            let (path, file) = match file.strip_prefix("alt_") {
                Some(file) => ($qp.alternate, file),
                None => (Some($qp.path), file),
            };
            match (file, path) {
                $(($name, _) => write!(out, "{}", $value),)*
                $(($path_name, Some($path)) => write!(out, "{}", $path_value),)*
                _ => Ok(()),
            }
        }
    };
}

files! {
    |qp| {
        "qpn" => qp.qpn,
        "state" => qp.state,
        "dest_qpn" => qp.remote_qpn,
        "sq_psn" => qp.send_psn,
        "rq_psn" => qp.receive_psn,
        "path_mtu" => Maybe(qp.mtu),
        "path_mig_state" => qp.migration,
        "retry_count" => qp.retry_count,
        "rnr_retry" => qp.rnr_retry,
        "min_rnr_timer" => qp.min_rnr_timer,
        "min_rnr_timer_us" => microseconds(Some(qp.min_rnr_timer.duration())),
        "access" => qp.remote_access,
        "max_rd_atomic" => qp.reads,
        "max_dest_rd_atomic" => qp.peer_reads,
        "max_send_wr" => qp.sends,
        "max_recv_wr" => qp.receives,
        "max_send_sge" => qp.send_segments,
        "max_recv_sge" => qp.receive_segments,
        "max_inline_data" => qp.inline_size,
        "sq_draining" => u8::from(qp.draining),
        "rate_limit" => qp.rate_limit,
    }
    |path| {
        "port" => path.port,
        "pkey_index" => path.pkey_index,
        "ack_timeout" => path.ack_timeout,
        "ack_timeout_us" => microseconds(path.ack_timeout.duration()),
        "dlid" => Maybe(path.dlid),
        "src_path_bits" => path.source_path_bits,
        "dmac" => Maybe(path.dmac.map(Mac)),
        "sl" => path.service_level,
        "static_rate" => path.static_rate,
        "grh" => u8::from(path.grh.is_some()),
        "dgid" => Maybe(path.grh.map(|grh| FullGid(grh.dgid))),
        "sgid_index" => Maybe(path.grh.map(|grh| grh.sgid_index)),
        "flow_label" => Maybe(path.grh.map(|grh| grh.flow_label)),
        "hop_limit" => Maybe(path.grh.map(|grh| grh.hop_limit)),
        "traffic_class" => Maybe(path.grh.map(|grh| grh.traffic_class)),
    }
}
