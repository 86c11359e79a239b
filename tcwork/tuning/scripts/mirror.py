"""Stands in for an overlay: a tree of links to the user's files, each of which is copied before it is changed.

A seccomp filter holds up each system call that could change a file. The supervisor, which traces the script, then makes
the copy, or fails the call if its path is outside the mirror. `redirect` keeps the script's paths inside.
"""

from __future__ import annotations

import ctypes
import errno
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
ROOT = os.environ.get("TCWORK_MIRROR", "")  # SCRATCH/RUN/mirror, in a process that runs in one
_SMALL_BYTES, _FEW_FILES = 2**16, 200

# Each system call's name, its numbers on x86 and ARM, and its arguments: a path (p), one to remove (r), a folder to
# make (m) or to enter (e), the next path's folder (d), flags (f), or another (-).
_TABLE = """
open 2 - pf           openat 257 56 dpf         creat 85 - p             truncate 76 45 p
unlink 87 - r         unlinkat 263 35 dr        rmdir 84 - p             chdir 80 49 e
mkdir 83 - m          mkdirat 258 34 dm         mknod 133 - p            mknodat 259 33 dp
rename 82 - pp        renameat 264 38 dpdp      renameat2 316 276 dpdp   utime 132 - p
link 86 - pp          linkat 265 37 dpdp        symlink 88 - -p          symlinkat 266 36 -dp
chmod 90 - p          fchmodat 268 53 dp        fchmodat2 452 452 dp     utimes 235 - p
chown 92 - p          fchownat 260 54 dp        lchown 94 - p            futimesat 261 - dp
setxattr 188 5 p      removexattr 197 14 p      lsetxattr 189 6 p        lremovexattr 198 15 p    utimensat 280 88 dp
"""
_IS_ARM = platform.machine() == "aarch64"
_LETTERS = {int(row[_IS_ARM]): row[2] for row in re.findall(r"\w+ (\d+) (\S+) (\S+)", _TABLE) if row[_IS_ARM] != "-"}
# The filter's name for the processor, and the registers that hold a call's number and arguments.
_PROCESSOR, _REGISTERS = (0xC00000B7, (8, 0, 1, 2, 3)) if _IS_ARM else (0xC000003E, (15, 14, 13, 12, 7))
_NOT_OFFERED = 425, 437  # io_uring and openat2, whose flags the filter cannot see
_LOAD, _IF_EQUAL, _IF_ANY_OF, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE, _NO_SUCH_CALL = 0x7FFF0000, 0x7FF00000, 0x50026
_SECCOMP, _NO_NEW_PRIVILEGES, _SECCOMP_EVENT = 22, 38, 7
_TRACE_ME, _CONTINUE, _SET_OPTIONS, _GET_REGISTERS, _SET_REGISTERS = 0, 7, 0x4200, 0x4204, 0x4205
_OPTIONS = 0x10009E  # follow seccomp, new threads, processes and programs; kill them all if we die
_OF_THE_SYSTEM = re.compile(r"/(proc|sys|dev)/")
_FOLDERS = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR")
_TAKE_PATHS = (
    "builtins.open io.open os.open os.stat os.lstat os.access os.listdir os.scandir os.chdir os.mkdir os.rmdir "
    "os.remove os.unlink os.rename os.replace os.link os.symlink os.readlink os.chmod os.utime os.truncate "
    "shutil.rmtree sqlite3.connect torch.save torch.load safetensors.safe_open safetensors.torch.safe_open "
    "safetensors.torch.save_file"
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


def resume(pid: int, status: int, own: Path) -> None:
    """Lets a traced thread go on, after dealing with the system call at which it has stopped."""
    event, number = status >> 16, os.WSTOPSIG(status)
    if number == signal.SIGSTOP:  # its first stop
        libc.ptrace(_SET_OPTIONS, pid, None, ctypes.c_long(_OPTIONS))
    elif event == _SECCOMP_EVENT:
        registers = (ctypes.c_int64 * 34)()
        buffer = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
        try:
            checked(libc.ptrace(_GET_REGISTERS, pid, ctypes.c_long(1), buffer))
            for index in list(_refused(pid, [registers[each] for each in _REGISTERS], own / "mirror")):
                registers[_REGISTERS[index]] = 1  # no path is at this address, so the call fails
                if not _IS_ARM:
                    registers[15], registers[10] = -1, -errno.EROFS  # skips it, for a clearer error
                checked(libc.ptrace(_SET_REGISTERS, pid, ctypes.c_long(1), buffer))
        except (OSError, RecursionError) as error:
            print(f"tcwork stopped a process before a write: {error}", file=sys.stderr)
            libc.kill(pid, signal.SIGKILL)
    libc.ptrace(_CONTINUE, pid, None, ctypes.c_long(0 if event or number == signal.SIGSTOP else number))


def redirect(script: Path) -> Path:
    """Makes Python take absolute paths in the mirror, and gives the script's own."""
    for name in _TAKE_PATHS.split():
        with suppress(ImportError, AttributeError):
            function = resolve_name(name)
            patch(name, update_wrapper(partial(_redirected, name, function), function)).start()
    os.supports_follow_symlinks.add(os.stat)
    return Path(_inside(script))


def checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _redirected(name: str, function: Any, *given: Any, **keywords: Any) -> Any:
    """Calls it with paths in the mirror, whose own links must not show."""
    args, path = list(map(_inside, given)), given[0] if given else "."
    if name in ("shutil.rmtree", "sqlite3.connect") and os.access(path, os.F_OK):
        os.utime(path)  # any change replaces a link
    elif name == "os.scandir" and not isinstance(path, int):  # a walk would not enter a link
        for link in [entry for entry in function(*args) if entry.is_symlink() and entry.is_dir()]:
            os.utime(link)
    elif name == "os.lstat" or (name == "os.stat" and keywords.get("follow_symlinks") is False):
        with suppress(OSError):
            target = os.fsdecode(os.readlink(path, dir_fd=keywords.get("dir_fd")))
            if _inside(target) != target and Path(target).name == Path(os.fsdecode(path)).name:
                return os.stat(path, dir_fd=keywords.get("dir_fd"))
    return function(*args, **{key: _inside(value) for key, value in keywords.items()})


def _inside(value: Any) -> Any:
    path = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    scratch = ROOT.rsplit("/", 2)[0]
    is_outside = path[:1] == "/" and not path.startswith(scratch) and not _OF_THE_SYSTEM.match(path)
    return ROOT + path if is_outside else value


def _refused(pid: int, call: list[int], root: Path) -> Iterator[int]:
    """Copies what the call would change, and gives the place of each argument that is a path outside the mirror."""
    letters, folder = _LETTERS[call[0]], "cwd"
    is_emptied = "f" in letters and bool(call[len(letters)] & os.O_TRUNC)
    for index, (letter, value) in enumerate(zip(letters, call[1:], strict=False), 1):
        if letter == "d":
            folder = f"fd/{number}" if (number := ctypes.c_int(value).value) >= 0 else "cwd"
        elif letter in "prme" and value:
            with Path(f"/proc/{pid}/mem").open("rb", 0) as memory:
                given = Path(os.fsdecode(os.pread(memory.fileno(), 4096, value).partition(b"\0")[0]))
            path = given if given.is_absolute() else Path(f"/proc/{pid}/{folder}").readlink() / given
            path = _own(path.parent, root) / path.name if letter in "rm" else _own(path, root, is_emptied)
            if path.is_relative_to("/dev/shm") and not os.path.lexists(path):
                made.add(path)
            is_a_device = _OF_THE_SYSTEM.match(str(path)) and not path.is_relative_to("/dev/shm")
            is_harmless = path in made or is_a_device or (letter in "me" and path.is_dir())
            if not (path.is_relative_to(root.parents[1]) or is_harmless):
                print(f"tcwork kept the script from changing {path}.", file=sys.stderr)
                yield index


def _own(path: Path, root: Path, is_emptied: bool = False) -> Path:
    """Where the path leads, after each link that left the mirror has become a copy, or a folder of links."""
    if path == path.parent:
        return path
    path, scratch = Path(os.path.normpath(_own(path.parent, root) / path.name)), root.parents[1]
    if not path.is_relative_to(scratch) or not os.path.islink(path):  # noqa: PTH114 - Path may raise
        return path
    real, copy = path.parent / path.readlink(), scratch / f"copy-{os.getpid()}"
    if Path(os.path.normpath(real)).is_relative_to(scratch):
        return _own(real, root, is_emptied)
    if real.is_dir():
        copy.mkdir()
        known = [each for end in (Path.cwd(), Path.home()) for each in (end, *end.parents) if each.parent == real]
        entries = set(real.iterdir() if os.access(real, os.R_OK) else known)  # a cluster's /home may not be listed
        for entry in entries:
            is_plain = len(entries) <= _FEW_FILES and os.access(entry, os.R_OK) and entry.is_file()
            if is_plain and entry.stat().st_size < _SMALL_BYTES and not entry.is_symlink():
                shutil.copy2(entry, copy)  # git, for one, minds a link
            else:  # the user's own links stay in the mirror
                (copy / entry.name).symlink_to(f"{root}{os.path.realpath(entry)}" if entry.is_symlink() else entry)
        path.unlink()
    elif real.is_file():
        copy.touch() if is_emptied else shutil.copy2(real, copy)
    else:
        return real
    return copy.rename(path)
