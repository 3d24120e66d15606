// SPDX-License-Identifier: GPL-2.0

//! The pages that describe the target: those of Identify, and the logs. The comments name the fields.

use crate::{
    admin::{Answer, KEEP_ALIVE_STEP_MS, MAX_ASYNC_EVENTS},
    queue::{Setup, IN_CAPSULE_SIZE},
    spec::{self, Command, Status},
    subsystem::{Controller, Subsystem},
};
use core::fmt::Display;
use kernel::prelude::*;
use rdma::{block::Mode, io::OwnedPages, Text};

const PAGE: usize = 4096;
const FIRMWARE: &str = "1";

/// Starts out zeroed.
struct Page(KVec<u8>);

impl Page {
    fn new(size: usize) -> Result<Self, Status> {
        (KVec::from_elem(0, size, GFP_KERNEL).map(Self)).map_err(|_| Status::INTERNAL_ERROR)
    }

    fn bytes(&mut self, at: usize, value: &[u8]) {
        self.0[at..at + value.len()].copy_from_slice(value);
    }

    fn number(&mut self, at: usize, len: usize, value: impl Into<u64>) {
        self.bytes(at, &value.into().to_le_bytes()[..len]);
    }

    /// Text is padded with spaces.
    fn text(&mut self, at: usize, len: usize, value: impl Display) {
        self.0[at..at + len].fill(b' ');
        self.bytes(at, Text::<64>::new(value).as_bytes());
    }

    /// Answers with `len` bytes from `offset` on, and with zeros beyond the end.
    fn answer(&self, command: &Command, offset: u64, len: usize) -> Result<Answer, Status> {
        let remote = command.destination(len)?;
        let rest = usize::try_from(offset)
            .ok()
            .and_then(|offset| self.0.get(offset..));
        let rest = rest.ok_or(Status::INVALID_FIELD)?;
        let mut pages = OwnedPages::new(len).map_err(|_| Status::INTERNAL_ERROR)?;
        (pages.copy_from(0, &rest[..len.min(rest.len())])).map_err(|_| Status::INTERNAL_ERROR)?;
        Ok(Answer::Data(pages, remote))
    }
}

/// The namespace's UUID. A host takes two namespaces with one UUID for the same disk, so it must survive a
/// reload, and must differ for another disk or another machine.
fn uuid(subsystem: &Subsystem, setup: &Setup) -> u128 {
    let address = Text::<64>::new(setup.local.ip());
    let parts = [&*subsystem.nqn, &*subsystem.path, &*address];
    // FNV-1a, with a NUL after each part.
    let bytes = parts
        .iter()
        .flat_map(|part| Iterator::chain(part.bytes(), [0]));
    let hash = bytes.fold(0x6c62272e07bb014262b821756295c58d_u128, |hash, byte| {
        (hash ^ u128::from(byte)).wrapping_mul(1 << 88 | 0x13b)
    });
    // Version 8, variant 2.
    hash & !(0xf << 76 | 3 << 62) | 8 << 76 | 2 << 62
}

fn describe_controller(
    page: &mut Page,
    subsystem: &Subsystem,
    controller: &Controller,
    setup: &Setup,
) {
    page.text(
        4,
        20,
        format_args!("{:016x}", (uuid(subsystem, setup) >> 64) as u64),
    ); // SN
    page.text(24, 40, "Tandem NVMe target"); // MN
    page.text(64, 8, FIRMWARE); // FR
    page.number(76, 1, 1u8 << 1); // CMIC: there can be several controllers
    page.number(
        77,
        1,
        (setup.max_transfer / PAGE).checked_ilog2().unwrap_or(0),
    ); // MDTS
    page.number(78, 2, controller.id); // CNTLID
    page.number(80, 4, spec::VERSION); // VER
    page.number(111, 1, 1 + u8::from(controller.is_discovery)); // CNTRLTYPE
    page.number(259, 1, MAX_ASYNC_EVENTS - 1); // AERL
    page.number(260, 1, 3u8); // FRMW: one slot, read-only
    page.number(261, 1, 1u8 << 2); // LPA: a log can be read from an offset
    page.number(320, 2, KEEP_ALIVE_STEP_MS / 100); // KAS
    page.number(514, 2, setup.max_size as u16); // MAXCMD
    page.number(536, 4, 1u32 | 1 << 2 | 1 << 20); // SGLS: keyed, and offsets into the capsule
    if controller.is_discovery {
        return page.bytes(768, spec::DISCOVERY_NQN.as_bytes()); // SUBNQN
    }
    page.bytes(512, &[0x66, 0x44]); // SQES, CQES
    page.number(516, 4, spec::NAMESPACE); // NN
    page.number(525, 1, 1u8); // VWC: writes need a Flush or FUA to be durable
    page.bytes(768, subsystem.nqn.as_bytes()); // SUBNQN
    page.number(1792, 4, (spec::COMMAND_SIZE + IN_CAPSULE_SIZE) as u32 / 16); // IOCCSZ
    page.number(1796, 4, spec::RESPONSE_SIZE as u32 / 16); // IORCSZ
    page.number(1803, 1, 1u8); // MSDBD
}

