// SPDX-License-Identifier: GPL-2.0

//! Brings a client's channel back to its own path, so that both paths carry data again.

use super::{Entry, Node};
use crate::{
    endpoint::Shared,
    fabric::clock,
    socket::{
        paths,
        scout::{Question, Scout},
        NAME,
    },
};
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
};
use tandem_protocol::policy::lanes::home;

/// What [`Node::look_homewards`] leaves until the list is unlocked, since it waits for workers.
#[must_use]
pub(in crate::socket) struct Errand {
    finished: Option<Scout>,
    sent_home: Option<Arc<Shared>>,
}

impl Errand {
    pub(in crate::socket) fn finish(self) {
        self.sent_home.iter().for_each(|it| it.run_worker());
        drop(self.finished);
    }
}

impl Node {
    /// Keeps a scout on the channel's own path while it is away, and sends it after a scout that has
    /// arrived.
    #[inline(never)]
    pub(in crate::socket) fn look_homewards(&self, entry: &mut Entry) -> Errand {
        let (is_away, now) = (entry.channel.lane.is_away(), clock::now());
        let finished = entry.scout.take_if(|it| !is_away || it.has_arrived());
        let mut sent_home = None;
        if is_away && finished.is_some() {
            entry.channel.lane.send_home();
            entry.homing.returned(now);
            sent_home = Some(entry.endpoint.shared.clone());
        } else if is_away && entry.scout.is_none() && entry.homing.is_due(now) {
            // If memory is short, the next run tries again.
            entry.scout = self.scout(entry).ok();
        }
        Errand {
            finished,
            sent_home,
        }
    }

    #[inline(never)]
    fn scout(&self, entry: &Entry) -> Result<Scout> {
        let (channel, lane) = (entry.channel.clone(), &entry.channel.lane);
        let mut settings = KBox::new(entry.endpoint.shared.status.settings(), GFP_KERNEL)?;
        settings.set(NAME, "connect_timeout_ms", b"0")?;
        if let Some(address) = lane.told() {
            paths::set_alternate(&mut settings, address)?;
        }
        paths::keep_only(&mut settings, home(lane.place.index))?;
        let has_arrived = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        let question = Question {
            channel,
            has_arrived: has_arrived.clone(),
            timers: self.timers.clone(),
        };
        let question = KBox::new(question, GFP_KERNEL)?;
        Ok(Scout {
            _endpoint: self.start(entry.channel.number, &settings, question)?,
            has_arrived,
        })
    }
}
