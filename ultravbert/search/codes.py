"""A page's token vectors in a few tens of kilobytes: codes to score with, and a sketch to find candidates by."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling
from torch import Tensor

from ultravbert.retrieval.scoring import maxsim, narrow

# The step of the best even quantiser of a standard normal, by bits (Max, 1960).
_STEPS = {1: 1.596, 2: 0.996, 4: 0.335, 8: 0.031}
_PAGES_AT_A_TIME = 8


@dataclass(frozen=True)
class Codec:
    """A page is stored as its mean vector, then for each token a scale and ``bits`` a dimension of what is left.

    Nothing is learnt from the collection, so any worker can encode any page at any time.
    """

    width: int
    bits: int
    sketch_width: int
    sketch_tokens: int

    @property
    def token_bytes(self) -> int:
        return 2 + self.width * self.bits // 8

    def encode(self, vectors: Tensor) -> bytes:
        mean = vectors.float().mean(dim=0).half()
        residuals = vectors.float() - mean
        steps = (_STEPS[self.bits] * residuals.square().mean(dim=1, keepdim=True).sqrt()).clamp(min=1e-9)
        middle = 2 ** (self.bits - 1)
        levels = (residuals / steps).floor().clamp(-middle, middle - 1) + 0.5
        # Chosen so that a token's product with itself stays right, as a close match is what a query looks for.
        scales = residuals.square().sum(dim=1) / torch.linalg.vecdot(residuals, levels).clamp(min=1e-9)
        packed = ((levels + middle).to(torch.uint8).unflatten(1, (-1, 8 // self.bits)) << self._shifts()).sum(dim=2)
        return b"".join(part.numpy().tobytes() for part in (mean, scales.half(), packed.to(torch.uint8)))

    def _shifts(self) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8)

    def _levels(self) -> Tensor:
        """(256, dimensions in a byte): what each byte stands for."""
        codes = torch.arange(256)[:, None] >> self._shifts() & (2**self.bits - 1)
        return codes - (2**self.bits - 1) / 2

    def decode(self, stored: bytes, levels: Tensor | None = None) -> Tensor:
        tokens = (len(stored) - 2 * self.width) // self.token_bytes
        halves = torch.from_numpy(np.frombuffer(stored, "<f2", self.width + tokens).astype(np.float32))
        packed = torch.from_numpy(np.frombuffer(stored, np.uint8, offset=2 * len(halves)).astype(np.int32))
        residuals = (self._levels() if levels is None else levels).index_select(0, packed).view(tokens, self.width)
        return residuals.mul_(halves[self.width :, None]).add_(halves[: self.width])

    def score(self, query: Tensor, pages: Sequence[bytes]) -> Tensor:
        """(pages,): the MaxSim of a (tokens, width) query."""
        levels = self._levels()
        return torch.cat(
            [
                maxsim([query], [self.decode(page, levels) for page in pages[start : start + _PAGES_AT_A_TIME]])[0]
                for start in range(0, len(pages), _PAGES_AT_A_TIME)
            ]
        )

    def sketch(self, vectors: Tensor) -> np.ndarray:
        """A few narrow vectors that stand for the page in the engine's own multi-vector search."""
        pooled = HierarchicalTokenPooling(max_tokens=self.sketch_tokens, num_protected_tokens=0).pool_one(
            vectors.float()
        )
        return narrow(pooled, self.sketch_width).half().numpy()
