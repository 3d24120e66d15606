// SPDX-License-Identifier: GPL-2.0

//! A frame is the content of one SEND: a header, followed by records. A record carries a whole
//! message or a part of a message. A channel's frames have [`segment`](super::segment)s instead.

use crate::wire::{require, Violation};
use zerocopy::{
    little_endian::{U16, U32, U64},
    FromBytes, IntoBytes,
};

/// The length of a [`Header`].
pub const HEADER: usize = core::mem::size_of::<Header>();
/// The length of a record's header.
pub const RECORD_HEADER: usize = core::mem::size_of::<RecordHeader>();
/// Every end can receive frames of this size.
pub const MIN_FRAME: usize = 256;
/// Tandem's largest frame: the largest size that the page allocator does not treat as costly, and so
/// retries hard for.
pub const MAX_FRAME: usize = 32 << 10;

/// In [`Header::flags`]: the frame costs no credit. It has no records, and returns at least half a
/// window of credits.
pub const FREE: u16 = 1 << 0;
/// In [`Header::flags`]: the sender is waiting for an acknowledgement.
pub const ACKNOWLEDGE_NOW: u16 = 1 << 1;
/// In [`Header::flags`]: the frame's only record is a [`Kind::Alternate`].
pub const ALTERNATE: u16 = 1 << 2;

/// In a record's flags: the message continues in the next record.
const MORE: u8 = 1 << 0;

/// Rounds `len` up to the alignment of records, 8 bytes.
#[inline]
pub const fn padded(len: usize) -> usize {
    len.wrapping_add(7) & !7
}

/// The start of every frame.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    zerocopy_derive::FromBytes,
    zerocopy_derive::IntoBytes,
    zerocopy_derive::Immutable,
)]
#[repr(C)]
pub struct Header {
    /// The number of credits that this frame returns.
    pub credits: U16,
    /// [`FREE`], [`ACKNOWLEDGE_NOW`] and [`ALTERNATE`].
    pub flags: U16,
    /// On a channel: the low 32 bits of the total up to which the frame's sender has room.
    pub limit: U32,
    /// The number of the message to which the first record belongs. On a channel: the sequence number
    /// of the first segment.
    pub sequence: U64,
    /// How many whole messages the frame's sender has received. On a channel: the sequence number of
    /// the next segment that it expects.
    pub acknowledged: U64,
}

/// What a record holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes of a message.
    Data = 1,
    /// In a check: the secondary found a wrong byte.
    Corrupt = 3,
    /// In a `read` or `write` check: the address, key and length of the secondary's region.
    Grant = 4,
    /// The primary has loaded an alternate path. The record holds the primary's GID on that path,
    /// and then the secondary's.
    Alternate = 5,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct RecordHeader {
    len: U32,
    kind: u8,
    flags: u8,
    reserved: U16,
}

/// A record in a received frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// The kind of content.
    pub kind: Kind,
    /// Whether the message ends with this record. If not, the kind is [`Kind::Data`] and the length
    /// is a non-zero multiple of 8.
    pub last: bool,
    /// The content, without padding.
    pub bytes: &'a [u8],
}

/// The unread records of a frame.
pub struct Records<'a>(&'a [u8]);

/// Splits a received frame into its header and its records.
#[inline]
pub fn parse(frame: &[u8]) -> Result<(Header, Records<'_>), Violation> {
    let parts = Header::read_from_prefix(frame).ok();
    let (header, records) = parts.ok_or(Violation("a frame is shorter than its header"))?;
    require(
        header.flags.get() & !(FREE | ACKNOWLEDGE_NOW | ALTERNATE) == 0,
        "a frame has unknown flags",
    )?;
    Ok((header, Records(records)))
}

