// SPDX-License-Identifier: GPL-2.0

//! Completion statuses, events and reject reasons, each with a name and a likely cause.

/// Defines a type for the codes that an adapter or a peer reports. It is not an enum, because any
/// value can arrive.
///
/// The numbers are written out so that they can be looked up here and in the manual. Each is
/// checked at compile time against the C constant, whose name is `c_prefix` followed by the name
/// given here.
macro_rules! codes {
    (
        c_prefix = $prefix:ident;
        $(#[$doc:meta])*
        $type:ident { $($name:ident = $code:literal, $cause:literal;)* }
    ) => {
        kernel::macros::paste! {
            $(kernel::build_assert::static_assert!(rdma_sys::[<$prefix $name>] == $code);)*
        }

        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $type(pub(crate) u32);

        impl $type {
            $(
                #[doc = concat!("Likely cause: ", $cause, ".")]
                pub const $name: Self = Self($code);
            )*

            /// The number.
            pub const fn code(self) -> u32 {
                self.0
            }

            /// The name of the constant, which is its C name without the prefix, or `UNKNOWN`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    _ => "UNKNOWN",
                }
            }

            /// The most common reason for this code, as a phrase for a log line.
            pub const fn likely_cause(self) -> &'static str {
                match self {
                    $(Self::$name => $cause,)*
                    _ => "the specification does not define this code",
                }
            }
        }

        display!(for $type, |it, f| write!(f, "{} ({}): {}", it.0, it.name(), it.likely_cause()));
    };
}

codes! {
    c_prefix = IB_WC_;

    /// Why a work request failed.
    #[doc(alias = "ib_wc_status")]
    CompletionStatus {
        LOC_LEN_ERR = 1, "the peer sent a message larger than our receive buffers";
        LOC_QP_OP_ERR = 2, "the adapter found a work request inconsistent with its QP; on Soft-RoCE, a message was too large";
        LOC_EEC_OP_ERR = 3, "an end-to-end context failed, which an RC QP should never see";
        LOC_PROT_ERR = 4, "a local buffer is outside its key's memory region or protection domain";
        WR_FLUSH_ERR = 5, "the QP was already in the error state; on Soft-RoCE, the network stack may have refused a packet";
        MW_BIND_ERR = 6, "a memory registration or invalidation was refused";
        BAD_RESP_ERR = 7, "the peer answered with a packet of the wrong kind";
        LOC_ACCESS_ERR = 8, "the peer wrote with immediate data to memory that does not allow it";
        REM_INV_REQ_ERR = 9, "the peer refused the request: too long for its buffer, or its QP lacks the right";
        REM_ACCESS_ERR = 10, "the remote key is wrong or revoked, or the range or operation is outside its rights";
        REM_OP_ERR = 11, "the peer could not carry out the request; see its log";
        RETRY_EXC_ERR = 12, "the peer stopped answering: it is down or cut off, its QP is gone, or PSNs, MTU or GRH use disagree";
        RNR_RETRY_EXC_ERR = 13, "the peer has no receive posted";
        LOC_RDD_VIOL_ERR = 14, "a reliable datagram domain mismatch, which an RC QP should never see";
        REM_INV_RD_REQ_ERR = 15, "a bad reliable datagram request, which an RC QP should never see";
        REM_ABORT_ERR = 16, "the peer abandoned the operation";
        INV_EECN_ERR = 17, "a bad end-to-end context number, which an RC QP should never see";
        INV_EEC_STATE_ERR = 18, "a bad end-to-end context state, which an RC QP should never see";
        FATAL_ERR = 19, "the adapter failed; see its driver's log";
        RESP_TIMEOUT_ERR = 20, "a management datagram got no answer";
        GENERAL_ERR = 21, "the adapter gave no reason; see its driver's log";
    }
}

