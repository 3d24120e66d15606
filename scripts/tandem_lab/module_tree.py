# SPDX-License-Identifier: GPL-2.0
"""The guests' /lib/modules: the kernel's modules and the built ones, so that modprobe finds both."""

import shutil
import subprocess
from pathlib import Path


def make_module_tree(kernel: Path, built: Path, names: list[str]) -> None:
    """Make built/lib/modules out of links. depmod is slow, so it runs only if a dependency has changed."""
    (original,) = (kernel / "lib/modules").iterdir()
    files = [built / f"{name}.ko" for name in names]
    depends = subprocess.check_output(["modinfo", "-F", "depends", *files], text=True)
    key = f"{kernel.with_suffix('.key').read_text()}{names}\n{depends}"
    stamp, tree = built / "lib/modules.key", built / "lib/modules" / original.name
    if stamp.exists() and stamp.read_text() == key:
        return
    shutil.rmtree(built / "lib", ignore_errors=True)
    (tree / "updates").mkdir(parents=True)
    for entry in original.iterdir():
        if entry.name.startswith("modules."):
            shutil.copy(entry, tree)
        else:
            (tree / entry.name).symlink_to(entry)
    for file in files:
        (tree / "updates" / file.name).symlink_to(file)
    # It warns of the lists that Debian's modules package lacks.
    subprocess.run(["depmod", "-b", built, original.name], check=True, stderr=subprocess.DEVNULL)
    stamp.write_text(key)
