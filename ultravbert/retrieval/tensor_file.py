"""A safetensors file written one tensor at a time. The library's own writer needs them all in memory."""

import json
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

# Header bytes that one entry can need besides its name: a type, a shape and two offsets.
_ENTRY_ROOM = 128


def write_tensors(path: Path, names: Sequence[str], tensors: Iterable[Tensor], metadata: dict[str, str]) -> None:
    """Store ``tensors`` as float32 under ``names``. The file appears only when it is complete."""
    header: dict[str, object] = {"__metadata__": metadata}
    # The format lets spaces pad the header, so it can be given its room before the shapes are known.
    room = len(json.dumps([header, *names])) + _ENTRY_ROOM * len(names)
    room += -room % 8
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as scratch:
        draft = Path(scratch) / path.name
        with draft.open("wb") as file:
            file.seek(8 + room)
            end = 0
            for name, tensor in zip(names, tensors, strict=True):
                start, end = end, end + file.write(tensor.float().contiguous().numpy().data)
                header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
            file.seek(0)
            file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))
        draft.replace(path)
