// SPDX-License-Identifier: GPL-2.0

//! The files in an endpoint's own directory.

use super::{format::OrEmpty, table::table};
use crate::{
    config::refuse,
    control::parse_bool,
    endpoint::{check_namespace, store_remote_info, Shared},
};
use kernel::{prelude::*, sync::Arc};
use tandem_protocol::wire::hello::Mode;

pub(super) struct EndpointFiles(pub(super) Arc<Shared>);

table! {
    for EndpointFiles, directory: None,
    source: |files| Some(&files.0.status),
    show: |status|
    read_only {
        "state" => status.state().word().to_str()?,
        "result" => status.result().word(),
        "error_code" => status.fault().map_or("none", |fault| fault.code.word()),
        "last_error" => OrEmpty(status.fault().map(|fault| fault.text)),
        "local_info" => OrEmpty(status.local_info()),
    }
    writable {
        "mode" => status.settings().mode.name(), store: store_setting,
        "count" => status.settings().count, store: store_setting,
        "size" => status.settings().size, store: store_setting,
        "depth" => status.settings().depth, store: store_setting,
        "run" => u8::from(status.is_running()), store: store_run,
        "remote_info" => OrEmpty(status.remote_info()), store: store_remote_info,
    }
}

impl EndpointFiles {
    /// Changes the setting that has the file's name.
    fn store_setting(&self, file: &str, value: &[u8]) -> Result {
        let (shared, name) = (&self.0, self.0.name());
        shared.status.change_settings(|settings| {
            settings.set(name, file, value)?;
            if (settings.mode == Mode::Channel) != shared.channel().is_some() {
                let mode = settings.mode.name();
                let why = "cannot switch to or from mode=channel after the endpoint is created";
                return Err(refuse(name, format_args!("mode={mode}: {why}")));
            }
            Ok(())
        })
    }

    fn store_run(&self, file: &str, value: &[u8]) -> Result {
        let (shared, name) = (&self.0, self.0.name());
        if !parse_bool(name, file, value)? {
            shared.status.request_stop();
            shared.run_worker();
            return Ok(());
        }
        let settings = shared.status.settings();
        if settings.is_secondary() {
            let why = "run=1: a secondary cannot start a check; write to the primary's run";
            return Err(refuse(name, why));
        }
        check_namespace(name)?;
        shared.status.request_start()?;
        if settings.is_manual {
            // Waits for the worker, so that `local_info` is ready when the write returns.
            shared.run_worker();
        }
        Ok(())
    }

    fn store_remote_info(&self, _file: &str, value: &[u8]) -> Result {
        store_remote_info(&self.0, value)
    }
}
