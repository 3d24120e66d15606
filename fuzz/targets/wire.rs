// SPDX-License-Identifier: GPL-2.0

//! Tandem's decoders take any bytes as a hello, a refusal or a frame.

#![no_main]

use tandem_protocol::wire::{
    frame::{self, HEADER, RECORD_HEADER},
    hello::Hello,
    refusal::Refusal,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Hello::decode(bytes) {
        Ok(hello) => {
            assert_eq!(Hello::decode(&hello.encode()), Ok(hello));
            assert!(!hello.identity.to_string().contains(char::is_control));
        }
        Err(refusal) => assert_eq!(Refusal::decode(&refusal.encode()), Some(refusal)),
    }
    if let Some(refusal) = Refusal::decode(bytes) {
        assert!(bytes.starts_with(&refusal.encode()) && !refusal.to_string().is_empty());
    }
    if let Ok((_, mut records)) = frame::parse(bytes) {
        let mut len = HEADER;
        while let Ok(Some(record)) = records.take() {
            len += RECORD_HEADER + frame::padded(record.bytes.len());
            assert!(len <= bytes.len());
        }
    }
});
