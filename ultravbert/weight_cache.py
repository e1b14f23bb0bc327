"""Copies derived from weights (packed, fused, quantised), rebuilt whenever the weights change.

They are kept here and not on the modules, so no ``state_dict``, ``deepcopy`` or pickle ever holds one.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

Derived = TypeVar("Derived")


class _Witness:
    """Tells whether a tensor still holds what it did.

    Its version counter alone will not do: peft merges through ``.data``, which leaves the counter untouched. So we
    also watch a diagonal that crosses every row.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.identity = _identity(tensor)
        step = max(1, tensor.shape[-1] - 1) if tensor.ndim > 1 else 1
        bits = tensor.detach().view(-1).view({2: torch.int16, 4: torch.int32}[tensor.element_size()])
        # A view: it also keeps the memory from being reused, under the same address, by another tensor.
        self.diagonal: np.ndarray = bits[::step].numpy()
        self.seen = self.diagonal.tobytes()

    def confirms(self, tensor: Tensor) -> bool:
        return _identity(tensor) == self.identity and self.diagonal.tobytes() == self.seen


def _identity(tensor: Tensor) -> tuple[int, int, torch.Size]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version, tensor.shape


class _Entry(NamedTuple):
    kind: Hashable
    witnesses: list[_Witness]
    value: Any


_ENTRIES: "WeakKeyDictionary[nn.Module, _Entry]" = WeakKeyDictionary()


def derived(owner: nn.Module, kind: Hashable, sources: Sequence[Tensor], build: Callable[[], Derived]) -> Derived:
    """``build()``, remembered for as long as ``owner`` lives and ``kind`` and the contiguous ``sources`` hold."""
    entry = _ENTRIES.get(owner)
    if (
        entry is None
        or entry.kind != kind
        or len(entry.witnesses) != len(sources)
        or not all(map(_Witness.confirms, entry.witnesses, sources))
    ):
        # Outside inference mode, so that the copy also serves later passes that are not in it.
        with torch.inference_mode(False), torch.no_grad():
            entry = _ENTRIES[owner] = _Entry(kind, [_Witness(source) for source in sources], build())
    return entry.value


def forget(model: nn.Module) -> None:
    """Free the copies made for a model's modules."""
    for module in model.modules():
        _ENTRIES.pop(module, None)
