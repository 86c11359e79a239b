"""Runs a command so that it can change no file and leave no process: `python -m sandbox PARENT SCRATCH COMMAND...`.

The kernel enforces both, so they hold for native code and subprocesses too. The command sees each file system through
an overlay that takes its writes. Where mounting is forbidden, as in Docker, a `mirror` takes them.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tcwork.tuning.scripts import mirror
from tcwork.tuning.scripts.mirror import checked, libc

UNPROTECTED = 77  # the exit status of a way to confine that has failed, so that the other is tried

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 0x1000, 0x4000, 0x40000
_LOCKED_FLAGS = 0xE  # nosuid, nodev and noexec
_DEATH_SIGNAL, _SUBREAPER, _THREADS_TOO = 1, 36, 0x40000000
_NEWS = signal.SIGTERM, signal.SIGCHLD
_OF_THE_KERNEL = (Path("/dev"), Path("/proc"), Path("/sys"))
_SHARED_MEMORY = Path("/dev/shm")


def supervise(parent: int, scratch: Path, command: list[str]) -> int:
    """Runs the command until it ends, the parent dies or a SIGTERM comes, and then kills all that it started."""
    libc.prctl(_SUBREAPER, 1, 0, 0, 0)  # daemons become our children
    signal.pthread_sigmask(signal.SIG_BLOCK, _NEWS)
    libc.prctl(_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0)
    own, status = Path(tempfile.mkdtemp(dir=scratch)), 0  # each run starts from the user's files
    for confine in (_enter_overlay, mirror.enter) if _suits_an_overlay() else (mirror.enter, _enter_overlay):
        if os.getppid() != parent or (status := _run(command, confine, own)) != UNPROTECTED:
            break
    with suppress(ChildProcessError):  # which says that none is left
        while True:
            for pid, facts in processes("status").items():
                if re.search(rb"\n(PPid|TracerPid):\t%d\n" % os.getpid(), facts):
                    libc.kill(pid, signal.SIGKILL)
            os.waitpid(-1, _THREADS_TOO)
    for path in mirror.made:
        remove(path) if path.is_dir() else path.unlink(missing_ok=True)
    remove(own if os.getppid() == parent else scratch)
    return status if status >= 0 else 128 - status


def processes(file: str) -> dict[int, bytes]:
    """That file of /proc, for each process."""
    found = {}
    for path in Path("/proc").glob(f"[0-9]*/{file}"):
        with suppress(OSError):
            found[int(path.parent.name)] = path.read_bytes()
    return found


def remove(folder: Path) -> None:
    """Removes a folder, also where it has no permissions, like the work folders of an overlay."""
    for outer, inner, _ in os.walk(folder):
        for path in (Path(outer, name) for name in inner):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _run(command: list[str], confine: Callable[[Path], None], own: Path) -> int:
    if not (child := os.fork()):  # a failed attempt to confine cannot be undone, so each has its own process
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _NEWS)
            libc.prctl(_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
            confine(own)
            os.execv(command[0], command)
        finally:
            os._exit(UNPROTECTED)
    while signal.sigwait(_NEWS) == signal.SIGCHLD:
        for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG | _THREADS_TOO), (0, 0)):
            if os.WIFSTOPPED(status):
                mirror.resume(pid, status, own)
            elif pid == child:
                return os.waitstatus_to_exitcode(status)
    return -signal.SIGTERM


def _suits_an_overlay() -> bool:
    """In a user namespace it cannot copy a file of another owner or group, as in a team's shared folder."""
    stats = map(Path.lstat, [Path(), *islice(Path().glob("*"), 1000)])
    return os.getuid() == 0 or {(stat.st_uid, stat.st_gid) for stat in stats} == {(os.getuid(), os.getgid())}