impl<'a> Records<'a> {
    /// Whether all records have been read.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The unread bytes. On a channel they are [`segment`](super::segment)s, and not records.
    #[inline]
    pub fn content(self) -> &'a [u8] {
        self.0
    }

    /// Removes and returns the next record, if any.
    #[inline(always)]
    pub fn take(&mut self) -> Result<Option<Record<'a>>, Violation> {
        const CUT_OFF: Violation = Violation("a record is longer than its frame");
        if self.is_empty() {
            return Ok(None);
        }
        let (header, rest) = RecordHeader::read_from_prefix(self.0).ok().ok_or(CUT_OFF)?;
        let bytes = rest.get(..header.len.get() as usize).ok_or(CUT_OFF)?;
        self.0 = rest.get(padded(bytes.len())..).ok_or(CUT_OFF)?;
        let (kind, last) = match (header.kind, header.flags) {
            (1, 0) => (Kind::Data, true),
            (1, MORE) => (Kind::Data, false),
            (3, 0) => (Kind::Corrupt, true),
            (4, 0) => (Kind::Grant, true),
            (5, 0) => (Kind::Alternate, true),
            _ => return Err(Violation("a record is of an unknown kind")),
        };
        let aligned = !bytes.is_empty() && bytes.len() % 8 == 0;
        require(last || aligned, "a message is split at an unaligned offset")?;
        Ok(Some(Record { kind, last, bytes }))
    }
}

/// Builds a frame in a buffer.
pub struct Writer<'a> {
    /// The frame's header. [`Self::finish`] writes it to the buffer.
    pub header: Header,
    start: &'a mut [u8; HEADER],
    rest: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    /// Starts a frame. Returns `None` if `buffer` is shorter than a header.
    #[inline]
    pub fn new(buffer: &'a mut [u8]) -> Option<Self> {
        let (start, rest) = buffer.split_first_chunk_mut()?;
        let aligned = rest.len() & !7;
        Some(Self {
            header: Header::default(),
            start,
            rest: &mut rest[..aligned],
            len: HEADER,
        })
    }

    /// Whether the frame has no records yet.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == HEADER
    }

    /// Adds a record for a message that has `remaining` bytes left to send, and returns the space
    /// for the caller to fill. The record is cut short to fit the frame and `limit`, which is a
    /// multiple of 8. Returns `None` if nothing fits.
    #[inline]
    pub fn record(&mut self, kind: Kind, remaining: usize, limit: usize) -> Option<&'a mut [u8]> {
        let len = self
            .rest
            .len()
            .checked_sub(RECORD_HEADER)?
            .min(limit)
            .min(remaining);
        if len == 0 && remaining != 0 {
            return None;
        }
        let header = RecordHeader {
            len: (len as u32).into(),
            kind: kind as u8,
            flags: if len < remaining { MORE } else { 0 },
            reserved: 0.into(),
        };
        let (record, rest) =
            core::mem::take(&mut self.rest).split_at_mut(RECORD_HEADER + padded(len));
        (self.rest, self.len) = (rest, self.len + record.len());
        // Zeroes the padding, which would otherwise resend bytes of an earlier frame.
        *record.last_chunk_mut()? = [0; 8];
        let (start, body) = record.split_at_mut(RECORD_HEADER);
        start.copy_from_slice(header.as_bytes());
        body.get_mut(..len)
    }

    /// The space that is left, for a caller that fills it and then calls [`Self::leave`].
    #[inline]
    pub fn space(&mut self) -> &mut [u8] {
        self.rest
    }

    /// Takes all of [`Self::space`] into the frame, except its last `unused` bytes.
    #[inline]
    pub fn leave(&mut self, unused: usize) {
        self.len += core::mem::take(&mut self.rest).len() - unused;
    }

    /// Adds a control record, which is short enough for any empty frame.
    pub(crate) fn put(&mut self, kind: Kind, bytes: &[u8]) {
        if let Some(room) = self.record(kind, bytes.len(), usize::MAX) {
            room.iter_mut()
                .zip(bytes)
                .for_each(|(to, from)| *to = *from);
        }
    }

    /// Writes the header to the buffer. Returns the header and the frame's length.
    #[inline]
    pub fn finish(self) -> (Header, usize) {
        self.start.copy_from_slice(self.header.as_bytes());
        (self.header, self.len)
    }
}