codes! {
    c_prefix = IB_EVENT_;

    /// An asynchronous event of a device, a port or a queue pair.
    #[doc(alias = "ib_event_type")]
    Event {
        CQ_ERR = 0, "a completion queue overflowed";
        QP_FATAL = 1, "the adapter could not go on with the QP; see its driver's log";
        QP_REQ_ERR = 2, "the peer sent an invalid request, such as more reads than agreed";
        QP_ACCESS_ERR = 3, "the peer used a wrong or revoked key, or went outside its bounds or rights";
        COMM_EST = 4, "data arrived before the QP was ready to send";
        SQ_DRAINED = 5, "the send queue has emptied, as asked";
        PATH_MIG = 6, "the QP moved to its alternate path";
        PATH_MIG_ERR = 7, "the peer migrated to a path that is not our alternate";
        DEVICE_FATAL = 8, "the adapter failed and needs a reset";
        PORT_ACTIVE = 9, "the port can carry traffic";
        PORT_ERR = 10, "the port's link went down";
        LID_CHANGE = 11, "the subnet manager gave the port another LID";
        PKEY_CHANGE = 12, "the subnet manager changed the port's partitions";
        SM_CHANGE = 13, "another subnet manager took over";
        SRQ_ERR = 14, "a shared receive queue failed";
        SRQ_LIMIT_REACHED = 15, "a shared receive queue is running low";
        QP_LAST_WQE_REACHED = 16, "a failed QP has stopped using its shared receive queue";
        CLIENT_REREGISTER = 17, "the subnet manager restarted";
        GID_CHANGE = 18, "an address was added to the port or removed";
        WQ_FATAL = 19, "a work queue failed";
        DEVICE_SPEED_CHANGE = 20, "the link's speed changed";
    }
}

codes! {
    c_prefix = IB_CM_REJ_;

    /// Why a connection was rejected: the reason code of the connection manager's REJ message.
    #[doc(alias = "ib_cm_rej_reason")]
    RejectReason {
        NO_QP = 1, "the peer has run out of queue pairs";
        NO_EEC = 2, "the peer has run out of end-to-end contexts";
        NO_RESOURCES = 3, "the peer has run out of memory or adapter resources";
        TIMEOUT = 4, "the peer gave up waiting for our answer";
        UNSUPPORTED = 5, "the peer does not support this request";
        INVALID_COMM_ID = 6, "the peer has forgotten this connection";
        INVALID_COMM_INSTANCE = 7, "the peer took the message for another connection's";
        INVALID_SERVICE_ID = 8, "the peer has no listener on that service";
        INVALID_TRANSPORT_TYPE = 9, "the peer's listener does not take RC queue pairs";
        STALE_CONN = 10, "the peer held a stale connection to this QP number and is dropping it; try again";
        RDC_NOT_EXIST = 11, "the peer has no such reliable datagram channel";
        INVALID_GID = 12, "the peer's port lacks the path's GID or P_Key";
        INVALID_LID = 13, "the peer refuses the path's LID";
        INVALID_SL = 14, "the peer refuses the service level";
        INVALID_TRAFFIC_CLASS = 15, "the peer refuses the traffic class";
        INVALID_HOP_LIMIT = 16, "the peer refuses the hop limit";
        INVALID_PACKET_RATE = 17, "the peer refuses the packet rate";
        INVALID_ALT_GID = 18, "the peer's adapter has no usable port with the alternate path's GID";
        INVALID_ALT_LID = 19, "the peer refuses the alternate path's LID";
        INVALID_ALT_SL = 20, "the peer refuses the alternate path's service level";
        INVALID_ALT_TRAFFIC_CLASS = 21, "the peer refuses the alternate path's traffic class";
        INVALID_ALT_HOP_LIMIT = 22, "the peer refuses the alternate path's hop limit";
        INVALID_ALT_PACKET_RATE = 23, "the peer refuses the alternate path's packet rate";
        PORT_CM_REDIRECT = 24, "the peer's connection manager is on another port";
        PORT_REDIRECT = 25, "the service is on another port of the peer";
        INVALID_MTU = 26, "the peer's port cannot carry the path's MTU";
        INSUFFICIENT_RESP_RESOURCES = 27, "the peer cannot serve that many reads at once";
        CONSUMER_DEFINED = 28, "the peer's program refused; see its log";
        INVALID_RNR_RETRY = 29, "the peer refuses the RNR retry count";
        DUPLICATE_LOCAL_COMM_ID = 30, "the peer already has a connection with our ID; try again";
        INVALID_CLASS_VERSION = 31, "the peer speaks another version of the CM protocol";
        INVALID_FLOW_LABEL = 32, "the peer refuses the flow label";
        INVALID_ALT_FLOW_LABEL = 33, "the peer refuses the alternate path's flow label";
        VENDOR_OPTION_NOT_SUPPORTED = 35, "the peer lacks a vendor option that the request needs";
    }
}