def _enter_overlay(own: Path) -> None:
    user, group, here, scratch = os.getuid(), os.getgid(), Path.cwd(), own.parent
    if is_unprivileged := libc.unshare(_NEW_MOUNTS) != 0:
        checked(libc.unshare(_NEW_USERS | _NEW_MOUNTS))
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)  # no other process sees our mounts
    overlay = _Overlay(own, "userxattr" if is_unprivileged else "redirect_dir=on")
    overlay.cover(Path("/"))
    overlay.cover(_SHARED_MEMORY)
    # A user namespace cannot write below a folder of another owner, unless an overlay starts below it.
    for folder in sorted({Path.home().resolve(), here} if is_unprivileged else ()):
        if folder.is_dir():
            overlay.cover(folder)
    if (cache := Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()).is_dir():
        overlay.cover(cache, scratch / "cache")  # a model is downloaded only by the first run
    _mount(scratch, overlay.inside(scratch), flags=_BIND)
    if not overlay.is_mounted:
        raise OSError("This kernel has no overlay file system.")
    os.chroot(overlay.root)
    os.chdir(here)


class _Overlay:
    """A second root, in which every file is as in the real one until it is written."""

    def __init__(self, folder: Path, options: str) -> None:
        self._folder, self._options, self.is_mounted = folder, options, False
        self.root, self._memory = folder / "root", folder / "memory"
        lines = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
        escaped = (line.split()[4] for line in lines)
        self._mounts = {folder, *(Path(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), x)) for x in escaped)}
        for each in (self.root, self._memory):
            each.mkdir()
            _mount("tmpfs", each, "tmpfs")

    def inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def cover(self, path: Path, layers: Path | None = None) -> None:
        target, below = self.inside(path), {mount for mount in self._mounts if path in mount.parents}
        if path in _OF_THE_KERNEL:
            _mount(path, target, flags=_BIND | _RECURSIVE)
        elif path == self._folder or not os.access(path, os.R_OK):
            return
        elif path.is_dir() and self._lay_over(path, layers):
            for mount in sorted(mount for mount in below if below.isdisjoint(mount.parents)):
                self.cover(mount)
        elif below:  # a user namespace may not lay an overlay over other mounts
            _mount("tmpfs", target, "tmpfs")
            for entry in path.iterdir():
                with suppress(OSError):  # it is then missing
                    self._add(entry)
        else:
            _mount(path, target, flags=_BIND)
            _mount(path, target, flags=_BIND | _REMOUNT | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED_FLAGS)

    def _add(self, entry: Path) -> None:
        target = self.inside(entry)
        if entry.is_symlink() or (entry.is_file() and entry.stat().st_size < 2**20):
            shutil.copy2(entry, target, follow_symlinks=False)
            return
        target.mkdir() if entry.is_dir() else target.touch()
        try:
            self.cover(entry)
        except OSError:
            libc.umount2(bytes(target), 2)  # never leave a writable view of the real file
            raise

    def _lay_over(self, path: Path, layers: Path | None) -> bool:
        """Mounts an overlay whose writes go to the disk, or else to memory, since not every disk can take them."""
        in_memory = Path(tempfile.mkdtemp(dir=self._memory))
        on_disk = [] if path == _SHARED_MEMORY else [layers or self._folder / in_memory.name]
        for folder in (*on_disk, in_memory):
            parts = {"lowerdir": path, "upperdir": folder / "upper", "workdir": folder / "work"}
            for name in ("upper", "work"):
                (folder / name).mkdir(parents=True, exist_ok=True)
            listed = ",".join(name + "=" + re.sub(r"[,:\\]", r"\\\g<0>", str(part)) for name, part in parts.items())
            for options in (f"{listed},{self._options}", listed):
                with suppress(OSError):
                    _mount("overlay", self.inside(path), "overlay", options=options)
                    self.is_mounted = True
                    return True
        return False


def _mount(source: Path | str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    checked(libc.mount(os.fsencode(source), bytes(target), kind.encode(), flags, os.fsencode(options)))


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
