// SPDX-License-Identifier: GPL-2.0

//! Puts its handlers on another module's device, and unloads without waiting for them to go.

#![forbid(unsafe_code)]

use kernel::prelude::*;
use rdma::{
    cm::{ListenHandler, Listener, Request, ServiceId},
    qp::{self, QueuePair, SendQueue},
    ProtectionDomain,
};

module! {
    type: Borrower,
    name: "rdma_borrower",
    description: "Borrows an RDMA device",
    license: "GPL",
}

rdma::text_params! {
    leak = "", "nothing, qp or listener";
}

struct Witness;

impl qp::Handler for Witness {
    fn received(&mut self, _send: &mut SendQueue<'_>, _message: &[u8]) {}
}

impl ListenHandler for Witness {
    fn request(&mut self, _request: Request) {}
}

impl Drop for Witness {
    fn drop(&mut self) {
        pr_info!("dropped a handler\n");
    }
}

struct Borrower {
    qp: Option<QueuePair<Witness, qp::Init>>,
    listener: Option<Listener>,
}

impl kernel::Module for Borrower {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let device = rdma_lender::device().ok_or(ENODEV)?;
        let (pd, port) = (
            ProtectionDomain::new(&device)?,
            device.port(1).ok_or(ENODEV)?,
        );
        let mut this = Self {
            qp: Some(QueuePair::new(
                &pd,
                &port,
                qp::Config::new(1, 1, 1),
                Witness,
            )?),
            listener: Some(Listener::new(&device, ServiceId::from_port(9), Witness)?),
        };
        match leak.value()?.to_str()? {
            "qp" => core::mem::forget(this.qp.take()),
            "listener" => core::mem::forget(this.listener.take()),
            _ => {}
        }
        Ok(this)
    }
}
