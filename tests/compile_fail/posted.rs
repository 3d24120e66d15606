// SPDX-License-Identifier: GPL-2.0

//! A posted slot or buffer belongs to the queue pair until its completion.

use rdma::{
    memory::{Buffer, Remote},
    qp::{Handler, SendQueue, Slot},
    Result,
};

pub fn send(mut slot: Slot<'_>) -> Result {
    slot[0] = 1;
    slot.post(1)?;
    #[cfg(mistake = "touch_a_posted_slot")]
    slot.fill(2);
    //~^ touch_a_posted_slot E0382 borrow of moved value: `slot`
    #[cfg(mistake = "free_a_posted_slot")]
    drop(slot);
    //~^ free_a_posted_slot E0382 use of moved value: `slot`
    #[cfg(mistake = "repost_a_posted_slot")]
    slot.post(1)?;
    //~^ repost_a_posted_slot E0382 use of moved value: `slot`
    Ok(())
}

pub fn send_after_filling(mut slot: Slot<'_>) -> Result {
    let bytes = &mut slot[..8];
    bytes.fill(1);
    slot.post(8)?;
    //~^ keep_a_pointer_into_a_posted_slot E0505 cannot move out of `slot` because it is borrowed
    #[cfg(mistake = "keep_a_pointer_into_a_posted_slot")]
    bytes.fill(2);
    Ok(())
}

pub fn write(send: &mut SendQueue<'_>, mut buffer: Buffer, remote: Remote) -> Result {
    buffer.segments_mut().for_each(|bytes| bytes.fill(1));
    send.write(buffer, remote)?;
    #[cfg(mistake = "touch_a_posted_buffer")]
    buffer.segments_mut().for_each(|bytes| bytes.fill(2));
    //~^ touch_a_posted_buffer E0382 borrow of moved value: `buffer`
    #[cfg(mistake = "free_a_posted_buffer")]
    drop(buffer);
    //~^ free_a_posted_buffer E0382 use of moved value: `buffer`
    #[cfg(mistake = "repost_a_posted_buffer")]
    send.read(buffer, remote)?;
    //~^ repost_a_posted_buffer E0382 use of moved value: `buffer`
    Ok(())
}

pub struct Reader {
    pub remote: Remote,
    pub message: &'static [u8],
    pub first: Option<u8>,
}

impl Handler for Reader {
    /// The library reposts the buffer of `message` when this returns.
    fn received(&mut self, _send: &mut SendQueue<'_>, message: &[u8]) {
        self.first = message.first().copied();
        #[cfg(mistake = "keep_a_receive_buffer")]
        let _ = core::mem::replace(&mut self.message, message);
        //~^ keep_a_receive_buffer E0521 borrowed data escapes
    }

    /// A buffer that has completed can be changed, and then posted again or freed.
    fn transferred(&mut self, send: &mut SendQueue<'_>, mut buffer: Buffer) {
        buffer.segments_mut().for_each(|bytes| bytes.fill(0));
        if let Err(refused) = send.read(buffer, self.remote) {
            drop(refused.1);
        }
    }
}
