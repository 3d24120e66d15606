# SPDX-License-Identifier: GPL-2.0
"""Type-check the examples of the API reference as kernel code.

Usage, in the root, after `scripts/build stock`: python3 tests/tools/doc_examples.py [FOLDER OF BUILT CRATES]

rustdoc can only test examples that run on the host. So each example becomes a module of one kernel crate. It must
consist of items, with its own `use` lines. As in rustdoc, a line that starts with `# ` is compiled but not shown.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/src")
TREE = Path("/cache/kernel/stock/build")
DOCUMENTED = ["rdma", "tandem"]
# The reference shows some items of these crates, but of their module comments only that of `block`.
REEXPORTED = ["address", "support"]
OTHER_LANGUAGES = {"text", "sh", "c"}

# The kernel's logging macros and `text_params!` use names that `module!` defines at the crate's root.
CRATE_ROOT = """
kernel::prelude::module! { type: Examples, name: "examples", description: "Examples", license: "GPL", }
struct Examples;
impl kernel::Module for Examples {
    fn init(_: &'static kernel::ThisModule) -> kernel::error::Result<Self> { Ok(Self) }
}
"""


@dataclass
class Example:
    source: Path
    # Padded so that each token has the line and column that it has in the source file.
    code: str
    is_in_module_comment: bool


def examples_in(source: Path) -> Iterator[Example]:
    """Raises ValueError for a code block that would escape the check, such as one marked `ignore`."""
    language, code = None, ""
    for number, line in enumerate([*source.read_text().splitlines(), ""], 1):
        comment = re.fullmatch(r"(\s*//([/!]))(.*)", line)
        if not comment:
            if language:
                raise ValueError(f"{source}:{number}: the comment ends inside a code block")
            continue
        prefix, kind, text = comment.groups()
        fence = re.fullmatch(r"\s*(?:```+|~~~+)\s*(.*)", text)
        if not fence:
            code += " " * len(prefix) + re.sub(r"^(\s*)#( |$)", r"\1 \2", text) + "\n"
        elif not language:
            language, code = fence[1] or "rust", "\n" * number
            if language not in {"rust", *OTHER_LANGUAGES}:
                raise ValueError(f"{source}:{number}: `{language}` is not allowed, since every example must compile")
        else:
            if language == "rust":
                yield Example(source, code, kind == "!")
            language = None


def all_examples() -> list[Example]:
    return [
        example
        for crate in DOCUMENTED + REEXPORTED
        for source in sorted((ROOT / "rust" / crate).rglob("*.rs"))
        for example in examples_in(source)
        if crate in DOCUMENTED or not example.is_in_module_comment or source.stem == "block"
    ]


def check(examples: list[Example], crates: Path) -> subprocess.CompletedProcess[str]:
    """Run rustc once over all of `examples`. Its messages name the files that they came from."""
    flags = f"""--edition=2021 --crate-type=rlib --emit=metadata -Cpanic=abort --sysroot=/dev/null
        --target={TREE}/scripts/target.json --cfg MODULE @{TREE}/include/generated/rustc_cfg -L{TREE}/rust
        --extern kernel --extern pin_init --extern rdma --extern tandem -Zcrate-attr=no_std
        -Zcrate-attr=feature(arbitrary_self_types,generic_arg_infer,used_with_arg)
        -Funsafe_code -Dwarnings -Adead_code -Astable_features""".split()
    with tempfile.TemporaryDirectory() as folder:
        root = CRATE_ROOT
        for index, example in enumerate(examples):
            copy = Path(folder, str(index), example.source.name)
            copy.parent.mkdir()
            copy.write_text(example.code)
            root += f'#[path = "{copy}"] mod example_{index};\n'
            flags.append(f"--remap-path-prefix={copy.parent}={os.path.relpath(example.source.parent, ROOT)}")
        Path(folder, "examples.rs").write_text(root)
        return subprocess.run(
            ["rustc", *flags, "-L", crates.resolve(), "examples.rs"],
            cwd=folder,
            env=os.environ | {"RUSTC_BOOTSTRAP": "1", "RUST_MODFILE": "examples"},
            capture_output=True,
            text=True,
            timeout=300,
        )


if __name__ == "__main__":
    done = check(all_examples(), Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build/stock")
    print(done.stderr, end="", file=sys.stderr)
    sys.exit(done.returncode)
