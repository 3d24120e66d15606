# SPDX-License-Identifier: GPL-2.0
"""`make doc`, and the manual's use of the names in it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path("/src")


@pytest.fixture(scope="module")
def reference(modules):
    subprocess.run(["make", "doc"], cwd=ROOT, env=os.environ | {"TANDEM_TESTS": "1"}, check=True, timeout=600)
    return ROOT / "build/doc"


def crate_pages(reference):
    return [*reference.glob("rdma/**/*.html"), *reference.glob("tandem/**/*.html")]


def test_it_has_all_that_a_module_can_use(reference):
    pages = ["qp/struct.QueuePair", "enum.Address", "struct.Gid", "struct.Text", "macro.text_params"]
    assert [page for page in pages if not (reference / f"rdma/{page}.html").exists()] == []
    assert 'id="method.attach"' in (reference / "tandem/struct.Channel.html").read_text()
    assert "ib_get_dma_mr" in (reference / "search-index.js").read_text()


def test_every_link_leads_somewhere(reference):
    pages = [reference / "index.html", *crate_pages(reference)]
    # rustdoc leaves `prim@` links in what it copies from core.
    pattern = r'<a [^>]*href="(?!prim@)([^":#]+)["#]'
    links = {page.parent / link for page in pages for link in re.findall(pattern, page.read_text())}
    assert len(links) > 100
    assert [link for link in links if not link.exists()] == []


def test_every_fallible_call_says_when_it_fails(reference):
    """Clippy has a lint for this, but the kernel's configuration applies it to private functions too."""
    fallible = {}
    for page in crate_pages(reference):
        own_part = page.read_text().partition('id="deref-methods')[0]
        for item in own_part.split("<section "):
            header = re.search(r">pub (?:const |unsafe )*fn (.*?)</(?:h4|pre)>", item, re.S)
            signature = re.sub(r"<.*?>", "", header[1]) if header else ""
            if re.search(r"\) -&gt; Result\b", signature):
                fallible[page.name, signature] = "</a>Errors</h" in item
    assert len(fallible) > 30
    assert [call for call, has_errors in fallible.items() if not has_errors] == []


@pytest.mark.parametrize("page", ["writing-a-ulp", "architecture", "safety"])
def test_the_manual_names_only_what_exists(reference, page):
    names = re.findall(r"``([A-Z]\w+)::(\w+)``", (ROOT / f"Documentation/developer/{page}.rst").read_text())
    assert names
    for owner, member in names:
        text = "".join(path.read_text() for path in reference.glob(f"rdma/**/*.{owner}.html"))
        assert re.search(rf'id="\w+\.{member}"', text), f"{owner}::{member}"


def test_a_warning_fails_it(modules, tmp_path):
    source = tmp_path / "rust/rdma/lib.rs"
    source.parent.mkdir(parents=True)
    source.write_text("//! See [`Absent`].\n")
    done = subprocess.run([ROOT / "scripts/doc"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode != 0
    assert "error: unresolved link to `Absent`" in done.stderr
