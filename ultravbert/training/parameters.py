"""Which parameters train, at which rate, and how they are merged back."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from ultravbert.checkpoints.assemble import ADDED_TOKENS
from ultravbert.modeling_ultravbert import UltraVBertForMaskedLM

from .fused_lora import FusedLora
from .recipe import Adapters, Recipe


class TrainedRows(nn.Module):
    """An embedding table of which only some rows train. They live apart, so no optimiser can touch the others.

    peft's trainable tokens would copy the whole table, and build a gradient as large, in every pass.
    """

    slots: Tensor

    def __init__(self, table: nn.Embedding, ids: Sequence[int]) -> None:
        super().__init__()
        self.table, self.ids = table, list(ids)
        self.rows = nn.Parameter(table.weight[self.ids].detach().float())
        slots = torch.full((table.num_embeddings,), -1)
        slots[self.ids] = torch.arange(len(self.ids))
        self.register_buffer("slots", slots, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        slots, frozen = self.slots[ids], self.table(ids)
        trained = nn.functional.embedding(slots.clamp(min=0), self.rows)
        return torch.where(slots[..., None] >= 0, trained.to(frozen.dtype), frozen)

    @torch.no_grad()
    def merged(self) -> nn.Embedding:
        self.table.weight[self.ids] = self.rows.to(self.table.weight.dtype)
        return self.table


def add_adapters(model: nn.Module, parts: Sequence[nn.Module], settings: Adapters) -> Any:
    """Freeze ``model`` and adapt the linear layers of ``parts``, in place. The result is what merges them."""
    layers = {layer for part in parts for layer in part.modules() if isinstance(layer, nn.Linear)}
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_dora=settings.method == "dora",
        target_modules=[name for name, layer in model.named_modules() if layer in layers],
    )
    if not config.use_dora:
        config._register_custom_module({nn.Linear: FusedLora})
    return get_peft_model(model, config)


def narrow_frozen(model: nn.Module) -> None:
    """Keep frozen weights in bfloat16 where that loses nothing, which spares autocast a copy in every pass."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    if all(torch.equal(parameter, parameter.bfloat16().float()) for parameter in frozen):
        for parameter in frozen:
            parameter.data = parameter.data.bfloat16()


class Trainable:
    """A float32 model, made ready for a recipe in place."""

    def __init__(self, model: UltraVBertForMaskedLM, tokenizer: Any, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        encoder, rates = model.model, recipe.rates
        tower = encoder.vision_model
        parts: dict[str, list[nn.Module]] = {
            "tower": [tower.embeddings, tower.encoder, tower.post_layernorm],
            "text": [encoder.text_model],
            "head": [model.head],
        }
        chosen = [module for part in recipe.adapters.parts for module in parts[part]] if rates.adapters else []
        model.requires_grad_(False)
        self._adapted = None
        if recipe.adapters.method == "full":
            nn.ModuleList(chosen).requires_grad_(True)
        elif chosen:
            self._adapted = add_adapters(model, chosen, recipe.adapters)
        self.groups = {"adapters": [parameter for parameter in model.parameters() if parameter.requires_grad]}

        if rates.connector:
            self.groups["connector"] = list(encoder.connector.requires_grad_(True).parameters())
        table = encoder.get_input_embeddings()
        if rates.embeddings and not table.weight.requires_grad:
            vocabulary = tokenizer.get_vocab()
            if unknown := set(recipe.extra_tokens) - vocabulary.keys():
                raise ValueError(f"extra_tokens: the tokenizer has no {min(unknown)}.")
            rows = TrainedRows(table, sorted({vocabulary[token] for token in (*ADDED_TOKENS, *recipe.extra_tokens)}))
            encoder.text_model.embed_tokens = rows  # type: ignore[assignment]
            self.groups["embeddings"] = [rows.rows]
        if not any(self.groups.values()):
            raise ValueError("The recipe trains nothing: every part is left out or has a rate of 0.")

    def optimizer(self) -> torch.optim.AdamW:
        settings = self.recipe.optimizer
        groups = [
            {"params": chosen, "lr": getattr(self.recipe.rates, name), "weight_decay": settings.weight_decay * decays}
            for name, parameters in self.groups.items()
            # Norms, biases and DoRA's magnitudes are scales, which decay would only shrink.
            for decays in (True, False)
            if (chosen := [parameter for parameter in parameters if (parameter.ndim > 1) == decays])
        ]
        return torch.optim.AdamW(groups, betas=settings.betas, fused=True)

    def merge(self) -> UltraVBertForMaskedLM:
        """The plain float32 model that computes what the adapted one does. This object is spent afterwards."""
        self.model.float()
        if self._adapted is not None:
            self._adapted.merge_and_unload()
        table: nn.Module = self.model.model.get_input_embeddings()
        if isinstance(table, TrainedRows):
            self.model.model.set_input_embeddings(table.merged())
        return self.model.eval()
