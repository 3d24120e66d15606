// SPDX-License-Identifier: GPL-2.0

//! A successful completion has a length. A failed one has only its status.

use rdma::{
    qp::{Handler, SendQueue},
    Cause, Error,
};

pub struct Meter {
    pub bytes: usize,
    pub status: u32,
}

impl Handler for Meter {
    fn received(&mut self, _send: &mut SendQueue<'_>, message: &[u8]) {
        self.bytes = message.len();
    }

    fn closed(&mut self, reason: Error) {
        #[cfg(mistake = "length_of_a_failure")]
        let _len = reason.len();
        //~^ length_of_a_failure E0599 no method named `len`
        if let Cause::Completion(completion) = reason.cause() {
            #[cfg(mistake = "length_of_a_failed_completion")]
            let _len = completion.byte_len;
            //~^ length_of_a_failed_completion E0609 no field `byte_len` on type `CompletionStatus`
            self.status = completion.code();
        }
    }
}
