"""Runs scripts on the CPU, under the limits of a container if asked, and notes what a folder holds."""

import ctypes
import platform
import struct
from pathlib import Path

_libc = ctypes.CDLL(None)
_MOUNT, _UNSHARE, PTRACE = (40, 97, 117) if platform.machine() == "aarch64" else (165, 272, 101)


def cpu_machine(device):
    from tests.support.tuning import H100, CpuMachine

    return CpuMachine(H100, device)


def forbid_mounts(*other_calls):
    """As in Docker, a seccomp filter makes those system calls fail."""
    rules = [(0x20, 0, 0, 0)]
    for number in (_MOUNT, _UNSHARE, *other_calls):
        rules += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50001)]
    code = b"".join(struct.pack("HBBI", *rule) for rule in (*rules, (0x06, 0, 0, 0x7FFF0000)))
    _libc.prctl(38, 1, 0, 0, 0)
    assert _libc.prctl(22, 2, (ctypes.c_char_p * 2)(len(rules) + 1, code), 0, 0) == 0


def drop_privileges():
    """Takes CAP_SYS_ADMIN from the next program, so that root too needs a user namespace."""
    _libc.prctl(24, 21, 0, 0, 0)


def contents(folder):
    """Each path below it, with its content, mode and time of change."""
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in Path(folder).rglob("*")
    }
