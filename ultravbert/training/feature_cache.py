"""What a frozen tower makes of each tile, kept on disk."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ultravbert.kernel_choice import choose_kernels
from ultravbert.modeling_ultravbert import UltraVBertModel


def is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


class FeatureCache:
    """Files are named by the tile's pixels, in a folder named by the weights, so runs can share a cache safely.

    It holds image tokens if the connector is frozen too, and otherwise the tower's patches, 16 times as large.
    """

    def __init__(self, encoder: UltraVBertModel, folder: Path, dtype: torch.dtype, gigabytes: float) -> None:
        self.encoder, self.dtype = encoder, dtype
        self.holds_tokens = is_frozen(encoder.connector)
        weights = xxhash.xxh3_128(str(dtype).encode())
        for part in [encoder.vision_model, encoder.connector][: 1 + self.holds_tokens]:
            for parameter in part.parameters():
                weights.update(parameter.detach().float().cpu().numpy().data)
        self.folder = folder / weights.hexdigest()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.room = gigabytes * 1e9 - sum(file.stat().st_size for file in self.folder.glob("*/*.safetensors"))

    def image_tokens(self, tiles: Tensor) -> Tensor:
        """uint8 (tiles, H, W, 3) on the host to (tiles, tokens, width)."""
        return self._finish(self.fetch(tiles)[1])

    def fetch(self, tiles: Tensor) -> tuple[list[str], list[Tensor | None]]:
        """Each tile's key and features. Those that are not on disk yet are computed and stored."""
        keys = [xxhash.xxh3_128_hexdigest(tile.contiguous().numpy().data) for tile in tiles]
        found = {key: self._read(key) for key in keys}
        missing = [keys.index(key) for key, features in found.items() if features is None]
        size = 1 if self.encoder.device.type == "cpu" else 64
        for start in range(0, len(missing), size):
            places = missing[start : start + size]
            for place, features in zip(places, self._compute(tiles[places]), strict=True):
                found[keys[place]] = features
                self._write(keys[place], features)
        return keys, [found[key] for key in keys]

    def stored_tokens(self, keys: Sequence[str]) -> Tensor | None:
        """``image_tokens`` without the pixels, if every tile is on disk."""
        found = list(map(self._read, keys))
        return None if any(features is None for features in found) else self._finish(found)

    def _finish(self, found: Sequence[Tensor | None]) -> Tensor:
        features = torch.stack([each for each in found if each is not None]).to(self.encoder.device)
        if self.holds_tokens:
            return features
        with self._autocast():
            return self.encoder.connector(features, choose_kernels(self.encoder.dtype, features.device))

    @torch.no_grad()
    def _compute(self, tiles: Tensor) -> Tensor:
        encoder = self.encoder
        with self._autocast():
            kernels = choose_kernels(encoder.dtype, encoder.device)
            features = encoder.vision_model.eval()(tiles.to(encoder.device), kernels)
            return (encoder.connector(features, kernels) if self.holds_tokens else features).to("cpu", self.dtype)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.encoder.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def _read(self, key: str) -> Tensor | None:
        try:
            return load_file(self._path(key))["features"]
        except FileNotFoundError, SafetensorError:
            return None

    def _write(self, key: str, features: Tensor) -> None:
        if self.room < features.nbytes:
            return
        self.room -= features.nbytes
        path = self._path(key)
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            save_file({"features": features.contiguous()}, draft.name)
            Path(draft.name).replace(path)
