"""One job per model on a Slurm cluster, through submitit."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from interp.errors import InputError, InterpError, check_choice, first_line
from interp.storage import PathLike

_DEFAULTS = {"timeout_min": 240, "gpus_per_node": 1, "cpus_per_task": 8, "mem_gb": 64}


def make_executor(kind: str, folder: PathLike, parameters: Mapping[str, Any]) -> Any:
    """A `slurm` executor, or a `local` one that starts a process for each job. Logs go to `folder`."""
    check_choice("cluster", kind, ("slurm", "local"))
    try:
        import submitit
    except ImportError as error:
        raise InputError("--cluster needs submitit. From a clone, run: pip install '.[cluster]'") from error
    defaults = _DEFAULTS if kind == "slurm" else {"timeout_min": _DEFAULTS["timeout_min"]}
    try:
        executor = submitit.AutoExecutor(Path(folder).resolve(), cluster=kind)
        executor.update_parameters(**{"name": "interp", **defaults, **parameters})
    except (RuntimeError, NameError, AssertionError, ValueError) as error:
        raise InputError(f"cannot set up {kind} jobs: {' '.join(str(error).split()[:30])}") from error
    return executor


def gather(executor: Any, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each job's return value, or the error of one that died."""
    try:
        submitted = [executor.submit(job) for job in jobs]
    except Exception as error:  # sbatch's refusals come in several classes
        raise InterpError(f"the cluster refused a job: {first_line(error)}") from error
    found = []
    for job in submitted:
        try:
            found.append(job.result())
        except Exception as error:
            found.append(RuntimeError(f"job {job.job_id} did not finish ({first_line(error)}). See {job.paths.stderr}"))
    return found
