"""One job per model, on a Slurm cluster or in local processes, through submitit."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from interp.core.errors import InputError, InterpError, check_choice, first_line
from interp.core.progress import progress_bars
from interp.core.storage import PathLike

_SHARED = {
    "name",
    "timeout_min",
    "mem_gb",
    "nodes",
    "cpus_per_task",
    "gpus_per_node",
    "tasks_per_node",
    "stderr_to_stdout",
}
"""The options that submitit takes without an executor's name in front."""

_LOCAL = ("timeout_min", "gpus_per_node", "stderr_to_stdout", "setup", "name")
"""The options that a local job can be given. Submitit accepts others for it, and ignores them."""

_YEAR = 365 * 24 * 60
"""A local job's time limit, in minutes. Such a job needs none, but submitit has no way to say so."""

_POLL_EVERY = 15
"""Seconds between two polls of Slurm's queue."""

_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY TIMEOUT".split()  # noqa: SIM905


class OutOfTime(BaseException):
    """Raised inside a job shortly before its time limit. It is no `Exception`, so that no study can swallow it."""


def make_executor(
    kind: str, folder: PathLike, parameters: Mapping[str, Any], *, device: str | None = None, n_devices: int = 1
) -> Any:
    """Make a `slurm` executor, or a `local` one that starts a process for each job. Logs go to `folder`.

    A Slurm job asks for `n_devices` GPUs, unless the `device` is no GPU or `parameters` has a request of its own.
    A local job sees the GPUs that this process sees. A parameter that would have no effect is refused.
    """
    check_choice("cluster", kind, ("slurm", "local"))
    try:
        import submitit
    except ImportError as error:
        raise InputError("--cluster needs submitit. From a clone, run: pip install '.[cluster]'") from error
    options = {_option_name(kind, key, value): value for key, value in parameters.items()}
    for name in options.keys() & {"setup", "teardown", "srun_args"}:  # submitit would take a text letter by letter
        options[name] = [options[name]] if isinstance(options[name], str) else options[name]
    try:
        if kind == "slurm":
            defaults, launch = _slurm_defaults(options, n_devices if (device or "cuda").startswith("cuda") else 0), {}
        else:
            defaults, launch = {"timeout_min": _YEAR}, {"local_python": _local_python(options.get("gpus_per_node"))}
        # With the executor's name in front, an option cannot go to the other one. Without it, its type is checked.
        named = {
            name if name in _SHARED and f"{kind}_{name}" not in parameters else f"{kind}_{name}": value
            for name, value in options.items()
        }
        executor = submitit.AutoExecutor(Path(folder).expanduser().resolve(), cluster=kind, **launch)
        executor.update_parameters(**{"name": "interp", **defaults, **named})
    except (RuntimeError, NameError, AssertionError, TypeError, ValueError) as error:
        raise InputError(f"cannot set up {kind} jobs: {' '.join(str(error).split()[:30])}") from error
    return executor


def _option_name(kind: str, key: str, value: Any) -> str:
    """The option's name without the executor's prefix. Options that submitit would silently ignore are refused."""
    name = key.removeprefix(f"{kind}_")
    if name in ("nodes", "tasks_per_node", "ntasks_per_node"):
        if value != 1:
            raise InputError(f"{key}={value} would run every study that many times. For more GPUs, use --n-devices.")
    elif kind == "local" and name not in _LOCAL:
        raise InputError(f"{key} has no effect on local jobs, which take only {', '.join(_LOCAL)}.")
    elif name.startswith(("local_", "debug_")) or name == "array_parallelism":
        raise InputError(f"{key} has no effect on these Slurm jobs. Leave it out.")
    return name


def _slurm_defaults(options: Mapping[str, Any], n_gpus: int) -> dict[str, int]:
    """The default requests, for the resources that the user did not ask for. Slurm refuses two requests for one."""
    asked = [name.replace("-", "_") for name in (*options, *options.get("additional_parameters", ()))]
    defaults = [
        ("timeout_min", 240, ("timeout_min",)),
        ("cpus_per_task", 8, ("cpus",)),
        ("mem_gb", 64, ("mem_gb", "mem_per")),
        ("gpus_per_node", n_gpus, ("gpus", "gres", "num_gpus")),
    ]
    return {name: n for name, n, rivals in defaults if n and not any(one.startswith(rivals) for one in asked)}


def _local_python(n_gpus: int | None) -> str:
    """The command that starts a local job's Python, showing it this process's GPUs or the first `n_gpus` of them.

    Submitit sets `CUDA_VISIBLE_DEVICES` to the machine's first GPUs, and to none unless it is asked for some.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        change = [f"CUDA_VISIBLE_DEVICES={','.join(visible.split(',')[:n_gpus])}"]
    else:
        change = ["-u", "CUDA_VISIBLE_DEVICES"] if n_gpus is None else []
    return shlex.join(["env", *change, sys.executable])


def gather(executor: Any, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Submit the jobs and wait. Return each job's value, or an error in place of a job that died."""
    submitted = []
    try:
        for job in jobs:
            submitted.append(executor.submit(_inside_job, job))
            # Job numbers come round again, and what an old job of this number returned would pass for this one's.
            submitted[-1].paths.result_pickle.unlink(missing_ok=True)
    except Exception as error:  # sbatch's refusals come in several classes
        for accepted in submitted:  # nobody would wait for it
            accepted.cancel(check=False)
        reason = "; ".join(line.removeprefix("sbatch: error: ").strip(" .") for line in str(error).splitlines() if line)
        raise InterpError(
            f"the cluster refused a job: {reason}. Change the request with --cluster-option, or ask for no GPU with "
            "--device cpu."
        ) from error
    return [_outcome(job) for job in submitted]


def _inside_job(job: Callable[[], Any]) -> Any:
    """Run the job with its progress in the log, and raise `OutOfTime` in it when its time limit is near.

    Submitit's own handler requeues a job that was preempted. At the time limit it raises an ordinary exception, which
    would pass for one study's failure, and the next study would start.
    """
    from submitit import JobEnvironment

    number = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
    submitits_handler = signal.getsignal(number)

    def stop(*arguments: Any) -> None:
        try:
            submitits_handler(*arguments)  # type: ignore[misc, operator]
        except Exception as error:
            raise OutOfTime from error

    if callable(submitits_handler):  # an executor that runs its jobs in this process has none
        signal.signal(number, stop)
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
    """Wait for a job's final state. Submitit asks only `sacct`, and waits for ever without an accounting database."""
    asked = time.monotonic()
    while not job.paths.result_pickle.exists():
        time.sleep(0.5)
        if time.monotonic() - asked >= _POLL_EVERY:
            asked = time.monotonic()
            command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job.job_id}"]
            answer = subprocess.run(command, capture_output=True, text=True, check=False)
            if "Invalid job id" in answer.stderr:
                return "that it has left the queue"
            if (state := answer.stdout.strip()) in _ENDED:
                return state
    return "COMPLETED"
