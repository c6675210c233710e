"""The file that holds saved probes and directions: safetensors, with a versioned JSON record inside."""

import json
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from interp.errors import StorageError, first_line, warn
from interp.storage import PathLike, stamp, unstamp, write_files
from interp.tasks.prompts import as_group

FORMAT_VERSIONS = {"partial": 1, "probe": 1, "direction": 2}
"""The latest that can be read. Version 2 of a direction has a `reader`, which version 1 would silently drop."""


def save_tensors(
    path: PathLike, kind: str, tensors: Mapping[str, Tensor], record: Mapping[str, Any], version: int = 1
) -> Path:
    path = Path(path)
    own = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_files(path.parent, {path.name: save(own, {"interp": stamp(kind, version, record)})})
    return path


def load_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            record = unstamp((file.metadata() or {}).get("interp", ""), kind, FORMAT_VERSIONS[kind], Path(path))
            return {name: file.get_tensor(name).clone() for name in file.keys()}, record  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise StorageError(f"cannot read a {kind} from {path}: {first_line(error)}.") from error


def record_groups(fitted_on: frozenset[Hashable], meta: Mapping[str, Any]) -> dict[str, Any]:
    """The `fitted_on` and `meta` of a probe or a direction, made to agree. A file holds the groups in its meta."""
    groups = fitted_on or frozenset(map(as_group, meta.get("fitted_on", ())))
    as_json = json.loads(json.dumps(sorted(groups, key=repr)))
    return {"fitted_on": groups, "meta": {**meta, "fitted_on": as_json} if groups else meta}


def check_same_model(what: str, fitted: Mapping[str, Any], used: Mapping[str, Any]) -> None:
    """Warn if something fitted on one model's activations is used on another's."""
    if "weights" in fitted and "weights" in used and fitted["weights"] != used["weights"]:
        warn(
            f"this {what} was fitted on {fitted['model']} ({fitted['dtype']}), and is used on "
            f"{used['model']} ({used['dtype']}), whose weights differ."
        )
