"""The masked-LM head, pooling, and the losses of all task heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_ultravbert import UltraVBertConfig, UltraVBertTextConfig
from .plain_kernels import GELU, Kernels

IGNORED = -100


class MaskedLMHead(nn.Module):
    def __init__(self, config: UltraVBertTextConfig) -> None:
        super().__init__()
        self.linear1 = nn.Linear(config.hidden_size, config.prediction_head_size, bias=False)
        self.linear2 = nn.Linear(config.prediction_head_size, config.hidden_size, bias=False)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, states: Tensor, kernels: Kernels) -> Tensor:
        x = kernels.linear(self.linear1, states.to(kernels.dtype), GELU)
        return kernels.linear(self.decoder, kernels.linear(self.linear2, x, GELU)).to(kernels.weight_dtype)


def pool(states: Tensor, attention_mask: Tensor | None, how: str) -> Tensor:
    """(batch, length, width) to (batch, width): the first attended token, or the mean of the attended ones."""
    if attention_mask is None:
        return states[:, 0] if how == "cls" else states.mean(dim=1)
    attended = attention_mask.to(states.device).bool()
    if how == "cls":
        return states[torch.arange(len(states), device=states.device), attended.int().argmax(dim=1)]
    # States are zero at padding. The sum is in float32, as thousands of them overflow float16.
    return (states.sum(dim=1, dtype=torch.float32) / attended.sum(dim=1, keepdim=True).clamp(min=1)).to(states.dtype)


def _average(losses: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """The mean over labels that count: 0 if there are none.

    ``Trainer`` counts them over all the micro-batches and processes of a step, so that splitting a batch changes
    neither loss nor gradient.
    """
    counted = labels != IGNORED
    count = counted.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch, device=losses.device)
    return losses.where(counted, 0).sum() / torch.where(count > 0, count, 1)


def class_loss(logits: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    labels = labels.to(logits.device).flatten().long()
    losses = F.cross_entropy(logits.flatten(0, -2).float(), labels, ignore_index=IGNORED, reduction="none")
    return _average(losses, labels, num_items_in_batch)


def sequence_loss(
    logits: Tensor, labels: Tensor, config: UltraVBertConfig, num_items_in_batch: Tensor | int | None
) -> Tensor:
    if config.problem_type is None:
        # Kept in the config, where pipelines read it to choose between softmax, sigmoid and raw scores.
        if config.num_labels == 1:
            config.problem_type = "regression"
        elif labels.is_floating_point() or labels.shape == logits.shape:
            config.problem_type = "multi_label_classification"
        else:
            config.problem_type = "single_label_classification"
    if config.problem_type == "single_label_classification":
        return class_loss(logits, labels, num_items_in_batch)
    targets = labels.to(logits.device).float().reshape(logits.shape)
    loss = F.mse_loss if config.problem_type == "regression" else F.binary_cross_entropy_with_logits
    return _average(loss(logits.float(), targets, reduction="none"), targets, num_items_in_batch)
