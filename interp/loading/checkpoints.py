"""Finding a checkpoint and reading it with Hugging Face, with each failure put in one plain line."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_adapter_config_file, logging as hf_logging

from interp.core.errors import InterpError, ModelError, first_line
from interp.loading import stored_weights
from interp.loading.hub import check_hub_serves, fetch_if_present, folder_of
from interp.models.tokenizer_file import read_tokenizer

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


class Checkpoint:
    """A causal language model's files. Opening one reads its config and no weights."""

    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.name = name
        _refuse_adapter(name, revision)
        self._folder = folder = folder_of(name, revision)
        self.commit = None if Path(name).is_dir() else folder.name
        # Keep Hugging Face's progress bars only where there is a download to watch.
        self._downloading = bool(self.commit) and not any([*folder.glob("*.safetensors"), *folder.glob("*.bin")])
        self._options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        with self._reading("config"):
            self.config = AutoConfig.from_pretrained(name, **self._options)
            stored_weights.refuse_declared_quantisation(name, json.loads((folder / "config.json").read_bytes()), folder)
        if not (trust_remote_code and hasattr(self.config, "auto_map")):
            _check_causal(name, self.config)

    @cached_property
    def skeleton(self) -> Any:
        """Hugging Face's model on the meta device, which has the shapes of the weights and no values."""
        with self._reading("config"), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=self._options["trust_remote_code"])

    def check_fits(self, needed: int, dtype: torch.dtype, devices: list[torch.device]) -> None:
        room = {"main memory": psutil.virtual_memory().available}
        if devices[0].type == "cuda":
            room["GPU memory"] = sum(torch.cuda.mem_get_info(device)[0] for device in devices)
        for where, free in room.items():
            if needed > free:
                raise ModelError(
                    f"{self.name} needs {needed / 1e9:.1f} GB as {dtype}, and {free / 1e9:.1f} GB of {where} "
                    "is free. Use dtype bfloat16, more devices or a smaller model."
                )

    def tokenizer(self) -> Any:
        if self.commit:
            fetch_if_present(self.name, self.commit, "tokenizer.json")
        with self._reading("tokenizer", _TOKENIZER_FILES):
            tokenizer = read_tokenizer(self.name, **self._options)
            # Without its files, transformers builds a tokenizer that knows only the special tokens.
            if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
                raise ModelError(f"{self.name} has no tokenizer files. Save the tokenizer beside the weights.")
        return tokenizer

    def model(self, dtype: torch.dtype | Literal["auto"]) -> Any:
        """A `.bin` file is a pickle, from which torch reads tensors and refuses all else."""
        with self._reading("weights", stored_weights.WEIGHT_FILES):
            try:
                loaded: Any = AutoModelForCausalLM.from_pretrained(
                    self.name,
                    dtype=dtype,
                    weights_only=True,
                    attn_implementation="eager",  # the fused kernels drop Gemma 2's soft cap
                    output_loading_info=True,
                    **self._options,
                )
            finally:  # the files are here by now, and packed integers are the true cause of shapes that do not fit
                stored_weights.refuse_quantised_tensors(self.name, self._folder, self.skeleton)
        model, report = loaded
        stored_weights.check_all_are_used(self.name, report["missing_keys"], report["unexpected_keys"])
        return model.eval()

    @contextmanager
    def _reading(self, part: str, files: Sequence[str] = ()) -> Iterator[None]:
        """Turn any failure into one line. The part is read from one of `files`, which the hub may have withheld."""
        bars = hf_logging.is_progress_bar_enabled()
        if not self._downloading:
            hf_logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # the readers of these files share no exception class
            if self.commit and not any((self._folder / file).is_file() for file in files):
                check_hub_serves(self.name, self.commit, files)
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


def _refuse_adapter(name: str, revision: str | None) -> None:
    """Hugging Face would apply it or ignore it, by whether peft is installed, and a conversion would drop it."""
    found = None
    with suppress(Exception):  # what is wrong with the name or the hub is said next
        found = find_adapter_config_file(name, revision=revision)
    if found:
        raise ModelError(
            f"{name} has an adapter, such as LoRA's, which would not be applied. {stored_weights.MERGE_ADAPTER}"
        )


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
