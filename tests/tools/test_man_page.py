# SPDX-License-Identifier: GPL-2.0
"""The manual keeps in step with the source."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "Documentation"


def section(page, title):
    return re.search(rf"^{title}\n=+\n(.*?)(?=^\w[^\n]*\n=+\n|\Z)", (MANUAL / page).read_text(), re.M | re.S)[1]


def test_every_error_code_is_explained():
    words = re.findall(r'Self::\w+ => "(\w+)",', (ROOT / "rust/tandem/fabric/fault.rs").read_text())
    explained = re.findall(r"^``(\w+)``\n  \S", section("user/troubleshooting.rst", "Error codes"), re.M)
    assert sorted(explained) == sorted(["none", *words])


@pytest.mark.parametrize(
    ("kind", "title"),
    [("CompletionStatus", "Completion statuses"), ("RejectReason", "Reject reasons"), ("Event", "Events")],
)
def test_every_code_of_the_adapter_and_the_cm_has_its_likely_cause(kind, title):
    block = re.search(rf"{kind} {{\n(.*?)\n    }}", (ROOT / "rust/rdma/runtime/codes.rs").read_text(), re.S)[1]
    codes = [(number, name, cause.lower()) for name, number, cause in re.findall(r'(\w+) = (\d+), "(.*)";', block)]
    rows = re.findall(r"^(\d+) +``(\w+)`` +(.*(?:\n .*)*)", section("user/troubleshooting.rst", title), re.M)
    assert len(codes) > 20
    assert [(number, name, " ".join(cause.lower().split())) for number, name, cause in rows] == codes


def test_every_page_is_listed_and_every_link_leads_somewhere():
    pages = set(MANUAL.rglob("*.rst"))
    listed = re.findall(r"^   (\w[\w/-]*)$", (MANUAL / "index.rst").read_text(), re.M)
    assert {MANUAL / f"{name}.rst" for name in ["index", *listed]} == pages
    for page in pages:
        names = re.findall(r":doc:`(?:[^`<]*<)?([^`>]+)>?`", page.read_text())
        assert {(page.parent / f"{name}.rst").resolve() for name in names} <= pages, page
    links = re.findall(r"\]\((.*?)\)", (ROOT / "README.md").read_text())
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []
