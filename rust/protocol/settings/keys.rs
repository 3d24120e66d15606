// SPDX-License-Identifier: GPL-2.0

//! The list of settings. The module parameters and the configfs attributes are generated from it.

/// Invokes the macro `$callback` with each setting's index in [`KEYS`], name, default and
/// description. `modinfo` shows the description.
#[macro_export]
macro_rules! with_keys {
    ($callback:ident) => {
        $callback! {
            0 role "" "primary, secondary or loopback (default: no endpoint)";
            1 peer "" "Primary only: the LID, GID, port GUID or IP address to reach; fe80::2%eth0 also names the netdev";
            2 allow "" "Secondary only: comma-separated list of up to 32 addresses or subnets that may connect (default: all)";
            3 device "" "RDMA device, device/port or netdev; a netdev also confines the endpoint to its VLAN or partition (default: the port that reaches the peer; on a secondary, all ports)";
            4 service "7470" "Service number, 1 to 65535 (default 7470)";
            5 mode "ping" "ping, stream, read, write or channel (default ping)";
            6 count "1000" "Messages in a check; 0 runs until stopped (default 1000)";
            7 size "64" "Bytes in each message of a check, 0 to 1M (default 64)";
            8 depth "64" "Maximum sends in flight on each connection of a check or a channel, 1 to 1024 (default 64)";
            9 connect_timeout_ms "0" "Give up after this many ms without a connection; 0 keeps trying (default 0)";
            10 peer_timeout_ms "5000" "Disconnect after this many ms of silence from the peer, 100 to 3600000 (default 5000)";
            11 pkey "" "Use only the partition of this P_Key (default: the port's first on a primary, and all on a secondary)";
            12 sl "" "Service level, 0 to 15 (default: the subnet administrator's choice, or on RoCE the netdev's priority for tos)";
            13 tos "" "Traffic class or IP type of service, 0 to 255 (default 0)";
            14 ack_timeout "" "Resend after 4.096 us * 2^n, 0 (never) to 31 (default: the longest with which all retries fit in half of peer_timeout_ms)";
            15 retry_count "6" "Retries after an ACK timeout, 0 to 7 (default 6)";
            16 rnr_retry "7" "Retries after a receiver-not-ready NAK, 0 to 7; 7 means no limit (default 7)";
            17 alt_peer "" "Primary only: the secondary's address on the alternate path (default: none)";
            18 alt_device "" "The port of the alternate path, in the syntax of device (default: another port that reaches alt_peer); on a secondary, a second port to listen on";
            19 connect "cm" "cm, or manual: exchange local_info and remote_info in sysfs (default cm)";
            20 key "" "The description of a logon or user key in the caller's keyring; only peers with the same secret may connect (default: none)";
            21 connections "1" "QPs in a check, or channels to each peer of the sockets, 1 to 64 (default 1)";
        }
    };
}

macro_rules! names_and_defaults {
    ($($index:literal $name:ident $default:literal $description:literal;)*) => {
        &[$((stringify!($name), $default)),*]
    };
}

/// Each setting's name and default. An empty default means that the setting is optional.
pub const KEYS: &[(&str, &str)] = with_keys!(names_and_defaults);
