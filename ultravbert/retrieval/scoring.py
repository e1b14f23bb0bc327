"""Scores of queries against pages, always accumulated in float32."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ultravbert import onednn

# Tokens multiplied at a time. On a CPU, so many keep their similarities in cache.
_PAGE_TOKENS = {"cpu": 1024, "other": 1 << 17}
_QUERY_TOKENS = 1024
_LANES = 32


def maxsim(queries: Sequence[Tensor], pages: Sequence[Tensor]) -> Tensor:
    """(queries, pages): for each query token its best product with a token of the page, summed over the query.

    Each entry of both is (tokens, width). No page is padded, so no padding can win, and memory stays small.
    """
    if not len(queries) or not len(pages):
        return torch.zeros(len(queries), len(pages))
    if (width := queries[0].shape[-1]) != pages[0].shape[-1]:
        raise ValueError(f"The queries are {width} wide, but the pages {pages[0].shape[-1]}; encode both alike.")
    if not all(map(len, pages)):
        raise ValueError("A page has no vectors.")
    device, rows = queries[0].device, []
    for group in _groups(queries, _QUERY_TOKENS):
        tokens = torch.cat(group).float()
        owners = torch.block_diag(*(tokens.new_ones(1, len(query)) for query in group))
        # Zeros that belong to no query fill the last SIMD register, without which the maxima take 40 times as long.
        spare = -len(tokens) % _LANES
        tokens, owners = F.pad(tokens, (0, 0, 0, spare)), F.pad(owners, (0, spare))
        on_onednn = tokens.is_cpu and onednn.has_linear()
        weight = onednn.pack(tokens) if on_onednn else tokens
        scores = []
        for chunk in _groups(pages, _PAGE_TOKENS["cpu" if tokens.is_cpu else "other"]):
            stacked = (chunk[0] if len(chunk) == 1 else torch.cat(chunk)).to(device).float()
            products = (onednn.linear if on_onednn else F.linear)(stacked, weight)
            scores.append(F.linear(_best(products, list(map(len, chunk))), owners))
        rows.append(torch.cat(scores).T)
    return torch.cat(rows)


def _best(products: Tensor, lengths: list[int]) -> Tensor:
    """(page tokens, query tokens) to (pages, query tokens)."""
    if min(lengths) == max(lengths):
        return products.unflatten(0, (len(lengths), -1)).amax(dim=1)
    return torch.stack([page.amax(dim=0) for page in products.split(lengths)])


def _groups(items: Sequence[Tensor], tokens: int) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    size = 0
    for item in items:
        if group and size + len(item) > tokens:
            yield group
            group, size = [], 0
        group.append(item)
        size += len(item)
    yield group


def narrow(vectors: Tensor, width: int | None) -> Tensor:
    """Matryoshka: the first ``width`` dimensions, at unit length again."""
    if width is None or width == vectors.shape[-1]:
        return vectors
    if not 0 < width < vectors.shape[-1]:
        raise ValueError(f"width must be from 1 to the model's {vectors.shape[-1]}; got {width}.")
    return F.normalize(vectors[..., :width].float(), dim=-1).to(vectors.dtype)
