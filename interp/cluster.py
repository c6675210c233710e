"""One job per model on a Slurm cluster, through submitit."""

import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from interp.errors import InputError, InterpError, check_choice, first_line
from interp.progress import progress_bars
from interp.storage import PathLike

_DEFAULTS = {"timeout_min": 240, "cpus_per_task": 8, "mem_gb": 64}

ASK_EVERY = 15
"""Seconds between two questions to Slurm's queue."""

_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY TIMEOUT".split()  # noqa: SIM905


def make_executor(
    kind: str, folder: PathLike, parameters: Mapping[str, Any], *, device: str | None = None, n_devices: int = 1
) -> Any:
    """A `slurm` executor, or a `local` one that starts a process for each job. Logs go to `folder`.

    A Slurm job asks for `n_devices` GPUs, unless the `device` is no GPU or `parameters` has a request of its own.
    """
    check_choice("cluster", kind, ("slurm", "local"))
    try:
        import submitit
    except ImportError as error:
        raise InputError("--cluster needs submitit. From a clone, run: pip install '.[cluster]'") from error
    defaults = dict(_DEFAULTS) if kind == "slurm" else {"timeout_min": _DEFAULTS["timeout_min"]}
    asks_itself = any(key.removeprefix("slurm_").startswith(("gpus", "gres")) for key in parameters)
    if kind == "slurm" and (device or "cuda").startswith("cuda") and not asks_itself:
        defaults["gpus_per_node"] = n_devices
    try:
        executor = submitit.AutoExecutor(Path(folder).resolve(), cluster=kind)
        executor.update_parameters(**{"name": "interp", **defaults, **parameters})
    except (RuntimeError, NameError, AssertionError, ValueError) as error:
        raise InputError(f"cannot set up {kind} jobs: {' '.join(str(error).split()[:30])}") from error
    return executor


def gather(executor: Any, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each job's return value, or the error of one that died."""
    submitted = []
    try:
        for job in jobs:
            submitted.append(executor.submit(_logging_progress, job))
    except Exception as error:  # sbatch's refusals come in several classes
        for accepted in submitted:  # nobody would wait for it
            accepted.cancel(check=False)
        reason = "; ".join(line.removeprefix("sbatch: error: ").strip(" .") for line in str(error).splitlines() if line)
        raise InterpError(
            f"the cluster refused a job: {reason}. Change the request with --cluster-option, or ask for no GPU with "
            "--device cpu."
        ) from error
    return [_outcome(job) for job in submitted]


def _logging_progress(job: Callable[[], Any]) -> Any:
    with progress_bars():
        return job()


def _outcome(job: Any) -> Any:
    is_in_queue = type(job).__name__ == "SlurmJob" and shutil.which("squeue")
    try:
        state = _wait_in_queue(job) if is_in_queue else "COMPLETED"
        if state == "COMPLETED" or job.paths.result_pickle.exists():
            return job.result()
        cause = f"Slurm says {state}"
    except Exception as error:
        cause = first_line(error)
    return RuntimeError(
        f"job {job.job_id} did not finish ({cause}). See {job.paths.stderr}, and run the same command to go on."
    )


def _wait_in_queue(job: Any) -> str:
    """Its last state. Submitit asks only `sacct`, so without an accounting database it would wait for ever."""
    asked = time.monotonic()
    while not job.paths.result_pickle.exists():
        time.sleep(0.5)
        if time.monotonic() - asked >= ASK_EVERY:
            asked = time.monotonic()
            command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job.job_id}"]
            answer = subprocess.run(command, capture_output=True, text=True, check=False)
            if "Invalid job id" in answer.stderr:
                return "that it has left the queue"
            if (state := answer.stdout.strip()) in _ENDED:
                return state
    return "COMPLETED"
