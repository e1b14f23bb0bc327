"""Checkpoint folders: fetching one, reading its files, and writing a new one whole or not at all."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import httpx
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

# Copies of the weights in other formats, and code, which we never run.
_NOT_FETCHED = ["*.py", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.gguf", "*.pt", "pytorch_model*", "onnx/*"]


class UnreachableModelError(OSError):
    """The name is neither a folder nor a Hub repo that can be fetched."""


def fetch(name: str | Path, revision: str | None = None) -> Path:
    """The folder ``name``, or else the Hub repo ``name`` in the local cache."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(str(name), revision=revision, ignore_patterns=_NOT_FETCHED))
        except (OSError, HFValidationError, httpx.HTTPError) as error:
            raise UnreachableModelError(f"Cannot get the model {name}: {_cause(error)}.") from error
    if not (folder / "config.json").is_file():
        raise ValueError(f"{name} is not a checkpoint: it has no config.json.")
    return folder


def _cause(error: BaseException) -> str:
    match error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error:
        case HFValidationError():
            return "there is no such folder"
        case GatedRepoError():
            return "the repo is gated (accept its terms, then run `hf auth login`)"
        case RepositoryNotFoundError():
            return "there is no such folder, and no such repo on the Hub (for a private one, run `hf auth login`)"
        case HfHubHTTPError(response=response):
            return f"the Hub answered {response.status_code} {response.reason_phrase}"
        case OSError(strerror=str(reason)):
            return reason
        case _:
            return "it is not in the cache, and the Hub cannot be reached"


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "config.json").read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"{folder / 'config.json'} is not valid JSON ({error}).") from error


def weight_files(folder: Path) -> list[Path]:
    if not (files := sorted(folder.glob("model*.safetensors"))):
        raise ValueError(f"{folder} has no model.safetensors.")
    return files


@contextmanager
def reading_weights(folder: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{folder}: the weights are truncated or damaged ({error}).") from error


def read_tensors(folder: Path) -> dict[str, Tensor]:
    with reading_weights(folder):
        return {name: tensor for file in weight_files(folder) for name, tensor in load_file(file).items()}


def check_new(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists; give a new or empty folder.")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A place to write, which becomes ``path`` once the block has succeeded. Nothing is ever overwritten."""
    check_new(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as scratch:
        # Under its final name, which the model card quotes.
        draft = Path(scratch) / path.name
        draft.mkdir()
        yield draft
        draft.replace(path)


def push(folder: Path, repo: str, private: bool | None = None) -> str:
    """Upload a folder to the Hub, and return the repo's address."""
    api = HfApi()
    try:
        url = api.create_repo(repo, private=private, exist_ok=True)
        api.upload_folder(repo_id=url.repo_id, folder_path=folder, commit_message="Upload UltraVBERT checkpoint")
    except (OSError, httpx.HTTPError) as error:
        raise OSError(f"Cannot push to {repo}; the checkpoint is whole in {folder}. {error}") from error
    return str(url)
