// SPDX-License-Identifier: GPL-2.0

//! Any text parses as an address or gives an error message, and a printed address parses again.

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
        Err(error) => assert!(!error.to_string().is_empty()),
    }
    if let Ok(pkey) = text.parse::<PKey>() {
        assert_eq!(pkey.to_string().parse(), Ok(pkey));
    }
});
