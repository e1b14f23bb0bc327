"""SigLIP2's attention-pooling head, which the released checkpoints carry and the model never runs."""

from typing import Any

import torch
from torch import nn

from .configuration_ultravbert import UltraVBertVisionConfig

PREFIX = "vision_model.head."


def _shapes(config: UltraVBertVisionConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor, by its name on disk."""
    width, inner = config.hidden_size, config.intermediate_size
    return {
        "probe": (1, 1, width),
        "attention.in_proj_weight": (3 * width, width),
        "attention.in_proj_bias": (3 * width,),
        "attention.out_proj.weight": (width, width),
        "attention.out_proj.bias": (width,),
        "layernorm.weight": (width,),
        "layernorm.bias": (width,),
        "mlp.fc1.weight": (inner, width),
        "mlp.fc1.bias": (inner,),
        "mlp.fc2.weight": (width, inner),
        "mlp.fc2.bias": (width,),
    }


def _flat(name: str) -> str:
    return name.replace(".", "_")


_TENSORS = list(_shapes(UltraVBertVisionConfig()))
NAME_IN_MEMORY = {PREFIX + name: PREFIX + _flat(name) for name in _TENSORS if "." in name}


class StoredPoolingHead(nn.Module):
    """Holds the tensors, frozen, so that a load and a save lose nothing.

    They have flat names and no submodules: peft picks its targets by module name, and would adapt ``mlp.fc1`` here
    along with the real ones.
    """

    def __init__(self, config: UltraVBertVisionConfig) -> None:
        super().__init__()
        for name, shape in _shapes(config).items():
            self.register_parameter(_flat(name), nn.Parameter(torch.zeros(shape), requires_grad=False))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Trainer resumes by handing a saved file straight to load_state_dict.
        for name in _TENSORS:
            if prefix + name in state_dict:
                state_dict[prefix + _flat(name)] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
