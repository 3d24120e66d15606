# SPDX-License-Identifier: GPL-2.0
"""The modules export only what another module can use."""

import re
import subprocess
from pathlib import Path

import pytest


def exports(modules, module):
    rows = (line.split("\t") for line in (modules / "Module.symvers").read_text().splitlines())
    return {symbol for _, symbol, owner, *_ in rows if Path(owner).name == module}


def demangled(symbols):
    names = subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True)
    return set(re.sub(r"\[\w+\]", "", names).splitlines())


@pytest.mark.parametrize("module", ["rust_rdma_support", "rust_rdma", "ib_tandem", "rdma_lender"])
def test_every_export_is_in_a_section_that_stays_loaded(modules, module):
    """On arm64, a reference to a section that is not loaded overflows, and the module does not load."""
    table = subprocess.check_output(["objdump", "-t", modules / f"{module}.ko"], text=True)
    section_of = {symbol: section for section, symbol in re.findall(r" (\S+)\t\w+ (\S+)$", table, re.MULTILINE)}
    sections = {section_of[symbol] for symbol in exports(modules, module)}
    assert ".text" in sections
    assert {name for name in sections if not re.match(r"(\.text|\.rodata|\.data|\.bss|__tracepoints)\b", name)} == set()


def test_ib_tandem_exports_its_interface_and_the_destructors_behind_it(modules):
    api = Path("/src/rust/tandem/endpoint/api.rs").read_text()
    methods = {f"<tandem::endpoint::api::Channel>::{name}" for name in re.findall(r"pub fn (\w+)", api)}
    exported = demangled(exports(modules, "ib_tandem"))
    assert len(methods) > 3
    assert methods <= exported
    assert {name for name in exported - methods if not name.endswith("Drop>::drop")} == set()


def test_the_bindings_export_only_their_shims(modules):
    exported = demangled(exports(modules, "rust_rdma_support"))
    assert "rust_rdma_ib_post_send" in exported
    assert {name for name in exported if name.startswith("<rdma_sys::")} == set()


def test_a_module_without_an_interface_exports_nothing(modules):
    assert exports(modules, "ib_softhca") == set()
