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

fn read_segments(content: &[u8]) -> Result<(), Violation> {
    let mut reader = Reader::new(content)?;
    while let Some(segment) = reader.segment()? {
        if let Segment::Data { len, .. } = segment {
            assert!(len < content.len());
            assert_eq!(reader.data(len).len(), len);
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
        let _ = Seals::for_each_packet(mtu).open(&mut bytes.to_vec());
    }
    let _ = read_segments(bytes);
    // The last seal is right, so that the others are looked at.
    let mut sealed = [bytes, &((bytes.len() as u64) << 32).to_le_bytes()].concat();
    let len = Seals::for_each_packet(256).open(&mut sealed);
    assert!(len.is_none_or(|len| len <= bytes.len()));
});
