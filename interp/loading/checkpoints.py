"""Reading a checkpoint with Hugging Face. A checkpoint that would not load as it was saved is refused, in one line."""

import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from huggingface_hub import (
    errors as hub,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    try_to_load_from_cache,
)
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_utils import load_state_dict
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_adapter_config_file, logging as hf_logging

from interp.core.errors import InterpError, ModelError, first_line, warn
from interp.models.model import Context
from interp.models.tokenizer import leading_tokens, read_tokenizer
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import Encoder
from interp.tokenization.positions import Format

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"

_WEIGHT_FILES = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
"""The files that may hold the weights, in the order in which transformers looks for them."""

_MERGE_ADAPTER = "Merge it by peft's merge_and_unload(), and save the model to a new folder."

_QUANTISATION_KEYS = "quantization_config", "quantization", "compression_config", "quant_config", "quantize_config"
_QUANTISATION_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quanto_qmap.json",
)
_SCALES = re.compile(r"[._](scales?|scale_inv|zero_point|qzeros|qweight|absmax|SCB)(_\d)?$")

_CONSTANTS = re.compile(r"(^|\.)((attn|attention)\.(masked_)?bias|causal_mask|position_ids|inv_freq|(cos|sin)_cached)$")
"""Masks and tables that older versions of transformers saved, and that the model now computes."""

_OTHER_PARTS = re.compile(
    r"(model\.)?(v_head|value_head|score|classifier|multiple_choice_head|mtp|visual|vision_\w+|audio_\w+|\w+_projector)\."
)
"""Parts of a model that text does not pass through on its way to the logits."""


class Checkpoint:
    """The files of a causal language model. Opening a checkpoint reads its config, and no weights."""

    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.name = name
        _refuse_adapter(name, revision)
        self._folder = folder = _folder_of(name, revision)
        self.commit = None if Path(name).is_dir() else folder.name
        # Keep Hugging Face's progress bars only where there is a download to watch.
        self._downloading = bool(self.commit) and not any([*folder.glob("*.safetensors"), *folder.glob("*.bin")])
        self._options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        with self._reading("config"):
            self.config = AutoConfig.from_pretrained(name, **self._options)
            _refuse_declared_quantisation(name, json.loads((folder / "config.json").read_bytes()), folder)
        if not (trust_remote_code and hasattr(self.config, "auto_map")):
            _check_causal(name, self.config)

    @cached_property
    def skeleton(self) -> Any:
        """Hugging Face's model on the meta device, which has the shapes of the weights and no values."""
        with self._reading("config"), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=self._options["trust_remote_code"])

    def tokenizer(self) -> Any:
        # If the hub failed to give tokenizer.json, transformers would silently build a tokenizer from the other files.
        file = "tokenizer.json"
        if self.commit and not is_offline_mode() and not try_to_load_from_cache(self.name, file, revision=self.commit):
            with _asking_hub(self.name, self.commit, file):
                hf_hub_download(self.name, file, revision=self.commit)
        with self._reading("tokenizer", _TOKENIZER_FILES):
            tokenizer = read_tokenizer(self.name, **self._options)
            # Without its files, transformers builds a tokenizer that knows only the special tokens.
            if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
                raise ModelError(f"{self.name} has no tokenizer files. Save the tokenizer beside the weights.")
        return tokenizer

    def model(self, dtype: torch.dtype | Literal["auto"]) -> Any:
        """Read Hugging Face's model. From a pickled `.bin` file, torch reads the tensors and refuses anything else."""
        with self._reading("weights", _WEIGHT_FILES):
            try:
                loaded: Any = AutoModelForCausalLM.from_pretrained(
                    self.name,
                    dtype=dtype,
                    weights_only=True,
                    attn_implementation="eager",  # the fused kernels drop Gemma 2's soft cap
                    output_loading_info=True,
                    **self._options,
                )
            finally:  # after a failure too, since packed integers show up as shapes that do not fit
                _refuse_quantised_tensors(self.name, self._folder, self.skeleton)
        model, report = loaded
        _check_weights_match(self.name, report["missing_keys"], report["unexpected_keys"])
        return model.eval()

    @contextmanager
    def _reading(self, part: str, files: Sequence[str] = ()) -> Iterator[None]:
        """Turn any failure to read `part`, which is kept in one of `files`, into a one-line `ModelError`."""
        bars = hf_logging.is_progress_bar_enabled()
        if not self._downloading:
            hf_logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # the readers of these files share no exception class
            if self.commit and not any((self._folder / file).is_file() for file in files):
                for file in files:  # transformers reports a failure of the hub as a checkpoint that lacks its files
                    with _asking_hub(self.name, self.commit, file):
                        get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.commit))
            if isinstance(error, InterpError):
                raise
            if "trust_remote_code" in str(error):
                raise ModelError(f"{self.name} runs its own code. To allow that, set trust_remote_code.") from error
            if "weights_only" in str(error):
                cause = "are damaged, or hold pickled code, which is never run"
                raise ModelError(f"the weights of {self.name} {cause}. Save them as safetensors.") from error
            raise ModelError(f"cannot read the {part} of {self.name}: {first_line(error)}") from error
        finally:
            if bars:
                hf_logging.enable_progress_bar()


