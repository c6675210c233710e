"""Finding a checkpoint's files, and saying why when the Hugging Face hub does not give them."""

from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import (
    errors as hub,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    try_to_load_from_cache,
)

from interp.core.errors import ModelError, first_line


def folder_of(name: str, revision: str | None) -> Path:
    """`name` itself if it is a folder. Otherwise the hub cache's folder for it, which is named for its commit."""
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise ModelError(f"the folder {name} has no config.json. Save the model with save_pretrained.")
        if revision:
            raise ModelError(f"{name} is a folder, so it has no revision {revision!r}.")
        return Path(name)
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent
    except hub.RemoteEntryNotFoundError as error:
        raise ModelError(f"{name} has no config.json, so it is not a checkpoint that transformers reads.") from error
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        raise _explained(name, revision, "config.json", error) from error


def fetch_if_present(name: str, commit: str, file: str) -> None:
    """For a file that transformers would silently do without if the hub failed to give it."""
    if is_offline_mode() or try_to_load_from_cache(name, file, revision=commit) is not None:
        return
    try:
        hf_hub_download(name, file, revision=commit)
    except hub.RemoteEntryNotFoundError:
        return
    except Exception as error:
        raise _explained(name, commit, file, error) from error


def check_hub_serves(name: str, commit: str, files: Iterable[str]) -> None:
    """Raise if the hub cannot be asked for these files. transformers reports that as a checkpoint that lacks them."""
    for file in files:
        try:
            get_hf_file_metadata(hf_hub_url(name, file, revision=commit))
        except hub.RemoteEntryNotFoundError:
            continue
        except Exception as error:
            raise _explained(name, commit, file, error) from error


def _explained(name: str, revision: str | None, file: str, error: BaseException) -> ModelError:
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
