"""Finding a checkpoint and reading it with Hugging Face, with each failure put in one plain line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_adapter_config_file
from transformers.utils import logging as hf_logging

from interp.engine.tokenizer_file import read_tokenizer
from interp.errors import InterpError, ModelError, first_line, warn

_MERGE = "Merge it by peft's merge_and_unload(), and save the model to a new folder."


class Checkpoint:
    """A causal language model's files. Opening one reads its config and no weights."""

    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.name = name
        _refuse_adapter(name, revision)
        folder = _snapshot(name, revision)
        self.commit = folder.name if folder else None
        # Keep Hugging Face's progress bars only where there is a download to watch.
        self._downloading = folder is not None and not any([*folder.glob("*.safetensors"), *folder.glob("*.bin")])
        self._options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        with self._reading("config"):
            self.config = AutoConfig.from_pretrained(name, **self._options)
        causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.config.model_type)
        saved_as = (self.config.architectures or [causal])[0]
        encoder = self.config.is_encoder_decoder or not getattr(self.config, "is_decoder", True)
        if not trust_remote_code and (causal is None or saved_as != causal or (encoder and "bert" in causal.lower())):
            raise ModelError(f"{name} is a {saved_as or self.config.model_type}, not a causal language model.")
        if getattr(self.config, "quantization_config", None):
            raise ModelError(f"{name} is quantised. Use the checkpoint with the full weights.")

    def check_fits(self, dtype: torch.dtype, devices: list[torch.device]) -> None:
        with self._reading("config"), torch.device("meta"):
            trusted = self._options["trust_remote_code"]
            needed = AutoModelForCausalLM.from_config(self.config, trust_remote_code=trusted).num_parameters()
        needed *= dtype.itemsize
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
        with self._reading("tokenizer"):
            tokenizer = read_tokenizer(self.name, **self._options)
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ModelError(f"{self.name} has no tokenizer files. Save the tokenizer beside the weights.")
        return tokenizer

    def model(self, dtype: torch.dtype | Literal["auto"]) -> Any:
        """A `.bin` file is a pickle, from which torch reads tensors and refuses all else."""
        with self._reading("weights"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                weights_only=True,
                attn_implementation="eager",  # the fused kernels drop Gemma 2's soft cap
                output_loading_info=True,
                **self._options,
            )
        model, report = loaded
        if adapted := [key for key in report["unexpected_keys"] if re.search("lora_|adapter|ia3_", key)]:
            raise ModelError(f"{self.name} holds an adapter's weights, such as {min(adapted)}. {_MERGE}")
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise ModelError(f"{self.name} lacks weights, such as {min(report['missing_keys'])}.")
        if unused := [
            key for key in report["unexpected_keys"] if not re.search(r"(attn|attention)\.(masked_)?bias$", key)
        ]:
            warn(f"{self.name} has weights that its architecture does not use, such as {min(unused)}.")
        if Path(self.name).is_dir() and not any(Path(self.name).glob("*.safetensors")):
            for weight in model.parameters():  # they are mapped from the file, which torch.save overwrites in place
                weight.data = weight.data.clone()
        return model.eval()

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        bars = hf_logging.is_progress_bar_enabled()
        if not self._downloading:
            hf_logging.disable_progress_bar()
        try:
            yield
        except InterpError:
            raise
        except Exception as error:  # the readers of these files share no exception class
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
    with suppress(OSError, ValueError):  # what is wrong with the name itself is said next
        if find_adapter_config_file(name, revision=revision):
            raise ModelError(f"{name} has an adapter, such as LoRA's, which would not be applied. {_MERGE}")


def _snapshot(name: str, revision: str | None) -> Path | None:
    """The hub cache's folder for `name`, which is named for its commit. None if `name` is itself a folder."""
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise ModelError(f"the folder {name} has no config.json. Save the model with save_pretrained.")
        if revision:
            raise ModelError(f"{name} is a folder, so it has no revision {revision!r}.")
        return None
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent
    except hub.GatedRepoError as error:
        cure = "Accept its licence on huggingface.co, then run `hf auth login`."
        raise ModelError(f"{name} is gated. {cure}") from error
    except hub.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no revision {revision!r}.") from error
    except hub.LocalEntryNotFoundError as error:
        cure = "Check the name and the connection, or give a folder."
        raise ModelError(f"{name} is not cached, and the hub is out of reach or refused it. {cure}") from error
    except (hub.HfHubHTTPError, hub.HFValidationError, hub.EntryNotFoundError) as error:
        cure = "Check the spelling; for a private model, run `hf auth login`."
        raise ModelError(f"{name} is neither a folder nor a model that the hub offers. {cure}") from error
