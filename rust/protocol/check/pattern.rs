// SPDX-License-Identifier: GPL-2.0

//! The test pattern in a check's messages. Each 64-bit word depends on the message's number and on
//! the word's offset, so lost, repeated, shifted and stale data are all detected.

const MESSAGE_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
const WORD_STEP: u64 = 0xd1b5_4a32_d192_ed03;
/// The loops handle this many bytes per iteration, so that the compiler unrolls them without a
/// remainder.
const BLOCK: usize = 64;

#[inline]
fn word_at(message: u64, offset: usize) -> u64 {
    let first = message.wrapping_add(1).wrapping_mul(MESSAGE_STEP);
    first.wrapping_add((offset as u64 / 8).wrapping_mul(WORD_STEP))
}

/// Writes the part of `message` that starts at `offset`, a multiple of 8.
#[inline]
pub fn fill(message: u64, offset: usize, bytes: &mut [u8]) {
    let mut word = word_at(message, offset);
    let mut blocks = bytes.chunks_exact_mut(BLOCK);
    for block in &mut blocks {
        word = fill_from(word, block);
    }
    let rest = blocks.into_remainder();
    if !rest.is_empty() {
        fill_from(word, rest);
    }
}

/// Fills `bytes`, starting with `word`. Returns the word that follows the last whole word written.
#[inline(always)]
fn fill_from(mut word: u64, bytes: &mut [u8]) -> u64 {
    let mut chunks = bytes.chunks_exact_mut(8);
    for chunk in &mut chunks {
        chunk.copy_from_slice(&word.to_le_bytes());
        word = word.wrapping_add(WORD_STEP);
    }
    for (byte, value) in chunks.into_remainder().iter_mut().zip(word.to_le_bytes()) {
        *byte = value;
    }
    word
}

/// The first wrong byte of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corruption {
    /// The message's number, from 0.
    pub message: u64,
    /// The byte's offset in the message.
    pub offset: u32,
    /// The pattern's value.
    pub expected: u8,
    /// The value received.
    pub found: u8,
}

impl core::fmt::Display for Corruption {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let Self {
            message,
            offset,
            expected,
            found,
        } = self;
        write!(
            f,
            "message {message} is wrong at offset {offset}: {found:#04x}, not {expected:#04x}"
        )
    }
}

/// Verifies the part of `message` that starts at `offset`, a multiple of 8.
#[inline(always)]
pub fn verify(message: u64, offset: usize, bytes: &[u8]) -> Result<(), Corruption> {
    let (mut word, mut rest) = (word_at(message, offset), bytes);
    while let Some((block, after)) = rest.split_first_chunk::<BLOCK>() {
        if !block
            .chunks_exact(8)
            .all(|chunk| matches_next_word(&mut word, chunk))
        {
            break;
        }
        rest = after;
    }
    match rest {
        [] => Ok(()),
        _ => verify_bytes(message, offset + bytes.len() - rest.len(), rest),
    }
}

#[inline(always)]
fn matches_next_word(word: &mut u64, chunk: &[u8]) -> bool {
    let expected = core::mem::replace(word, word.wrapping_add(WORD_STEP));
    chunk.try_into().map(u64::from_le_bytes).ok() == Some(expected)
}

/// The slow path, for a block that differs and for the bytes after the last whole block.
#[inline(never)]
fn verify_bytes(message: u64, start: usize, bytes: &[u8]) -> Result<(), Corruption> {
    let mut word = word_at(message, start);
    let words = bytes.chunks_exact(8);
    let right = 8 * words
        .take_while(|chunk| matches_next_word(&mut word, chunk))
        .count();
    for (offset, &found) in (start + right..).zip(&bytes[right..]) {
        let expected = word_at(message, offset).to_le_bytes()[offset % 8];
        if found != expected {
            let offset = offset as u32;
            return Err(Corruption {
                message,
                offset,
                expected,
                found,
            });
        }
    }
    Ok(())
}
