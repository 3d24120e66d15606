# SPDX-License-Identifier: GPL-2.0
"""What installing does short of building. tests/guest/test_install.py does the whole of it."""

import gzip
import os
import re
import subprocess
from pathlib import Path

import pytest

STOCK = "/cache/kernel/stock/build"


def run(*command, status=0, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=environment, cwd="/src", capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def assert_finds_its_shim(command):
    """The command examines a program only once it has loaded the shim."""
    assert "is statically linked" in run(command, "run", "busybox", status=2, PYTHONPATH="")


@pytest.fixture
def headers(modules):
    (folder,) = Path("/cache/kernel/debian/usr/src").glob("linux-headers-*")
    return folder


@pytest.mark.parametrize(("answer", "state"), [("exit 1", "not installed"), ("printf 7.3.99-1", "7.3.99-1")])
def test_the_source_package_is_named_at_its_exact_version(headers, tmp_path, answer, state):
    (tmp_path / "dpkg-query").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "dpkg-query").chmod(0o755)
    version = (headers / "include/generated/package.h").read_text().split()[-1].strip('"')
    output = run("scripts/kbuild", "check", status=1, KDIR=headers, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert f"at version {version}, but it is {state}\n" in output
    assert re.search(rf"fix: run 'apt install linux-source-\d+\.\d+={re.escape(version)}'", output)


def test_installing_and_removing_under_destdir(modules, tmp_path):
    place = {"KDIR": STOCK, "OUT": modules, "DESTDIR": tmp_path / "a root", "PREFIX": "/opt/t/"}
    run("scripts/install", "modules", "kit", "command", "shim", **place)
    names = sorted(path.stem for path in tmp_path.glob("a root/lib/modules/*/updates/tandem/*"))
    assert names == ["ib_softhca", "ib_tandem", "rust_rdma", "rust_rdma_support"]
    assert "doctor" in run(tmp_path / "a root/opt/t/bin/tandem", "--help", PYTHONPATH="")
    assert_finds_its_shim(tmp_path / "a root/opt/t/bin/tandem")

    run("scripts/install", "--remove", "modules", "kit", "command", "shim", **place)
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_half_a_signing_key_installs_nothing(modules, tmp_path):
    output = run("scripts/install", "modules", status=1, KDIR=STOCK, OUT=modules, DESTDIR=tmp_path, SIGN_KEY="key")
    assert "both SIGN_KEY and SIGN_CERT" in output
    assert list(tmp_path.iterdir()) == []


def test_the_package_has_every_source_and_the_manual_every_option(tmp_path):
    package = run("packaging/build-deb").split()[-1]
    run("dpkg-deb", "--raw-extract", package, tmp_path)
    (source,) = tmp_path.glob("usr/src/tandem-*")
    for stem in re.findall(r"(?:rust|samples)/[\w/]+(?=[,) ])", Path("/src/Kbuild").read_text()):
        assert (source / stem).is_dir() or list(source.glob(f"{stem}.*")), stem
    for file in [source / "dkms.conf", *tmp_path.glob("DEBIAN/*"), *tmp_path.glob("etc/kernel/*/*")]:
        assert not re.search("@[A-Z]+@", file.read_text()), file

    manual = gzip.decompress((tmp_path / "usr/share/man/man8/tandem.8.gz").read_bytes()).decode().replace("\\-", "-")
    usage = "".join(run(tmp_path / "usr/bin/tandem", name, "--help") for name in ("listen", "check"))
    assert [option for option in re.findall(r"\[(--[a-z]+)", usage) if option not in manual] == []
    commands = re.findall(r"^    (\w+) ", run(tmp_path / "usr/bin/tandem", "--help"), re.M)
    assert "run" in commands
    assert [name for name in commands if f".SS {name}\n" not in manual] == []


def test_the_package_has_no_binary_and_compiles_the_shim_from_its_own_files(tmp_path):
    run("dpkg-deb", "--raw-extract", run("packaging/build-deb").split()[-1], tmp_path)
    assert [file for file in tmp_path.rglob("*") if file.is_file() and file.read_bytes()[:4] == b"\x7fELF"] == []
    command = tmp_path / "usr/bin/tandem"
    missing = f"error: the shim {tmp_path}/usr/lib/tandem/libtandem-preload.so is missing; install Tandem again\n"
    assert run(command, "run", "true", status=2, PYTHONPATH="") == missing

    (install,) = tmp_path.glob("usr/src/tandem-*/scripts/install")
    assert f"PREFIX=/usr /{install.relative_to(tmp_path)} shim\n" in (tmp_path / "DEBIAN/postinst").read_text()
    run(install, "shim", DESTDIR=tmp_path, PREFIX="/usr")
    assert_finds_its_shim(command)


def test_the_shim_needs_a_compiler(tmp_path):
    output = run("scripts/install", "shim", status=1, DESTDIR=tmp_path, CC="absent")
    assert re.match(r"error: absent is not installed.*\n  fix: .*CC=", output)


@pytest.mark.parametrize(
    ("release", "lacks", "why"),
    [
        ("7.2.12", None, None),
        ("6.12.48+deb13-amd64", None, "is too old: Tandem needs 7.2 or later"),
        ("7.3.4", "RUST", "was built without CONFIG_RUST"),
        ("7.3.4", "INFINIBAND", "was built without CONFIG_INFINIBAND"),
        ("7.3.4", "CONFIGFS_FS", "was built without CONFIG_CONFIGFS_FS"),
        ("7.3.4", "BLOCK", "was built without CONFIG_BLOCK"),
    ],
)
def test_dkms_conf_rules_out_a_kernel_and_says_why(tmp_path, release, lacks, why):
    (tmp_path / "scripts").symlink_to("/src/scripts")
    (tmp_path / "dkms.conf").write_text(Path("/src/packaging/dkms.conf").read_text())
    (tmp_path / "include/generated").mkdir(parents=True)
    (tmp_path / "include/generated/utsrelease.h").write_text(f'#define UTS_RELEASE "{release}"\n')
    options = {"RUST", "INFINIBAND", "CONFIGFS_FS", "BLOCK"} - {lacks}
    (tmp_path / ".config").write_text("".join(f"CONFIG_{name}=y\n" for name in options))

    def read_for(action):
        script = f". {tmp_path}/dkms.conf; [[ {release} =~ $BUILD_EXCLUSIVE_KERNEL ]] && echo built || echo skipped"
        return run("bash", "-c", script, kernel_source_dir=tmp_path, action=action).splitlines()

    said = ["skipped", f"Tandem is not built for this kernel. Linux {release} {why}"]
    assert read_for("build") == (said if why else ["built"])
    assert read_for("status") == (["skipped"] if why else ["built"])
