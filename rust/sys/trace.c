// SPDX-License-Identifier: GPL-2.0
/* Shims for Tandem's tracepoints, which Rust cannot declare outside the kernel crate. */
#include "bindings.h"

#define CREATE_TRACE_POINTS
#include "trace.h"

/* Rust tests their keys in line. */
#ifdef CONFIG_TRACEPOINTS
EXPORT_SYMBOL_GPL(__tracepoint_tandem_frame_sent);
EXPORT_SYMBOL_GPL(__tracepoint_tandem_frame_received);
#endif

void rust_rdma_trace_frame(bool sent, u32 qpn, u32 len, u16 credits, u16 flags, u64 sequence, u64 acknowledged)
{
	if (sent)
		trace_tandem_frame_sent(qpn, len, credits, flags, sequence, acknowledged);
	else
		trace_tandem_frame_received(qpn, len, credits, flags, sequence, acknowledged);
}

void rust_rdma_trace_state(const char *endpoint, const char *state)
{
	trace_tandem_state(endpoint, state);
}
