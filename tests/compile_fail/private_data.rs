// SPDX-License-Identifier: GPL-2.0

//! The CM's private data is borrowed only for the callback. To keep it, copy it.

use rdma::{
    cm::{self, ListenHandler, Request, REJ_PRIVATE_DATA, REP_PRIVATE_DATA},
    qp::{self, SendQueue},
};

pub struct Keeper {
    pub kept: &'static [u8],
    pub copy: [u8; 8],
}

impl qp::Handler for Keeper {
    fn received(&mut self, _send: &mut SendQueue<'_>, _message: &[u8]) {}
}

impl cm::Handler for Keeper {
    fn replied(&mut self, private_data: &[u8; REP_PRIVATE_DATA]) -> kernel::error::Result {
        self.copy.copy_from_slice(&private_data[..8]);
        #[cfg(mistake = "keep_the_data_of_a_rep")]
        {
            self.kept = private_data;
            //~^ keep_the_data_of_a_rep error lifetime may not live long enough
        }
        Ok(())
    }

    fn rejected(&mut self, private_data: &[u8; REJ_PRIVATE_DATA]) {
        self.copy.copy_from_slice(&private_data[..8]);
        #[cfg(mistake = "keep_the_data_of_a_rej")]
        {
            self.kept = private_data;
            //~^ keep_the_data_of_a_rej error lifetime may not live long enough
        }
    }
}

impl ListenHandler for Keeper {
    fn request(&mut self, request: Request) {
        self.copy.copy_from_slice(&request.private_data()[..8]);
        #[cfg(mistake = "keep_the_data_of_a_req")]
        {
            self.kept = request.private_data();
            //~^ keep_the_data_of_a_req E0597 `request` does not live long enough
        }
    }
}
