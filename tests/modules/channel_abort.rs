// SPDX-License-Identifier: GPL-2.0

//! Sends two transfers on the endpoint `near`. It aborts the first, and ends the second in good order.

#![forbid(unsafe_code)]

use kernel::prelude::*;
use tandem::Channel;

module! {
    type: Aborter,
    name: "channel_abort",
    description: "Aborts a transfer on a Tandem channel",
    license: "GPL",
}

struct Aborter;

impl kernel::Module for Aborter {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let channel = Channel::attach(c"near")?;
        channel.send(b"half")?;
        channel.abort();
        Channel::attach(c"near")?.send(b"whole")?;
        Ok(Self)
    }
}
