"""Stands in for an overlay: a tree of links to the user's files, each of which is copied before it is changed.

A seccomp filter holds up each system call that could change a file. The supervisor, which traces the script, then makes
the copy, or fails the call if its path is outside the mirror. `redirect` keeps the script's paths inside.
"""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shutil
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

libc = ctypes.CDLL(None, use_errno=True)
made: set[Path] = set()  # in /dev/shm, where native code keeps semaphores and a loader's batches
ROOT = os.environ.get("TCWORK_MIRROR", "")  # empty in a process that does not run in a mirror

# The system calls, by their arguments: a path (p), one to remove (r), a folder to make (m), the next path's folder (d),
# and flags (f). Then the filter's name for the processor, and the registers of a call and its arguments.
_X86 = {"pf": [2], "dpf": [257], "r": [87], "dr": [263], "pp": [82, 86], "dpdp": [264, 265, 316], "m": [83]}
_X86 |= {"dm": [258], "-p": [88], "-dp": [266], "dp": [259, 260, 261, 268, 280, 452]}
_X86 |= {"p": [76, 80, 84, 85, 90, 92, 94, 132, 133, 188, 189, 197, 198, 235]}
_ARM = {"dpf": [56], "dr": [35], "dpdp": [37, 38, 276], "dm": [34], "-dp": [36], "p": [5, 6, 14, 15, 45, 49]}
_ARM |= {"dp": [33, 53, 54, 88, 452]}
_CALLS, _CHDIR, _PROCESSOR, _REGISTERS = _X86, 80, 0xC000003E, (15, 14, 13, 12, 7)
if platform.machine() == "aarch64":
    _CALLS, _CHDIR, _PROCESSOR, _REGISTERS = _ARM, 49, 0xC00000B7, (8, 0, 1, 2, 3)
_LETTERS = {number: letters for letters, numbers in _CALLS.items() for number in numbers}
_NOT_OFFERED = 425, 437  # io_uring and openat2, whose flags the filter cannot see
_LOAD, _IF_EQUAL, _IF_ANY_OF, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE, _NO_SUCH_CALL = 0x7FFF0000, 0x7FF00000, 0x50026
_SECCOMP, _NO_NEW_PRIVILEGES, _SECCOMP_EVENT = 22, 38, 7
_TRACE_ME, _CONTINUE, _SET_OPTIONS, _GET_REGISTERS, _SET_REGISTERS = 0, 7, 0x4200, 0x4204, 0x4205
_OPTIONS = 0x10009E  # follow seccomp, new threads, processes and programs; kill them all if we die
_OF_THE_SYSTEM = re.compile(r"/(proc|sys|dev)/")
_FOLDERS = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR")
_TAKE_PATHS = (
    "builtins.open io.open os.open os.stat os.access os.listdir os.scandir os.chdir os.mkdir os.rmdir os.remove "
    "os.unlink os.rename os.replace os.link os.symlink os.readlink os.chmod os.utime os.truncate shutil.rmtree "
    "sqlite3.connect torch.save safetensors.torch.save_file"
)