def _folder_of(name: str, revision: str | None) -> Path:
    """The folder `name`, or else the hub cache's folder for that model, which is named after its commit."""
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise ModelError(f"the folder {name} has no config.json. Save the model with save_pretrained.")
        if revision:
            raise ModelError(f"{name} is a folder, so it has no revision {revision!r}.")
        return Path(name)
    with _asking_hub(name, revision, "config.json"):
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent
    raise ModelError(f"{name} has no config.json, so it is not a checkpoint that transformers reads.")


@contextmanager
def _asking_hub(name: str, revision: str | None, file: str) -> Iterator[None]:
    """Leave the block quietly if the hub says that there is no such file. Raise with the cause of any other failure."""
    try:
        with suppress(hub.RemoteEntryNotFoundError):
            yield
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        raise _hub_failure(name, revision, file, error) from error


def _hub_failure(name: str, revision: str | None, file: str, error: BaseException) -> ModelError:
    if isinstance(error, hub.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, hub.GatedRepoError):
        return ModelError(f"{name} is gated. Accept its licence on huggingface.co, then run `hf auth login`.")
    if isinstance(error, hub.RevisionNotFoundError):
        return ModelError(f"{name} has no revision {revision!r}.")
    if isinstance(error, hub.RepositoryNotFoundError | hub.HFValidationError) or status == 404:
        cure = "Check the spelling; for a private model, run `hf auth login`."
        return ModelError(f"{name} is neither a folder nor a model that the hub offers. {cure}")

    if isinstance(error, hub.OfflineModeIsEnabled | hub.LocalEntryNotFoundError):
        cause = "HF_HUB_OFFLINE is set. Unset it"
    elif status in (401, 403):
        cause = f"the hub denied access (HTTP {status}). Run `hf auth login`"
    elif status:
        cause = f"the hub is down or busy (HTTP {status}). Try again later"
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        cause = f"it cannot be saved ({first_line(error)}). Set HF_HOME to a folder with room"
    else:
        cause = f"the hub is down or out of reach ({first_line(error)}). Check the connection"
    return ModelError(f"the {file} of {name} is not cached, and {cause}, or give a folder.")


def _refuse_adapter(name: str, revision: str | None) -> None:
    """Refuse an adapter. Hugging Face applies one only if peft is installed, and a conversion would drop it."""
    found = None
    with suppress(Exception):  # a wrong name or a failing hub is reported when the config is read
        found = find_adapter_config_file(name, revision=revision)
    if found:
        raise ModelError(f"{name} has an adapter, such as LoRA's, which would not be applied. {_MERGE_ADAPTER}")


def _check_causal(name: str, config: Any) -> None:
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, "")
    saved_as = (config.architectures or [causal or config.model_type])[0]
    is_encoder = config.is_encoder_decoder or not getattr(config, "is_decoder", True)
    if saved_as.lower() == causal.lower() and not (is_encoder and "bert" in causal.lower()):
        return
    inner = config.get_text_config().model_type
    generates = inner in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "ForConditionalGeneration" in saved_as
    if inner != config.model_type and not config.is_encoder_decoder and generates:
        raise ModelError(
            f"{name} is a {saved_as}, which wraps a {inner} language model in other parts. Use a text-only "
            "checkpoint, or save the language model with its lm_head as a causal model of its own."
        )
    raise ModelError(f"{name} is a {saved_as}, not a causal language model.")


