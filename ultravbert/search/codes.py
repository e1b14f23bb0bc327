"""A page's token vectors in a few tens of kilobytes: codes to score with, and a sketch to find candidates by."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ultravbert.retrieval.scoring import narrow

# The step of the best even quantiser of a standard normal, by bits (Max, 1960).
_STEPS = {4: 0.335, 8: 0.031}
_PAGES_AT_A_TIME = 16
_CLUSTERING_ROUNDS = 4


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

    @cached_property
    def _mixing(self) -> Tensor:
        """The Hartley transform, its own inverse. It evens out dimensions that would not fit one quantiser."""
        places = torch.arange(self.width, dtype=torch.float64)
        angles = 2 * torch.pi / self.width * places[:, None] * places
        return ((angles.cos() + angles.sin()) / self.width**0.5).float()

    def encode(self, vectors: Tensor) -> bytes:
        mean = vectors.float().mean(dim=0).half()
        residuals = (vectors.float() - mean) @ self._mixing
        steps = (_STEPS[self.bits] * residuals.square().mean(dim=1, keepdim=True).sqrt()).clamp(min=1e-9)
        middle = 2 ** (self.bits - 1)
        levels = (residuals / steps).floor().clamp(-middle, middle - 1) + 0.5
        # Chosen so that a token's product with itself stays right, as a close match is what a query looks for.
        scales = residuals.square().sum(dim=1) / torch.linalg.vecdot(residuals, levels).clamp(min=1e-9)
        planes = (levels + middle).to(torch.uint8).chunk(8 // self.bits, dim=1)
        packed = torch.as_tensor(sum(plane << self.bits * number for number, plane in enumerate(planes)))
        return b"".join(part.numpy().tobytes() for part in (mean, scales.half(), packed))

    def _products(self, mixed: Tensor, pages: Sequence[bytes]) -> tuple[Tensor, Tensor, np.ndarray]:
        """Of each row of ``mixed`` with the residual of every token; the pages' means; where their tokens start."""
        counts = [(len(page) - 2 * self.width) // self.token_bytes for page in pages]
        halves = [np.frombuffer(page, "<f2", self.width + count) for page, count in zip(pages, counts, strict=True)]
        codes = [np.frombuffer(page, np.uint8, offset=each.nbytes) for page, each in zip(pages, halves, strict=True)]
        packed, top = torch.from_numpy(np.concatenate(codes)).view(sum(counts), -1), 2**self.bits - 1
        # Shifts, centring and scales are applied to the products, which are far fewer than the levels.
        products = -top / 2 * mixed.sum(dim=1, keepdim=True)
        for shift, plane in zip(range(0, 8, self.bits), mixed.chunk(8 // self.bits, dim=1), strict=True):
            products = products.addmm(plane / 2**shift, (packed & (top << shift)).float().T)
        products *= torch.from_numpy(np.concatenate([each[self.width :] for each in halves])).float()
        means = torch.from_numpy(np.stack([each[: self.width] for each in halves])).float()
        return products, means, np.cumsum([0, *counts[:-1]])

    def decode(self, stored: bytes) -> Tensor:
        residuals, means, _ = self._products(self._mixing, [stored])
        return residuals.T + means

    def score(self, query: Tensor, pages: Sequence[bytes]) -> Tensor:
        """(pages,): the MaxSim of a (tokens, width) query. The query is mixed, so that the pages need no unmixing."""
        query, scores = query.float(), []
        mixed, total = query @ self._mixing, query.sum(dim=0)
        for group in batched(pages, _PAGES_AT_A_TIME, strict=False):
            products, means, starts = self._products(mixed, group)
            best = torch.from_numpy(np.maximum.reduceat(products.numpy(), starts, axis=1))
            scores.append(best.sum(dim=0) + means @ total)
        return torch.cat(scores)

    def sketch(self, vectors: Tensor) -> np.ndarray:
        """A few narrow vectors that stand for the page in the engine's own multi-vector search."""
        return narrow(_centres(vectors.float(), self.sketch_tokens), self.sketch_width).half().numpy()


def _centres(vectors: Tensor, count: int) -> Tensor:
    """Spherical k-means. It starts from tokens far apart, so that blank paper takes few of the centres."""
    tokens, chosen = vectors.numpy(), [0]
    closeness = np.full(len(tokens), -np.inf, np.float32)
    for _ in range(min(count, len(tokens)) - 1):
        chosen.append(int(np.maximum(closeness, tokens @ tokens[chosen[-1]], out=closeness).argmin()))
    centres = vectors[chosen]
    for _ in range(_CLUSTERING_ROUNDS):
        owners = torch.from_numpy((vectors @ centres.T).numpy().argmax(axis=1))
        # A trace of the old centre keeps one that has lost all its tokens from becoming zero.
        centres = F.normalize((1e-3 * centres).index_add_(0, owners, vectors))
    return centres