def enter(own: Path) -> None:
    """Confines this process, and all that it starts, to the folder above `own`. Its parent must `resume` them."""
    rules = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _PROCESSOR), (_RETURN, 0, 0, _NO_SUCH_CALL), (_LOAD, 0, 0, 0)]
    for number in (*_LETTERS, *_NOT_OFFERED):
        then = [(_RETURN, 0, 0, _TRACE if number in _LETTERS else _NO_SUCH_CALL)]
        if (flags := _LETTERS.get(number, "").find("f")) > 0:
            writes = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
            then = [(_LOAD, 0, 0, 16 + 8 * flags), (_IF_ANY_OF, 0, 1, writes), *then, (_RETURN, 0, 0, _ALLOW)]
        rules += [(_IF_EQUAL, 0, len(then), number), *then]
    code = b"".join(struct.pack("HBBI", *rule) for rule in (*rules, (_RETURN, 0, 0, _ALLOW)))
    (root := own / "mirror").symlink_to("/")
    os.environ.update(TCWORK_MIRROR=str(root), TMPDIR=str(own))
    os.environ.update({name: f"{root}{os.environ[name]}" for name in _FOLDERS if os.getenv(name, "")[:1] == "/"})
    checked(libc.ptrace(_TRACE_ME, 0, None, None))
    signal.raise_signal(signal.SIGSTOP)
    checked(libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    checked(libc.prctl(_SECCOMP, 2, (ctypes.c_char_p * 2)(len(rules) + 1, code), 0, 0))  # type: ignore[misc]
    os.chdir(f"{root}{Path.cwd()}")


def resume(pid: int, status: int, scratch: Path) -> None:
    """Lets a traced thread go on, after dealing with the system call at which it has stopped."""
    event, number = status >> 16, os.WSTOPSIG(status)
    if number == signal.SIGSTOP:  # its first stop
        libc.ptrace(_SET_OPTIONS, pid, None, ctypes.c_long(_OPTIONS))
    elif event == _SECCOMP_EVENT:
        registers = (ctypes.c_int64 * 34)()
        buffer = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
        try:
            checked(libc.ptrace(_GET_REGISTERS, pid, ctypes.c_long(1), buffer))
            for index in list(_refused(pid, [registers[each] for each in _REGISTERS], scratch)):
                registers[_REGISTERS[index]] = 1  # no path is at this address, so the call fails
                checked(libc.ptrace(_SET_REGISTERS, pid, ctypes.c_long(1), buffer))
        except (OSError, RecursionError) as error:
            print(f"tcwork stopped a process before a write: {error}", file=sys.stderr)
            libc.kill(pid, signal.SIGKILL)
    libc.ptrace(_CONTINUE, pid, None, ctypes.c_long(0 if event or number == signal.SIGSTOP else number))


def redirect(script: Path) -> Path:
    """Makes Python take absolute paths in the mirror, and gives the script's own."""

    def redirected(name: str, function: Any, *args: Any, **kwargs: Any) -> Any:
        if name in ("shutil.rmtree", "sqlite3.connect") and args and os.access(args[0], os.F_OK):
            os.utime(args[0])  # which replaces the link, since they would notice it
        return function(*map(_inside, args), **{key: _inside(value) for key, value in kwargs.items()})

    for name in _TAKE_PATHS.split():
        with suppress(ImportError, AttributeError):
            function = resolve_name(name)
            patch(name, update_wrapper(partial(redirected, name, function), function)).start()
    os.supports_follow_symlinks.add(os.stat)
    os.utime(script)  # the modules beside it are then found in the mirror too
    return Path(_inside(script))


def checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _inside(value: Any) -> Any:
    path = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    is_outside = path[:1] == "/" and not path.startswith(ROOT.rsplit("/", 2)[0]) and not _OF_THE_SYSTEM.match(path)
    return ROOT + path if is_outside else value


def _refused(pid: int, call: list[int], scratch: Path) -> Iterator[int]:
    """Copies what the call would change, and gives the place of each argument that is a path outside the mirror."""
    letters, folder = _LETTERS[call[0]], "cwd"
    is_emptied = "f" in letters and bool(call[len(letters)] & os.O_TRUNC)
    for index, (letter, value) in enumerate(zip(letters, call[1:], strict=False), 1):
        if letter == "d":
            folder = f"fd/{number}" if (number := ctypes.c_int(value).value) >= 0 else "cwd"
        elif letter in "prm" and value:
            with Path(f"/proc/{pid}/mem").open("rb", 0) as memory:
                given = Path(os.fsdecode(os.pread(memory.fileno(), 4096, value).partition(b"\0")[0]))
            start = Path() if given.is_absolute() else Path(f"/proc/{pid}/{folder}").readlink()
            path = start / given
            path = _own(path.parent, scratch) / path.name if letter in "rm" else _own(path, scratch, is_emptied)
            if path.is_relative_to("/dev/shm") and not os.path.lexists(path):
                made.add(path)
            is_a_device = _OF_THE_SYSTEM.match(str(path)) and not path.is_relative_to("/dev/shm")
            is_only_entered = (letter == "m" or call[0] == _CHDIR) and path.is_dir()
            if not (path.is_relative_to(scratch) or path in made or is_a_device or is_only_entered):
                print(f"tcwork kept the script from changing {path}. Use a relative path.", file=sys.stderr)
                yield index


def _own(path: Path, scratch: Path, is_emptied: bool = False) -> Path:
    """Where the path leads, after each link that left the mirror has become a copy, or a folder of links."""
    if path == path.parent:
        return path
    path = Path(os.path.normpath(_own(path.parent, scratch) / path.name))
    if not path.is_relative_to(scratch) or not os.path.islink(path):  # noqa: PTH114 - Path may raise
        return path
    real, copy = path.parent / path.readlink(), scratch / f"copy-{os.getpid()}"
    if Path(os.path.normpath(real)).is_relative_to(scratch):
        return _own(real, scratch, is_emptied)
    if real.is_dir():
        copy.mkdir()
        root = Path(*path.parts[: len(scratch.parts) + 2])
        known = {each for end in (Path.cwd(), Path.home()) for each in (end, *end.parents) if each.parent == real}
        # A cluster's /home may not be listed. The user's own links stay in the mirror.
        for entry in real.iterdir() if os.access(real, os.R_OK) else known:
            (copy / entry.name).symlink_to(f"{root}{os.path.realpath(entry)}" if entry.is_symlink() else entry)
        path.unlink()
    elif real.is_file():
        copy.touch() if is_emptied else shutil.copy2(real, copy)
    else:
        return real
    return copy.rename(path)