def _refuse_declared_quantisation(name: str, config: Mapping[str, Any], folder: Path) -> None:
    """Refuse quantisation that is declared in the config, at any depth, or in a file beside it."""
    found = [f"its config has {key}" for key in _keys_with_values(config) if key in _QUANTISATION_KEYS]
    found += [f"it has {file}" for file in _QUANTISATION_FILES if (folder / file).is_file()]
    if found:
        raise _quantised(name, found[0])


def _refuse_quantised_tensors(name: str, folder: Path, skeleton: Any) -> None:
    """Refuse integer and 8-bit weights, which transformers would cast to the model's dtype without their scales."""
    indices = tuple(key.rpartition(".")[2] for key, one in skeleton.state_dict().items() if not one.is_floating_point())
    for file in _weight_files(folder, getattr(skeleton.config, "transformers_weights", None)):
        for key, tensor in load_state_dict(str(file), map_location="meta", weights_only=True).items():
            is_narrow = not tensor.is_floating_point() or tensor.dtype.itemsize == 1
            if is_narrow and tensor.ndim > 1 and not (key.endswith(indices) or _CONSTANTS.search(key)):
                raise _quantised(name, f"{key} is stored as {str(tensor.dtype).removeprefix('torch.')}")


def _check_weights_match(name: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    """Refuse missing weights, which transformers fills with random numbers, and unexpected ones, which it drops."""
    unused = sorted(key for key in unexpected if not _CONSTANTS.search(key))
    if adapted := [key for key in unused if re.search("lora_|adapter|ia3_", key) and not _OTHER_PARTS.match(key)]:
        raise ModelError(f"{name} holds an adapter's weights, such as {adapted[0]}. {_MERGE_ADAPTER}")
    if scales := [key for key in unused if _SCALES.search(key) and not _OTHER_PARTS.match(key)]:
        raise _quantised(name, f"it has {scales[0]}")
    if missing:
        lacked = min(missing)
        if wrapped := [key for key in unused if key.endswith(f".{lacked}")]:
            raise ModelError(
                f"{name} was saved from a wrapper around the language model, so its weights' names start with "
                f"{wrapped[0].removesuffix(lacked)!r}. Call save_pretrained on the model inside it."
            )
        raise ModelError(f"{name} lacks weights, such as {lacked}.")
    if dropped := [key for key in unused if not _OTHER_PARTS.match(key)]:
        raise ModelError(
            f"{name} has weights that its config gives no place, such as {dropped[0]}, so it would not compute what "
            "was saved. Correct config.json or, if they play no part, save the model without them."
        )
    if unused:
        warn(f"{name} has parts beside its language model, such as {unused[0]}. Only the language model is loaded.")


def _quantised(name: str, evidence: str) -> ModelError:
    return ModelError(f"{name} is quantised: {evidence}. Use the checkpoint with the full weights.")


def _keys_with_values(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if value:
            yield key
        if isinstance(value, Mapping):
            yield from _keys_with_values(value)


def _weight_files(folder: Path, named: str | None) -> list[Path]:
    """The checkpoint's weight files that are on this disk. `named` is the file or index that its config names."""
    candidates = [named] if named else _WEIGHT_FILES
    first = next((folder / file for file in candidates if (folder / file).is_file()), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    shards = (folder / shard for shard in sorted(set(json.loads(first.read_text())["weight_map"].values())))
    return [shard for shard in shards if shard.is_file()]


def checkpoint_tokens(name: str, prompt: AnyPrompt, format: Format, trust_remote_code: bool = False) -> pd.DataFrame:
    """The table of `interp.tokens` for a checkpoint, without fetching its weights."""
    tokenizer = Checkpoint(name, None, trust_remote_code).tokenizer()
    size = len(tokenizer)
    return Encoder(tokenizer, leading_tokens(tokenizer), Context(sys.maxsize), size, size, format).table(prompt)
