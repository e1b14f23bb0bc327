"""The starter: real pretrained weights that download wherever SmolVLM does."""

import hashlib
from pathlib import Path

from filelock import FileLock
from huggingface_hub import cached_assets_path

from ultravbert.remote_code import code_files

from . import assemble

STARTER = "starter"
PARENT = "HuggingFaceTB/SmolVLM-256M-Instruct"
PARENT_REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"


def starter_checkpoint() -> Path:
    """The starter's folder, for ``from_pretrained``. The first call downloads 0.5 GB and assembles it."""
    # The folder carries the code, so new code needs a new folder.
    sources = [*code_files(), Path(assemble.__file__)]
    version = hashlib.sha256(PARENT_REVISION.encode() + b"".join(file.read_bytes() for file in sources)).hexdigest()
    cache = cached_assets_path("ultravbert", STARTER, version[:12])
    folder = cache / "ultravbert-starter"
    with FileLock(cache / "lock"):
        if not folder.exists():
            assemble.assemble_from_smolvlm(PARENT, folder, PARENT_REVISION)
    return folder
