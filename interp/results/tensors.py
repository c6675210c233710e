"""The file that holds saved probes and directions: safetensors, with a versioned JSON record inside."""

import json
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from interp.core.errors import InputError, StorageError, first_line, warn
from interp.core.storage import PathLike, check_replaceable, stamp, unstamp, write_files
from interp.tasks.prompts import as_group

FORMAT_VERSIONS = {"partial": 1, "probe": 1, "direction": 2}
"""The version that is written, and the latest that is read. Version 2 adds a direction's optional `reader`."""

_across_models: ContextVar[bool] = ContextVar("across_models", default=False)


def save_tensors(path: PathLike, kind: str, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> Path:
    path = Path(path)
    check_replaceable(path, kind)
    own = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_files(path.parent, {path.name: save(own, {"interp": stamp(kind, FORMAT_VERSIONS[kind], record)})})
    return path


def load_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            record = unstamp((file.metadata() or {}).get("interp", ""), kind, FORMAT_VERSIONS[kind], Path(path))
            return {name: file.get_tensor(name).clone() for name in file.keys()}, record  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise StorageError(f"cannot read a {kind} from {path}: {first_line(error)}.") from error


def record_groups(fitted_on: frozenset[Hashable], meta: Mapping[str, Any]) -> dict[str, Any]:
    """Make the `fitted_on` and `meta` of a probe or a direction agree. A saved file holds the groups in `meta`."""
    groups = fitted_on or frozenset(map(as_group, meta.get("fitted_on", ())))
    as_json = json.loads(json.dumps(sorted(groups, key=repr)))
    return {"fitted_on": groups, "meta": {**meta, "fitted_on": as_json} if groups else meta}


@contextmanager
def across_models() -> Iterator[None]:
    """Inside the block, a probe, direction or circuit may be used on another model than the one it was fitted on.

    Use this to follow a probe across the checkpoints of a training run, or from a base model to its fine-tuned
    version. Models that were trained separately share no basis, so between them the numbers mean nothing.
    """
    token = _across_models.set(True)
    try:
        yield
    finally:
        _across_models.reset(token)


def check_same_model(what: str, fitted: Mapping[str, Any], used: Mapping[str, Any]) -> None:
    """Refuse to use on one model what was fitted on another, except inside `across_models`.

    The hash of a checkpoint also changes with how it is loaded. So a checkpoint of the same name and revision gets
    only a warning if its dtype, its device or a library's version differs.
    """
    if _across_models.get():
        return
    if fitted.get("site") == "latents":
        ours = {one["layer"]: one for one in fitted.get("dictionaries", ())}
        if any(ours.get(one["layer"], one) != one for one in used.get("dictionaries", ())):
            raise InputError(f"this {what} was fitted on the latents of another dictionary. Fit it on this one's.")
    if "weights" not in fitted or "weights" not in used or fitted["weights"] == used["weights"]:
        return
    fitted_on, used_on = (meta.get("checkpoint", meta["model"]) for meta in (fitted, used))
    loaded_alike = all(fitted.get(key) == used.get(key) for key in ("dtype", "device", "class", "versions"))
    if fitted_on != used_on or fitted.get("revision") != used.get("revision") or loaded_alike:
        raise InputError(
            f"this {what} was fitted on {fitted_on}, and {used_on} has other weights or settings. Fit it on this "
            "model or, to test on purpose whether it carries over, use it inside `with interp.across_models():`."
        )
    warn(
        f"this {what} was fitted on {fitted_on} ({fitted['dtype']}), and is used on a copy ({used['dtype']}) that "
        "is loaded differently. The result shows how well it carries over."
    )
