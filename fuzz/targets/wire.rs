// SPDX-License-Identifier: GPL-2.0

//! Tandem's decoders take any bytes as a hello, a refusal, or a frame of records or segments.

#![no_main]

use tandem_protocol::wire::{
    frame::{self, HEADER, RECORD_HEADER},
    hello::Hello,
    refusal::Refusal,
    seal::Seals,
    segment::{Reader, Segment},
    Violation,
};

fn read_segments(content: &[u8], mtu: usize) -> Result<(), Violation> {
    let mut reader = Reader::new(content, mtu)?;
    while let Some(segment) = reader.segment()? {
        if let Segment::Data { len, .. } = segment {
            assert!(len < content.len());
            reader.data(&mut vec![0; len]);
        }
    }
    Ok(())
}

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
    for mtu in [256, 1024, 4096] {
        let _ = Seals::for_each_packet(mtu).open(bytes);
        let _ = read_segments(bytes, mtu);
    }
});
