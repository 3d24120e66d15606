# SPDX-License-Identifier: GPL-2.0
"""A kernel stack has 16 KiB, and rustc has no -Wframe-larger-than."""

import re
import subprocess

import pytest

LARGEST_FRAME = 2560


@pytest.mark.parametrize(
    "name", ["rust_rdma_support", "rust_rdma", "ib_tandem", "ib_softhca", "rdma_rping", "rdma_nvme_target"]
)
def test_no_function_has_a_large_frame(modules, name):
    listing = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", modules / f"{name}.ko"], text=True)
    frames = {
        function: sum(int(size, 16) for size in re.findall(r"sub +\$0x(\w{1,6}),%rsp", body))
        for function, body in re.findall(r"^\w+ <(.*)>:\n((?:.+\n)*)", listing, re.MULTILINE)
    }
    assert any(frames.values())
    assert {function: size for function, size in frames.items() if size > LARGEST_FRAME} == {}
