# SPDX-License-Identifier: GPL-2.0
"""The lint that keeps each crate's folders in order."""

import subprocess
from pathlib import Path

import pytest

LAYERS = Path(__file__).parents[2] / "scripts/layers"


def lint(folder, name, source):
    file = folder / "rust/tandem" / name
    file.parent.mkdir(parents=True)
    file.write_text(source)
    return subprocess.run([LAYERS], cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("config/a.rs", "\nuse crate::endpoint::State;", "config/a.rs:2: config must not import endpoint"),
        ("check.rs", "use crate::channel::Device;", "check must not import channel"),
        ("fabric/a.rs", "use crate::{\n config::{A, B},\n control,\n};", "fabric must not import control"),
        ("fabric/a.rs", "fn f() { crate::control::g(); }", "fabric must not import control"),
        ("fabric/a.rs", "use super::super::control;", "fabric must not import control"),
        ("fabric.rs", "use super::{config, control};", "fabric must not import control"),
        ("fabric/a.rs", 'const A: &str = "//"; use crate::control;', "fabric must not import control"),
        ("fabric/a.rs", "use crate::Channel;", "Channel comes from the crate's root"),
        ("fabric/a.rs", "use crate::*;", "* comes from the crate's root"),
        ("stray.rs", "", "stray is in no layer"),
    ],
)
def test_an_import_against_the_order_is_named(tmp_path, name, source, complaint):
    done = lint(tmp_path, name, source)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert complaint in line


def test_lower_layers_and_doc_links_are_allowed(tmp_path):
    source = (
        "/// See [`crate::control::X`].\npub(crate) use crate::{config::{a, control}, check::b};\nuse super::control;"
    )
    done = lint(tmp_path, "check/a.rs", source)
    assert (done.returncode, done.stderr) == (0, "")
