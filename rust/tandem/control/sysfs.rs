// SPDX-License-Identifier: GPL-2.0

//! The files under `/sys/class/tandem/<endpoint>/`. `Documentation/ABI/` describes each.

use crate::{
    channel::Generations,
    config::{refuse, Shown},
    connection::{
        stats::{Totals, COUNTERS},
        view::View,
    },
    control::qp_files,
    endpoint::{check_namespace, store_remote_info, Shared, SysfsLayout},
};
use core::fmt::Write;
use kernel::{prelude::*, sync::Arc};
use rdma_support::sysfs::{Files, Group};
use tandem_protocol::wire::hello::Mode;

pub(crate) const LAYOUT: SysfsLayout = SysfsLayout {
    endpoint,
    connection,
};

const PERCENTILES: [(&CStr, u64); 4] = [
    (c"rtt_min_ns", 0),
    (c"rtt_p50_ns", 50),
    (c"rtt_p99_ns", 99),
    (c"rtt_max_ns", 100),
];

const STATS: [&CStr; COUNTERS.len() + PERCENTILES.len()] = {
    let (mut names, mut index) = ([c""; COUNTERS.len() + PERCENTILES.len()], 0);
    while index < names.len() {
        names[index] = match index.checked_sub(COUNTERS.len()) {
            None => COUNTERS[index],
            Some(rest) => PERCENTILES[rest].0,
        };
        index += 1;
    }
    names
};

/// Whose `stats/`, `path/` and `qp/` these are.
#[derive(Clone)]
enum Subject {
    Endpoint(Arc<Shared>),
    Connection(Arc<View>),
}

impl Subject {
    fn view(&self) -> Option<Arc<View>> {
        match self {
            Self::Endpoint(shared) => shared.status.latest_connection(),
            Self::Connection(view) => Some(view.clone()),
        }
    }

    fn totals(&self) -> Totals {
        match self {
            Self::Endpoint(shared) => shared.status.totals(),
            Self::Connection(view) => view.meter.read(),
        }
    }

    fn groups(self) -> Result<KVec<Group>> {
        let mut groups = KVec::new();
        groups.push(
            group(c"stats", &STATS, StatsFiles(self.clone()))?,
            GFP_KERNEL,
        )?;
        groups.push(
            group(c"path", PathFiles::NAMES, PathFiles(self.clone()))?,
            GFP_KERNEL,
        )?;
        groups.push(group(c"qp", qp_files::NAMES, QpFiles(self))?, GFP_KERNEL)?;
        Ok(groups)
    }
}

fn group(
    directory: &'static CStr,
    read_only: &'static [&'static CStr],
    files: impl Files,
) -> Result<Group> {
    Ok(Group {
        directory: Some(directory),
        read_only,
        writable: &[],
        files: Arc::new(files, GFP_KERNEL)?,
    })
}

struct StatsFiles(Subject);

impl Files for StatsFiles {
    fn show(&self, file: &str, out: &mut dyn Write) -> Result {
        let percentile = || {
            let Subject::Endpoint(shared) = &self.0 else {
                return None;
            };
            let (_, percent) = PERCENTILES
                .iter()
                .find(|(name, _)| name.to_bytes() == file.as_bytes())?;
            Some(shared.status.latency()?.percentile(*percent))
        };
        Ok(write!(
            out,
            "{}",
            self.0
                .totals()
                .by_name(file)
                .or_else(percentile)
                .unwrap_or(0)
        )?)
    }
}

struct PathFiles(Subject);

impl PathFiles {
    const NAMES: &[&CStr] = &[
        c"device", c"port", c"netdev", c"sgid", c"dgid", c"slid", c"dlid", c"pkey", c"mtu",
    ];
}

impl Files for PathFiles {
    fn show(&self, file: &str, out: &mut dyn Write) -> Result {
        let Some(view) = self.0.view() else {
            return Ok(());
        };
        let path = view.current_path();
        let lid = |lid: Option<rdma::Lid>| lid.map_or(0, rdma::Lid::get);
        Ok(match file {
            "device" => write!(out, "{}", path.port().device()),
            "port" => write!(out, "{}", path.port().number()),
            "netdev" => write!(out, "{}", path.source().netdev.unwrap_or(rdma::Text::EMPTY)),
            "sgid" => write!(out, "{}", qp_files::FullGid(path.source().gid)),
            "dgid" => write!(out, "{}", qp_files::FullGid(path.dgid())),
            "slid" => write!(out, "{:#x}", lid(path.slid())),
            "dlid" => write!(out, "{:#x}", lid(path.dlid())),
            "pkey" => write!(out, "{}", view.pkey),
            _ => write!(out, "{}", path.mtu()),
        }?)
    }
}

