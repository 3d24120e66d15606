# SPDX-License-Identifier: GPL-2.0
"""Documentation/developer/writing-a-ulp.rst, followed to the letter in a folder outside the checkout."""

import re

import guide
import pytest
from guide import blocks
from situations import assert_no_qp_is_left

from tandem_lab import nvme
from tandem_lab.scripts import run_script


def test_the_guides_module_builds_runs_and_reconnects(lab, node1, node2, modules, capsys):
    folder = lab.shared / "sum"
    module = guide.build(folder, guide.module_source(guide.TEXT), kernel=lab.config.kernel_name)
    script = re.fullmatch(r"scripts/lab <<'END'\n(.*)END\n", blocks("sh")[1], re.DOTALL)[1]
    (promised,) = blocks("text")
    try:
        assert run_script(lab, script.replace(guide.FOLDER, str(folder)).encode()) == []
        assert re.search(rf"^\[1\] .*{re.escape(promised)}", capsys.readouterr().out, re.MULTILINE)
        assert "client gone after 100 numbers" in node2.dmesg()

        node1.run(["insmod", str(module), "peer=192.0.2.2"])
        for _ in range(2):
            since = node1.mark()
            node1.wait_for_log("server gone: .*no listener", since)
            node2.run(["insmod", str(module)])
            node1.wait_for_log(promised.strip(), since)
            node2.rmmod("rdma_sum")
        # A retry is pending.
        node1.rmmod("rdma_sum")

        node2.run(["insmod", str(module)])
        since = node1.mark()
        node1.run(["insmod", str(module), "peer=192.0.2.2"])
        node1.wait_for_log(promised.strip(), since)
        node1.rmmod("rdma_sum")
        assert_no_qp_is_left(node2)
    finally:
        for node in lab.nodes:
            node.try_rmmod("rdma_sum")


def test_the_guides_other_examples_build(default_lab, modules, tmp_path):
    source = "\n".join(["#![allow(dead_code)]", *blocks("rust")])
    guide.build(tmp_path / "sum", source, kernel=default_lab.kernel_name)


STORAGE_MODULE = """
#![forbid(unsafe_code)]
use kernel::prelude::*;
use rdma::{block::Mode, memory::Remote, Client, ClientHandler};

module! { type: Both, name: "rdma_disk", description: "Both ends", license: "GPL", }

struct Both { _ends: (cma::Listener, cma::Connection<Queue<Fetcher>>), _client: Client }
struct Devices;
impl ClientHandler for Devices {}

impl kernel::Module for Both {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let disk = Arc::new(BlockDevice::open(c"/dev/ram0", Mode::ReadOnly)?, GFP_KERNEL)?;
        let (client, own) = (Client::register(module, c"rdma_disk", Devices)?, ([192, 0, 2, 1], 7472).into());
        Ok(Self { _ends: (serve(&client, disk, own)?, fetch_block(&client, own)?), _client: client })
    }
}
"""


@pytest.mark.soak
def test_the_guides_storage_chapter_fetches_a_block(lab, node1, modules):
    chapter = guide.TEXT.partition("\nStorage protocols\n")[2]
    source = "\n".join(["//! The chapter's code.", STORAGE_MODULE, *blocks("rust", chapter)])
    module = guide.build(lab.shared / "disk", source, "rdma_disk", lab.config.kernel_name)
    node1.write(nvme.make_ram_disk(node1), b"\1\2\3\4")
    node1.run(["insmod", str(module)])
    try:
        node1.wait_for_log(r"the block at 0 starts with \[1, 2, 3, 4\]")
    finally:
        node1.rmmod("rdma_disk")
