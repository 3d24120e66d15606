// SPDX-License-Identifier: GPL-2.0

//! A short, seeded run of what the fuzz target `adapter` does.

mod common;

use common::random::for_each_seed;
use common::{host::RC, junk::Junk};
use std::collections::BTreeSet;

#[test]
fn junk_causes_no_panic_and_no_stray_access() {
    let (mut seen, mut runs) = (BTreeSet::new(), 0);
    for_each_seed(500, |random| {
        let mut junk = Junk::new(random.fork());
        for _ in 0..500 {
            junk.act();
        }
        junk.finish();

        runs += 1;
        for qp in junk.network.hosts.iter().map(|host| &host.qps[RC]) {
            let completions = qp.send_completions.iter().chain(&qp.receive_completions);
            let results =
                completions.map(|completion| completion.result.map(|success| success.opcode));
            seen.extend(results.map(|result| format!("{result:?}")));
            seen.extend(qp.events.iter().map(|event| format!("{event:?}")));
        }
    });
    // Junk that the first check always dropped would prove nothing. A full run must reach all 9
    // opcodes, all 11 errors, and the 5 events that a peer can cause on a QP that is ready to send.
    assert!(
        runs < 500 || seen.len() == 9 + 11 + 5,
        "reached only {seen:?}"
    );
}