struct QpFiles(Subject);

impl Files for QpFiles {
    fn show(&self, file: &str, out: &mut dyn Write) -> Result {
        let attributes = self.0.view().and_then(|view| view.attributes());
        Ok(attributes.map_or(Ok(()), |attributes| qp_files::show(&attributes, file, out))?)
    }
}

struct ChannelFiles(Arc<Generations>);

impl Files for ChannelFiles {
    fn show(&self, file: &str, out: &mut dyn Write) -> Result {
        let value = match file {
            "generation" => self.0.history().0,
            "unacknowledged" => self.0.history().1,
            "unread" => self.0.backlog().0,
            _ => self.0.backlog().1,
        };
        Ok(write!(out, "{value}")?)
    }
}

struct EndpointFiles(Arc<Shared>);

impl EndpointFiles {
    fn run(&self, value: &[u8]) -> Result {
        let (shared, name) = (&self.0, self.0.name());
        let start = kernel::str::kstrtobool_bytes(value.trim_ascii());
        let start = start.map_err(|_| {
            refuse(
                name,
                format_args!("run={}: expected 0 or 1", Shown(value.trim_ascii())),
            )
        })?;
        let is_secondary = shared.status.settings().is_secondary();
        match (start, is_secondary) {
            (true, true) => Err(refuse(
                name,
                "run=1: a secondary starts no check; write it on the primary",
            )),
            (true, false) => {
                check_namespace(name)?;
                shared.status.request_start()?;
                // So that `local_info` is there when the write returns.
                if shared.status.settings().is_manual {
                    shared.run_worker();
                }
                Ok(())
            }
            (false, _) => {
                shared.status.request_stop();
                shared.run_worker();
                Ok(())
            }
        }
    }
}

impl Files for EndpointFiles {
    fn show(&self, file: &str, out: &mut dyn Write) -> Result {
        let status = &self.0.status;
        Ok(match file {
            "state" => out.write_str(status.state().word().to_str()?),
            "result" => out.write_str(status.result().word()),
            "error_code" => out.write_str(status.fault().map_or("none", |it| it.code.word())),
            "last_error" => status
                .fault()
                .map_or(Ok(()), |it| write!(out, "{}", it.text)),
            "local_info" => status.local_info().map_or(Ok(()), |it| write!(out, "{it}")),
            "remote_info" => status
                .remote_info()
                .map_or(Ok(()), |it| write!(out, "{it}")),
            "mode" => out.write_str(status.settings().mode.name()),
            "count" => write!(out, "{}", status.settings().count),
            "size" => write!(out, "{}", status.settings().size),
            "depth" => write!(out, "{}", status.settings().depth),
            _ => write!(out, "{}", u8::from(status.is_running())),
        }?)
    }

    fn store(&self, file: &str, value: &[u8]) -> Result {
        match file {
            "run" => return self.run(value),
            "remote_info" => return store_remote_info(&self.0, value),
            _ => {}
        }
        let name = self.0.name();
        self.0.status.change_settings(|settings| {
            settings.set(name, file, value)?;
            if (settings.mode == Mode::Channel) != self.0.channel().is_some() {
                let mode = settings.mode.name();
                return Err(refuse(
                    name,
                    format_args!(
                        "mode={mode}: an endpoint has a channel, or none, from its making"
                    ),
                ));
            }
            Ok(())
        })
    }
}

/// Every file that an endpoint has from the start.
fn endpoint(shared: &Arc<Shared>) -> Result<KVec<Group>> {
    let mut groups = Subject::Endpoint(shared.clone()).groups()?;
    let top = Group {
        directory: None,
        read_only: &[
            c"state",
            c"result",
            c"error_code",
            c"last_error",
            c"local_info",
        ],
        writable: &[c"mode", c"count", c"size", c"depth", c"run", c"remote_info"],
        files: Arc::new(EndpointFiles(shared.clone()), GFP_KERNEL)?,
    };
    groups.push(top, GFP_KERNEL)?;
    if let Some(generations) = shared.channel() {
        let files = group(
            c"channel",
            &[c"generation", c"unacknowledged", c"unread", c"undelivered"],
            ChannelFiles(generations.clone()),
        )?;
        groups.push(files, GFP_KERNEL)?;
    }
    Ok(groups)
}

/// The files of `connections/<number>/`.
fn connection(view: &Arc<View>) -> Result<KVec<Group>> {
    Subject::Connection(view.clone()).groups()
}
