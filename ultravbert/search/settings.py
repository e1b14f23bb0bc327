"""What an index records about how it was made."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from safetensors import safe_open
lazy import torch

FORMAT = 1
# With a page's text and sketch, codes of this size keep it under 64 KB.
_CODE_BYTES = 45_000
_WIDTH = 128
_BITS = 4
_SKETCH_WIDTH = 96
_SKETCH_TOKENS = 60


@dataclass(frozen=True)
class Settings:
    model: str
    fingerprint: str
    kind: str
    longest_edge: int
    width: int
    bits: int
    max_tokens: int
    sketch_width: int
    sketch_tokens: int
    format: int = FORMAT

    @classmethod
    def new(cls, model: str, fingerprint: str, kind: str, longest_edge: int, model_width: int) -> Self:
        width = model_width if kind == "bi" else min(_WIDTH, model_width // 8 * 8)
        # Narrow vectors leave room for finer codes.
        bits = _BITS if width > 64 else 8
        tokens = _CODE_BYTES // (2 + width * bits // 8)
        return cls(
            model, fingerprint, kind, longest_edge, width, bits, tokens, min(_SKETCH_WIDTH, width), _SKETCH_TOKENS
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes, location: str) -> Self:
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise ValueError(f"{location} has format {fields['format']}, from a newer UltraVBERT; upgrade to open it.")
        return cls(**fields)


def fingerprint(folder: Path) -> str:
    """Of a checkpoint's tensors, whatever their names and files: a converted or moved copy has the same one."""
    digests = []
    for file in folder.rglob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                digests.append(hashlib.sha256(tensors.get_tensor(name).flatten().view(torch.uint8).numpy()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
