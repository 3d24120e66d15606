// SPDX-License-Identifier: GPL-2.0

//! The software adapter's parser never panics, and a packet that it accepts survives being encoded
//! and decoded again.

#![no_main]

use softhca_wire::{Packet, PacketBuffer, MAX_PACKET};

/// A real checksum would reject nearly every input. With this one, four zero bytes are valid.
fn no_crc(crc: u32, _: &[u8]) -> u32 {
    crc
}

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    if let Ok(packet) = Packet::decode(frame, no_crc) {
        assert!(packet.len <= frame.len());
        let mut bytes = [0; MAX_PACKET];
        let mut buffer = PacketBuffer::new(&mut bytes);
        buffer
            .start(&packet.header, packet.payload.len())
            .copy_from_slice(packet.payload);
        let again = Packet::decode(buffer.finish(no_crc), no_crc).unwrap();
        assert_eq!(
            (again.header, again.payload),
            (packet.header, packet.payload)
        );
    }
});
