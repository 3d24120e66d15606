// SPDX-License-Identifier: GPL-2.0

//! The channel as a connection's workload.

use super::{attachment::Attachment, Generations};
use crate::{
    connection::{
        prepare::{Prepared, QpSetup},
        session::{Session, SessionState},
        workload::{DataPath, DataReport, Persistent, Trigger, Workload},
    },
    fabric::fault::Fault,
};
use kernel::sync::Arc;
use rdma::qp::{QueuePair, SendQueue};
use tandem_protocol::{flow::Traffic, wire::hello::Hello};

impl Workload for Generations {
    fn create_qp(&self, mut setup: QpSetup<'_>) -> Result<Prepared, Fault> {
        let attachment = self.attach()?;
        attachment.fill_hello(&mut setup.hello);
        setup.finish(attachment)
    }

    fn as_persistent(&self) -> Option<&dyn Persistent> {
        Some(self)
    }
}

/// While this exists, the channel's users send on the connection's queue pair.
pub(super) struct Binding(Attachment);

impl Drop for Binding {
    fn drop(&mut self) {
        self.0.set_queue_pair(None);
    }
}

impl DataPath for Attachment {
    type Binding = Binding;

    #[inline(always)]
    fn advance(
        &mut self,
        session: &mut SessionState,
        send: &mut SendQueue<'_>,
        trigger: Trigger<'_>,
    ) {
        let framing = &mut session.framing;
        let result = self.with(|protocol| {
            match trigger {
                Trigger::Ready => protocol.connect(framing.link.frame_size()),
                Trigger::Frame(frame) => framing.receive(frame, protocol)?,
                Trigger::SendCompleted => protocol.send_completed(),
                Trigger::Kick => {}
            }
            framing.send_due(send, protocol, |protocol| protocol.take_signal());
            Ok(())
        });
        if let Some(Err(violation)) = result {
            session.end_with_violation(violation);
        }
    }

    fn report(&self, _traffic: &Traffic) -> DataReport {
        DataReport {
            acknowledged: Some(self.acknowledged()),
            ..DataReport::default()
        }
    }

    fn tick(&mut self) {
        self.with(|protocol| protocol.inbox.acknowledge_soon());
    }

    fn accept_reply(&mut self, theirs: &Hello) -> bool {
        self.pair_with_reply(theirs)
    }

    fn bind(qp: &Arc<QueuePair<Session<Self>>>) -> Option<Binding> {
        let attachment = qp.with_handler(|session| session.data_path.clone()).ok()?;
        attachment.set_queue_pair(Some(qp.clone()));
        Some(Binding(attachment))
    }
}
