# SPDX-License-Identifier: GPL-2.0
"""--key-file: hands a secret to the module through the kernel's keyrings."""

import codecs
import os
import resource
from argparse import Namespace

from .report import CannotRun

LARGEST = 32767
"""The kernel's limit for the payload of a `logon` key, in bytes."""
WHITE_SPACE = b" \t\n\f\r"
"""What the module ignores at both ends of a secret."""
PROCESS_KEYRING = -2
ADD_KEY = {"x86_64": 248, "aarch64": 217, "riscv64": 217, "loongarch64": 217, "ppc64le": 269, "s390x": 278}
"""The number of add_key(2) for a 64-bit process, by machine. The C library has no wrapper for it."""
MAKE_ONE = "make a key file with 'umask 077; head -c 32 /dev/urandom | base64 >FILE', and copy it to the peer"
USE_KEYCTL = "add the key with keyctl, and give --set key=DESCRIPTION"


def read(name: str) -> bytes:
    """The secret in the file `name`, where "-" is standard input."""
    shown = "standard input" if name == "-" else f"'{name}'"
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            content = file.read(LARGEST + 1)
    except OSError as error:
        raise CannotRun(f"cannot read the key from {shown}: {error.strerror}") from error
    if len(content) > LARGEST:
        raise CannotRun(f"{shown} is over {LARGEST} bytes, which is the kernel's limit for a key", MAKE_ONE)
    secret = content.removeprefix(codecs.BOM_UTF8).strip(WHITE_SPACE)
    if not secret:
        raise CannotRun(f"{shown} holds no key: it is empty or blank", MAKE_ONE)
    return secret


def given(options: Namespace) -> bytes | None:
    """The secret of --key-file, or None without that option."""
    if options.key_file is None:
        return None
    if "key" in options.settings:
        raise CannotRun("--key-file and --set key= both name a key", "give only one of them")
    # A core dump would hold the secret.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return read(options.key_file)


def install(endpoint: str, secret: bytes | None) -> dict[str, str]:
    """Add `secret` to the process keyring, and return the setting that names it.

    The kernel destroys that keyring when the process ends, even by SIGKILL. No process can read a `logon` key.
    """
    if secret is None:
        return {}
    import ctypes

    machine, bits = os.uname().machine, 8 * ctypes.sizeof(ctypes.c_void_p)
    if machine not in ADD_KEY or bits != 64:
        raise CannotRun(f"--key-file does not support {bits}-bit Python on {machine}", USE_KEYCTL)
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    syscall.argtypes = [ctypes.c_long, *[ctypes.c_char_p] * 3, ctypes.c_size_t, ctypes.c_long]
    syscall.restype = ctypes.c_long
    description = f"tandem:{endpoint}"
    if syscall(ADD_KEY[machine], b"logon", os.fsencode(description), secret, len(secret), PROCESS_KEYRING) < 0:
        raise CannotRun(
            f"the kernel did not take the key: add_key: {os.strerror(ctypes.get_errno())}",
            "the kernel needs CONFIG_KEYS and room in /proc/key-users, and a container may forbid add_key",
        )
    return {"key": description}
