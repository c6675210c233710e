"""Runs through a real Slurm of one node, which the test starts on this machine. `make test-slurm` runs it."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from interp import Result

pytestmark = pytest.mark.slurm

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
KillWait=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=200000
PartitionName=cpu Nodes={host} Default=YES State=UP
"""
WAITS = """
import pathlib, time
import pandas as pd, interp

def run(model, settings):
    pathlib.Path("started").touch()
    while not pathlib.Path("go-on").exists():
        time.sleep(0.1)
    return interp.Result("waits", pd.DataFrame({"layer": [0]}))
"""


def said(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def wait_until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.3)


@pytest.fixture(scope="module")
def slurm():
    """With a key, ports and folders of its own, so that it touches no other Slurm."""
    missing = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]
    assert not missing, f"{missing[0]} is missing. On Debian: apt-get install munge slurmctld slurmd slurm-client"
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = one.getsockname()[1], other.getsockname()[1]
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, user=getpass.getuser(), home=home))
        (home / "munge.key").write_bytes(os.urandom(64))
        (home / "munge.key").chmod(0o600)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(home / "slurm.conf"))

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
        wait_until((home / "munge.socket").exists, "munged", 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: said("sinfo", "--noheader", "--format=%T") == "idle", "the node", 60)
        stack.callback(wait_until, lambda: not said("squeue", "--noheader"), "the jobs to end", 60)
        stack.callback(said, "scancel", "--name=interp")
        yield


@pytest.fixture
def start(slurm, tmp_path):
    def interp_run(*args):
        command = [sys.executable, "-m", "interp", "run", *map(str, args), "--n", "16", "--cluster", "slurm"]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return interp_run


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], "Requested node configuration is not available"),  # the default asks for a GPU
        (["--device", "cpu", "--cluster-option", "slurm_partition=gpu"], "invalid partition specified: gpu; "),
    ],
)
def test_a_refusal_has_slurms_own_reason(start, checkpoint, flags, reason):
    run = start("lens", "--model", checkpoint("qwen3"), *flags)
    last_line = run.communicate(timeout=300)[1].splitlines()[-1]
    assert run.returncode == 2 and last_line.startswith("error: the cluster refused") and reason in last_line


def test_one_model_fails_and_the_other_is_cancelled_and_resumed(start, checkpoint, tmp_path):
    (tmp_path / "waits.py").write_text(WAITS)
    broken = shutil.copytree(checkpoint("qwen3"), tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    args = "lens", "waits.py", "--model", checkpoint("qwen3"), "--model", broken, "--device", "cpu"
    saved = tmp_path / "results/my-llama-run"

    run = start(*args)
    wait_until(lambda: (tmp_path / "started").exists() or run.poll() is not None, "the second study")
    wait_until(lambda: len(said("squeue", "--noheader", "--format=%i").split()) < 2, "the broken model's job")
    said("scancel", said("squeue", "--noheader", "--format=%i"))
    error = run.communicate(timeout=300)[1]
    assert run.returncode == 1 and "Slurm says CANCELLED" in error and f"loading failed on {broken}" in error
    assert not (saved / "waits.json").exists()
    finished = (saved / "lens.json").stat().st_mtime_ns

    (tmp_path / "go-on").touch()
    run = start(*args)
    error = run.communicate(timeout=300)[1]
    assert run.returncode == 2 and "CANCELLED" not in error
    assert (saved / "lens.json").stat().st_mtime_ns == finished and len(Result.load(saved / "waits.json").table) == 1
    page = (tmp_path / "results/report.html").read_text()
    assert page.count("Failed: ") == 1 and f"Failed: loading, on {broken}" in page


def test_a_job_that_nears_its_time_limit_stops_and_names_what_is_left(start, checkpoint, tmp_path):
    (tmp_path / "waits.py").write_text(WAITS)
    run = start(
        "waits.py", "lens", "--model", checkpoint("qwen3"), "--device", "cpu", "--cluster-option", "timeout_min=9"
    )
    wait_until(lambda: (tmp_path / "started").exists() or run.poll() is not None, "the study")
    said("scancel", "--signal=USR2", said("squeue", "--noheader", "--format=%i"))  # as Slurm does before the limit
    error = run.communicate(timeout=300)[1]
    assert run.returncode == 2 and "ran out of time before it finished waits, lens" in error
    assert not list(tmp_path.glob("results/*/lens.json"))
