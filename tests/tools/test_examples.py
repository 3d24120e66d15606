# SPDX-License-Identifier: GPL-2.0
"""The examples in the API reference."""

import re

import pytest
from doc_examples import DOCUMENTED, ROOT, all_examples, check, examples_in


def test_every_example_compiles(modules):
    examples = all_examples()
    assert examples
    done = check(examples, modules)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


WRONG_TYPE = """\
//! ```
//! # use rdma::Port;
//! fn number(port: &Port) -> &str { port.number() }
//! ```
"""
UNSAFE = """\
/// ```text
/// This is not Rust.
/// ```
///
/// ```rust
/// fn read(at: *const u8) -> u8 { unsafe { *at } }
/// ```
"""


@pytest.mark.parametrize(
    ("comment", "message", "place"),
    [(WRONG_TYPE, "mismatched types", "3:38"), (UNSAFE, "usage of an `unsafe` block", "6:36")],
    ids=["wrong_type", "unsafe"],
)
def test_a_broken_example_fails_at_its_place_in_the_source(modules, tmp_path, comment, message, place):
    source = tmp_path / "broken.rs"
    source.write_text(comment)
    done = check(list(examples_in(source)), modules)
    assert done.returncode != 0
    assert re.findall(r"^error\S*: (.*)\n +--> .*/broken.rs:(\d+:\d+)", done.stderr, re.M) == [(message, place)]


@pytest.mark.parametrize(
    ("comment", "complaint"),
    [
        ("/// ```ignore\n/// ```\n", "lib.rs:1: `ignore` is not allowed"),
        ("/// ```rust,compile_fail\n/// ```\n", "lib.rs:1: `rust,compile_fail` is not allowed"),
        ("/// ```\n/// fn open() {}\n", "lib.rs:3: the comment ends inside a code block"),
    ],
    ids=["ignore", "compile_fail", "unclosed"],
)
def test_no_example_escapes_the_check(tmp_path, comment, complaint):
    source = tmp_path / "lib.rs"
    source.write_text(comment)
    with pytest.raises(ValueError, match=complaint):
        list(examples_in(source))


def public_modules(crate):
    """The source files of a crate's root and of its `pub mod`s, wherever they are declared."""
    folder = ROOT / "rust" / crate
    root = folder / "lib.rs"
    declared = [
        (source.parent if source == root else source.with_suffix("")) / f"{name}.rs"
        for source in sorted(folder.rglob("*.rs"))
        for name in re.findall(r"^pub mod (\w+);", source.read_text(), re.M)
    ]
    return [root, *declared]


def test_every_public_module_opens_with_an_example():
    modules = [module for crate in DOCUMENTED for module in public_modules(crate)]
    assert {"lib", "cm", "memory", "qp", "work"} <= {module.stem for module in modules}
    with_example = {example.source for example in all_examples() if example.is_in_module_comment}
    assert [module for module in modules if module not in with_example] == []