fn describe_namespace(page: &mut Page, subsystem: &Subsystem) {
    let (disk, shift) = (
        &subsystem.disk,
        subsystem.disk.block_size().trailing_zeros(),
    );
    for at in [0, 8, 16] {
        page.number(at, 8, disk.size() >> shift); // NSZE, NCAP, NUSE
    }
    page.number(30, 1, 1u8); // NMIC: controllers share it
    page.number(99, 1, disk.mode() == Mode::ReadOnly); // NSATTR
    page.number(130, 1, shift); // LBADS of the one format
}

pub(crate) fn identify(
    subsystem: &Subsystem,
    controller: &Controller,
    setup: &Setup,
    command: &Command,
) -> Result<Answer, Status> {
    let mut page = Page::new(PAGE)?;
    match (command.dword(10) as u8, command.namespace()) {
        (1, _) => describe_controller(&mut page, subsystem, controller, setup),
        _ if controller.is_discovery => return Err(Status::INVALID_FIELD),
        (0, spec::NAMESPACE) => describe_namespace(&mut page, subsystem),
        // The active namespaces above this ID.
        (2, 0) => page.number(0, 4, spec::NAMESPACE),
        (2, ..=0xffff_fffd) => {}
        (3, spec::NAMESPACE) => {
            page.bytes(0, &[3, 16]); // A UUID, of 16 bytes
            page.bytes(4, &uuid(subsystem, setup).to_be_bytes());
        }
        (0 | 2 | 3, _) => return Err(Status::INVALID_NAMESPACE),
        _ => return Err(Status::INVALID_FIELD),
    }
    page.answer(command, 0, PAGE)
}

/// A header, and an entry for the one subsystem.
fn discovery_log(subsystem: &Subsystem, setup: &Setup) -> Result<Page, Status> {
    const ENTRY: usize = 1024;
    let mut page = Page::new(2 * ENTRY)?;
    page.number(0, 8, 1u8); // GENCTR
    page.number(8, 8, 1u8); // NUMREC
    page.bytes(ENTRY, &[1, 1 + u8::from(setup.local.is_ipv6()), 2]); // TRTYPE RDMA, ADRFAM, SUBTYPE NVM
    page.number(ENTRY + 4, 2, 1u8); // PORTID
    page.number(ENTRY + 6, 2, u16::MAX); // CNTLID: any
    page.number(ENTRY + 8, 2, 32u8); // ASQSZ
    page.text(ENTRY + 32, 32, setup.local.port()); // TRSVCID
    page.bytes(ENTRY + 256, subsystem.nqn.as_bytes()); // SUBNQN
    page.text(ENTRY + 512, 256, setup.local.ip()); // TRADDR
    page.bytes(ENTRY + 768, &[1, 1, 1]); // TSAS: an RC QP, of any provider, through rdma_cm
    Ok(page)
}

pub(crate) fn log_page(
    subsystem: &Subsystem,
    controller: &Controller,
    setup: &Setup,
    command: &Command,
) -> Result<Answer, Status> {
    let (len, offset) = (4 * (command.field(42, 4) + 1), command.field(48, 8));
    if len > setup.max_transfer as u64 || offset % 4 != 0 {
        return Err(Status::INVALID_FIELD);
    }
    let page = match (command.dword(10) as u8, controller.is_discovery) {
        (0x70, true) => discovery_log(subsystem, setup)?,
        // No errors are recorded, and the disk's health is not known.
        (0x01, false) => Page::new(64)?,
        (0x02, false) => Page::new(512)?,
        (0x03, false) => {
            let mut page = Page::new(512)?;
            page.number(0, 1, 1u8); // AFI
            page.text(8, 8, FIRMWARE); // FRS1
            page
        }
        _ => return Err(Status::INVALID_LOG_PAGE),
    };
    page.answer(command, offset, len as usize)
}
