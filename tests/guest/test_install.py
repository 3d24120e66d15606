# SPDX-License-Identifier: GPL-2.0
"""Installing on a clean Debian 13, as Documentation/user/install.rst says to, and then using the result.

Packages are installed and modules built in a chroot on the host. A guest then loads them from that root.
"""

import json
import subprocess

import pytest
from clean_root import APT, clean_root
from endpoint import LONG_TIMEOUT_MS, Endpoint

pytestmark = pytest.mark.soak

BUILD_TOOLS = "bc bindgen bison flex gcc kmod libssl-dev make rust-src rustc rustfmt xz-utils"


@pytest.fixture
def root(modules):
    with clean_root() as root:
        yield root


def use(root, lab):
    """Each node runs only what is installed in the root."""
    primary, secondary = lab.nodes
    options = f"options ib_tandem role=secondary service=99 sockets=on peer_timeout_ms={LONG_TIMEOUT_MS}\n"
    (root.path / "etc/modprobe.d/own.conf").write_text(options)
    root.build_the_sample(root.release)
    for node in lab.nodes:
        node.rmmod("rust_rdma", "rust_rdma_support")
    try:
        secondary.run(root.command("modprobe ib_tandem; insmod /srv/echo/my_echo.ko"))
        Endpoint(secondary).wait_for_state("listening")
        check = f"tandem check 192.0.2.2 --service 99 --size 64k --count 10 --timeout {LONG_TIMEOUT_MS // 1000} --json"
        assert json.loads(primary.run(root.command(check)).output)["result"] == "pass"
        assert Endpoint(secondary).stat("rx_bytes") == 20 << 16
        listening = "import socket; s = socket.create_server(('', 7000)); print(*open('/proc/net/tandem'))"
        job = secondary.run(root.command(f'setpriv --reuid nobody tandem run python3 -c "{listening}"'))
        assert "0.0.0.0:7000" in job.output
        primary.run(root.command("tandem doctor; insmod /srv/echo/my_echo.ko peer=192.0.2.2"))
        primary.wait_for_log("my_echo: all 3 words came back")
    finally:
        for node in lab.nodes:
            node.try_rmmod("my_echo")


def test_the_dkms_package(root, lab):
    root.add_the_package()
    output = root.run(f"{APT} install /srv/package.deb", succeeds=False)
    assert "apt install linux-source" in root.run(f"/etc/kernel/header_postinst.d/check-tandem {root.release}")
    root.install_the_source_named_in(output)
    assert f"{root.release}, x86_64: installed" in root.run("dkms status tandem")
    assert root.run(f"modinfo -k {root.release} -F signer ib_tandem").strip()
    assert (root.path / "usr/share/man/man8/tandem.8.gz").exists()
    # The kit must not depend on the kernel's source.
    root.run(f"{APT} purge 'linux-source-*'")
    use(root, lab)

    root.run(f"{APT} purge tandem-dkms")
    assert root.leftovers() == ""


def test_a_fresh_clone(root, lab, tmp_path):
    """It has what a commit of the checkout would have."""
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        f"--git-dir={tmp_path}",
        "--work-tree=/src",
    ]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "All"]):
        subprocess.run(git + command, cwd="/src", check=True, timeout=60)
    subprocess.run(["git", "clone", "-q", tmp_path, root.path / "srv/clone"], check=True, timeout=60)
    make = f"make -j$(nproc) -C /srv/clone KDIR={root.kernel}/build"

    root.run(f"{APT} install {BUILD_TOOLS} python3 python3-docutils")
    root.install_the_source_named_in(root.run(f"{make} metadata", succeeds=False))
    root.run(f"{make} metadata; {make}; {make} install; mv /srv/clone /srv/moved; mkdir -p /etc/modprobe.d")
    use(root, lab)

    root.run(f"mv /srv/moved /srv/clone; {make} uninstall; mkdir -p /var/lib/dkms")
    assert root.leftovers() == ""
