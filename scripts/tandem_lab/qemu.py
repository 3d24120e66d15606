# SPDX-License-Identifier: GPL-2.0
"""One QEMU process: its command line, its sockets and its monitor."""

import json
import re
import socket
import subprocess
import threading
from pathlib import Path

from .config import Config
from .errors import LabError, NodeDown
from .shares import exported

# The slab caches that RDMA modules allocate from. Checking all caches would slow down every process start.
CHECKED_CACHES = "kmalloc-*,skbuff*,ib_*"


def host_tsc_khz() -> int:
    """Guests see the host's TSC. On x86, Linux's BogoMIPS is twice the TSC's frequency in MHz."""
    return round(500 * float(re.findall(r"bogomips\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]))


def x86_arguments(config: Config) -> list[str]:
    words = ["no_timer_check", "tsc=reliable", "unknown_nmi_panic"]  # The last is for Node._crash_if_hung.
    # A guest on a busy host fails to calibrate its TSC, and then has only jiffies for a clock.
    words += [f"tsc_early_khz={1_000_000 if config.icount else host_tsc_khz()}"]
    if not config.icount:
        words += ["no5lvl"]  # Each level of page table is walked in software.
    return words


def kernel_arguments(config: Config, number: int, folder: Path) -> str:
    words = [f"console={config.architecture.console}", "loglevel=5", "log_buf_len=4M", "printk.devkmsg=on"]
    words += ["oops=panic", "panic=-1", "panic_sys_info=all_bt", "mitigations=off", "cryptomgr.notests"]
    if config.arch == "amd64":
        words += x86_arguments(config)
    if not config.icount:
        # These cost time at boot or in each context switch, and Tandem uses none of them.
        words += ["psi=0", "audit=0", "lsm=capability"]
    if config.kernel == "debug":
        # Any debug flag turns off SLUB's sheaves, whose stale pointers would hide leaks from kmemleak.
        words += [f"slub_debug=Z,{CHECKED_CACHES}", "hash_pointers=always"]
    elif not config.icount:
        words += [f"slub_debug=FZP,{CHECKED_CACHES}", "hash_pointers=always", "kfence.sample_interval=100"]
    if config.strict_dma:
        # 128 MiB, in slots of 2 KiB. IPoIB fills an SRQ with 16 MiB for each port, and one node can have four.
        words += ["swiotlb=65536,force"]
    words += [f"NODE={number}", f"NODES={config.nodes}", f"SHARED={folder}/shared"]
    words += [f"MODULES={config.modules}", f"ROOT={config.root}"]
    return " ".join(words)


def machine(config: Config) -> str:
    if config.arch == "arm64":
        # Pointer authentication and the scalable vectors are slow to emulate.
        return "-machine virt,gic-version=3 -accel tcg -cpu max,pauth=off,sve=off,sme=off"
    # Without ERMS and FSRM, a copy costs instructions in proportion to what a real CPU spends.
    cpu = "max,-erms,-fsrm"
    if not config.icount:
        cpu += ",-fsrs"  # With FSRS, memset() uses `rep stosb`, which QEMU emulates one byte at a time.
    return "-accel kvm -cpu host" if config.kvm else f"-accel tcg -cpu {cpu}"


def command_line(config: Config, number: int, folder: Path) -> list[str]:
    options = [machine(config)]
    # The debug kernel has no ACPI, and the MP table lists one CPU per socket.
    options += ["-smp 1 -icount shift=0,sleep=off" if config.icount else "-smp 2,sockets=2"]
    options += [
        "-m 2G -nodefaults -no-user-config -display none -no-reboot",
        f"-kernel {folder}/kernel -initrd {folder}/initramfs",
        "-virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap",
        f"-virtfs local,path={folder}/shared,mount_tag=shared,security_model=none",
        f"-serial file:{folder}/console{number}",
        f"-qmp unix:{folder}/qmp{number}",
        "-device virtio-serial-pci,max_ports=2",
        f"-chardev socket,id=shell,path={folder}/shell{number} -device virtconsole,chardev=shell,nr=0",
        f"-chardev socket,id=agent,path={folder}/agent{number} -device virtserialport,chardev=agent,nr=1",
    ]
    if config.plugin:
        options += [f"-plugin {config.plugin}"]
    # Soft-RoCE can deadlock when it frees a packet from a page pool; see troubleshooting.rst.
    # Without mergeable buffers, virtio-net uses no page pool at this MTU.
    nic = f"romfile=,mrg_rxbuf={'on' if config.page_pool else 'off'},host_mtu={config.max_mtu}"
    for cable in range(config.cables):
        here, there = (f"{folder}/cable{cable}.{end}" for end in (number, 3 - number))
        options += [
            f"-netdev dgram,id=wire{cable},local.type=unix,local.path={here},remote.type=unix,remote.path={there}",
            # When on, this filter drops every packet while the card keeps its carrier. A hub would reorder packets.
            f"-chardev null,id=void{cable}",
            f"-object filter-redirector,id=loss{cable},netdev=wire{cable},outdev=void{cable},status=off",
            f"-device virtio-net-pci,id=nic{cable},netdev=wire{cable},mac=52:54:00:00:0{cable}:0{number},{nic}",
        ]
    for share in exported(config.shares):
        export = f"path=/proc/self/fd/{share.descriptor},mount_tag={share.tag}"
        options += [f"-virtfs local,{export},security_model=none,multidevs=remap"]
    qemu = str(config.architecture.qemu)
    return [qemu, *" ".join(options).split(), "-append", kernel_arguments(config, number, folder)]


class Qemu:
    def __init__(self, config: Config, number: int, folder: Path) -> None:
        self._console = folder / f"console{number}"
        self._console.write_bytes(b"")
        self._errors = folder / f"qemu{number}.log"
        self._asking = threading.Lock()
        self.commands = 0
        """How many QMP commands it has been given."""
        self.losses = 0
        """How often a cable has been made to lose its packets."""
        listeners = [self._listen(folder / f"{name}{number}") for name in ("qmp", "shell", "agent")]
        with self._errors.open("w") as log:
            self._process = subprocess.Popen(
                command_line(config, number, folder),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[share.descriptor for share in exported(config.shares)],
                # Ctrl-C must not reach QEMU. A new session would also stop that, but the scheduler can group
                # by session, and would then share the CPUs equally with the host's part of scripts/test.
                process_group=0,
            )
        try:
            self._qmp, self.shell, self.agent = (listener.accept()[0] for listener in listeners)
            self._qmp.settimeout(config.timeout)
            self._answers = self._qmp.makefile()
            self.ask("qmp_capabilities")
        except (OSError, NodeDown) as error:
            self._process.kill()
            self._process.wait()
            raise LabError(f"QEMU did not start: {self._errors.read_text().strip() or error}") from error
        finally:
            for listener in listeners:
                listener.close()

    @staticmethod
    def _listen(path: Path) -> socket.socket:
        path.unlink(missing_ok=True)
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
        listener.settimeout(30)
        return listener

    def ask(self, command: str, **arguments: object) -> None:
        """Run a QMP command."""
        with self._asking:
            self.commands += 1
            try:
                self._qmp.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
                for answer in map(json.loads, self._answers):
                    if "error" in answer:
                        raise LabError(f"QEMU refused {command}: {answer['error']['desc']}")
                    if "return" in answer:
                        return
            except ConnectionError:
                pass
            except TimeoutError:
                self._process.kill()
                raise NodeDown(f"QEMU itself hung; the console ends:\n{self.last_words()}") from None

        raise NodeDown(f"QEMU has exited; the console ends:\n{self.last_words()}")

    def lose_packets(self, cable: int, lose: bool) -> None:
        self.losses += lose
        self.ask("qom-set", path=f"/objects/loss{cable}", property="status", value="on" if lose else "off")

    def console(self) -> str:
        return self._console.read_text(errors="replace")

    def last_words(self) -> str:
        return "\n".join(self.console().splitlines()[-200:] + self._errors.read_text().splitlines())

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        for connection in (self._answers, self._qmp, self.shell, self.agent):
            connection.close()
