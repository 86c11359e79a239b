"""The sandbox changes no file and leaves no process, with an overlay and with a mirror."""

import os
import signal
import sqlite3
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tcwork.tuning.scripts import sandbox
from tests.support.processes import has_ended
from tests.support.script_runs import PTRACE, contents, drop_privileges, forbid_mounts

SYSTEMS = {"as it is": None, "unprivileged": drop_privileges, "no mounts": forbid_mounts}
ENTER = """
import os, sys
from pathlib import Path
from tcwork.tuning.scripts import mirror
args, sys.modules["torch"] = sys.argv[1:], None  # which is slow to import
if mirror.ROOT:
    mirror.redirect(Path("log.txt").absolute())
"""
WRITES = """
import ctypes, multiprocessing, shutil, sqlite3, subprocess, tempfile
import numpy as np
read = lambda name: Path(name).read_text()
Path("data/classes.json").write_text("[]")
assert [path.name for path in Path().rglob("*.jpg")] == ["1.jpg"] and not os.path.islink("large.bin")
assert ("data/cat", [], ["1.jpg"]) in os.walk("data") and os.path.islink("link")
assert subprocess.call(["test", "-L", "notes.txt"])
with open("log.txt", "a") as log:
    log.write(" new")
assert read("log.txt") == "old new"
shutil.rmtree("out")
os.makedirs("out/deep")
assert os.listdir("out") == ["deep"]
Path("part").write_text("new")
os.replace("part", "last.pt")
assert read("last.pt") == "new"
os.chmod("last.pt", 0o600)
Path("link/far.txt").write_text("new")
assert read("link/far.txt") == "new"
Path(args[0], "far.txt").unlink()
os.makedirs(f"{args[0]}/run/1")
Path(args[0], "run/1/config").write_text("new")
assert os.path.lexists(f"{args[0]}/run") and os.listdir(args[0]) == ["run"] and read(f"{args[0]}/run/1/config") == "new"
shutil.rmtree(args[0])
assert not os.path.exists(args[0])
os.makedirs(os.path.expanduser("~/.cache/data"))
Path("~/.cache/data/set").expanduser().write_text("downloaded")
np.memmap("large.bin", np.uint8, "r+")[:] = 1
with sqlite3.connect("runs.db") as database:
    database.execute("insert into runs values (2)")
assert len(database.execute("select * from runs").fetchall()) == 2
subprocess.run("echo new > made.txt && rm notes.txt && cd data && echo new >> a && mv a b", shell=True, check=True)
assert (read("made.txt"), read("data/b")) == ("new\\n", "oldnew\\n") and not Path("notes.txt").exists()
Path(tempfile.mkdtemp(), "file").touch()
multiprocessing.Lock()
Path(f"/dev/shm/{Path.cwd().parents[1].name}").write_text("new")
libc = ctypes.CDLL(None)
libc.write(libc.open(OUTSIDE.encode(), os.O_WRONLY | os.O_TRUNC), b"new", 3)
libc.unlink(OUTSIDE.encode())
subprocess.run(["rm", "-rf", os.path.dirname(OUTSIDE)])
print("done")
"""
LINGERS = """
import os, subprocess, time
daemon = subprocess.Popen(["sleep", "100"], start_new_session=True)
print(os.getpid(), daemon.pid, flush=True)
time.sleep(100)
"""


@pytest.fixture
def files(tmp_path):
    for name in (
        "log.txt",
        "out/a/old.pt",
        "last.pt",
        "notes.txt",
        "data/a",
        "data/cat/1.jpg",
        "../far/far.txt",
        "../home/.cache/old",
    ):
        (path := tmp_path / "files" / "a project, mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
    project = tmp_path / "files" / "a project, mine"
    (project / "link").symlink_to("../far")
    (project / "large.bin").write_bytes(bytes(2**21))
    with sqlite3.connect(project / "runs.db") as database:
        database.executescript("create table runs (number); insert into runs values (1)")
    (tmp_path / "scratch").mkdir()
    return project


def command(files, program, *args):
    scratch = files.parents[1] / "scratch"
    words = [sandbox.__name__, str(os.getpid()), str(scratch), sys.executable, "-Bc", program, *args]
    return [sys.executable, "-Bm", *words]


def run(files, program, system, *args):
    environment = os.environ | {"HOME": str(files.parent / "home"), "XDG_CACHE_HOME": ""}
    options = {"cwd": files, "env": environment, "preexec_fn": system, "text": True}
    return subprocess.run(command(files, program, *args), capture_output=True, timeout=60, **options)


@pytest.mark.parametrize("system", SYSTEMS.values(), ids=SYSTEMS)
def test_a_script_reads_back_its_writes_and_no_file_changes(files, system):
    before, far = contents(files.parent), files.parent / "far"
    done = run(files, f"{ENTER}OUTSIDE = {str(files.parent / 'home/.cache/old')!r}{WRITES}", system, str(far))
    assert done.stdout == "done\n", done.stderr
    assert contents(files.parent) == before
    assert not Path("/dev/shm", files.parents[1].name).exists()
    assert {path.name for path in (files.parents[1] / "scratch").iterdir()} <= {"cache"}


def test_without_mounts_native_code_is_told_off_an_absolute_path(files):
    done = run(files, f"import os; os.system('echo new > \"{files}/log.txt\"')", forbid_mounts)
    assert f"from changing {files / 'log.txt'}" in done.stderr
    assert "Read-only file system" in done.stderr
    assert (files / "log.txt").read_text() == "old"


def test_nothing_runs_where_the_kernel_protects_nothing(files):
    done = run(files, "print('ran')", partial(forbid_mounts, PTRACE))
    assert (done.returncode, done.stdout) == (sandbox.UNPROTECTED, "")


@pytest.mark.parametrize("system", [None, forbid_mounts])
def test_a_request_to_stop_ends_even_a_daemon(files, system):
    with subprocess.Popen(command(files, LINGERS), stdout=subprocess.PIPE, preexec_fn=system) as supervisor:
        pids = list(map(int, supervisor.stdout.readline().split()))
        supervisor.terminate()
    assert [has_ended(pid, 0.1) for pid in pids] == [True, True]


def test_a_killed_parent_leaves_no_process_and_no_scratch_folder(files):
    start = "import os, subprocess, sys; sys.argv[4] = str(os.getpid()); subprocess.run(sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", start, *command(files, LINGERS)], stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        parent.send_signal(signal.SIGKILL)
        assert parent.stdout.read() == b""  # it ends with the last process that holds it
    assert [has_ended(pid) for pid in pids] == [True, True]
    assert not (files.parents[1] / "scratch").exists()
