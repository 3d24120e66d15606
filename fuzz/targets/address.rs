// SPDX-License-Identifier: GPL-2.0

//! Any text is an address or gets a complaint, and an address is read back as it is printed.

#![no_main]

use rdma_address::{Address, PKey};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse() {
        Ok(address) => {
            let printed = match address {
                Address::Lid(lid) => lid.to_string(),
                Address::Guid(guid) => guid.to_string(),
                Address::Gid(gid) => gid.to_string(),
            };
            assert_eq!(printed.parse(), Ok(address));
        }
        Err(complaint) => assert!(!complaint.to_string().is_empty()),
    }
    if let Ok(pkey) = text.parse::<PKey>() {
        assert_eq!(pkey.to_string().parse(), Ok(pkey));
    }
});
