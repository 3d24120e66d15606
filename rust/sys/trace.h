/* SPDX-License-Identifier: GPL-2.0 */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM tandem

#if !defined(TANDEM_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define TANDEM_TRACE_H

#include <linux/tracepoint.h>

DECLARE_EVENT_CLASS(tandem_frame,
	TP_PROTO(u32 qpn, u32 len, u16 credits, u16 flags, u64 sequence, u64 acknowledged),
	TP_ARGS(qpn, len, credits, flags, sequence, acknowledged),
	TP_STRUCT__entry(
		__field(u64, sequence)
		__field(u64, acknowledged)
		__field(u32, qpn)
		__field(u32, len)
		__field(u16, credits)
		__field(u16, flags)
	),
	TP_fast_assign(
		__entry->sequence = sequence;
		__entry->acknowledged = acknowledged;
		__entry->qpn = qpn;
		__entry->len = len;
		__entry->credits = credits;
		__entry->flags = flags;
	),
	TP_printk("qpn=%#x len=%u credits=%u flags=%#x sequence=%llu acknowledged=%llu", __entry->qpn,
		  __entry->len, __entry->credits, __entry->flags, __entry->sequence, __entry->acknowledged)
);

DEFINE_EVENT(tandem_frame, tandem_frame_sent,
	TP_PROTO(u32 qpn, u32 len, u16 credits, u16 flags, u64 sequence, u64 acknowledged),
	TP_ARGS(qpn, len, credits, flags, sequence, acknowledged)
);

DEFINE_EVENT(tandem_frame, tandem_frame_received,
	TP_PROTO(u32 qpn, u32 len, u16 credits, u16 flags, u64 sequence, u64 acknowledged),
	TP_ARGS(qpn, len, credits, flags, sequence, acknowledged)
);

TRACE_EVENT(tandem_state,
	TP_PROTO(const char *endpoint, const char *state),
	TP_ARGS(endpoint, state),
	TP_STRUCT__entry(
		__string(endpoint, endpoint)
		__string(state, state)
	),
	TP_fast_assign(
		__assign_str(endpoint);
		__assign_str(state);
	),
	TP_printk("endpoint=%s state=%s", __get_str(endpoint), __get_str(state))
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
