"""UltraVBERT: tiles become image tokens, which join the text in a bidirectional encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import (
    BaseModelOutput,
    BaseModelOutputWithPooling,
    MaskedLMOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)
from transformers.utils import can_return_tuple, torch_compilable_check

from .configuration_ultravbert import UltraVBertConfig
from .connector import Connector
from .hardware import is_being_traced
from .heads import IGNORED, MaskedLMHead, class_loss, pool, sequence_loss
from .kernel_choice import choose_kernels
from .plain_kernels import Kernels, RecordingKernels
from .pretrained import UltraVBertPreTrainedModel
from .text_encoder import TextEncoder
from .tile_batch import TileBatch, check_image_tokens, flatten_features
from .token_layout import DenseLayout, PackedLayout
from .vision_encoder import VisionEncoder

ImageFeatures = Tensor | Sequence[Tensor]


class UltraVBertModel(UltraVBertPreTrainedModel):
    """The encoder: one contextual state for every text and image token."""

    tile_chunk_size: int | None = None
    """How many tiles pass through the tower at once. ``None`` suits the device."""
    precision: str | None = None
    """``"int8"`` if that was asked of ``from_pretrained``."""
    _tower_is_compiled = False

    def __init__(self, config: UltraVBertConfig) -> None:
        super().__init__(config)
        self.vision_model = VisionEncoder(config.vision_config)
        self.connector = Connector(config)
        self.text_model = TextEncoder(config.text_config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.text_model.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.text_model.embed_tokens = value

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        image_hidden_states: ImageFeatures | None = None,
        tile_counts: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutput:
        """Encode a batch. States at padding are zero. Inputs may stay on the host while the model is on a GPU.

        Args:
            position_ids: With no ``attention_mask``, a return to 0 starts a new sequence, hidden from the others.
            pixel_values: uint8 (batch, tiles, H, W, 3), or float (batch, tiles, 3, H, W) in [-1, 1].
            pixel_attention_mask: Has no effect, as tiles are always full.
            image_hidden_states: In place of pixels, ``get_image_features(...).pooler_output``, or the same padded
                to (batch, tiles, tokens, width).
            tile_counts: (batch,), how many tiles of each row are real.
        """
        if "images" in kwargs or "image" in kwargs:
            raise TypeError("The model takes pixel_values, not images: pass the images to the processor.")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if output_attentions is None:
            output_attentions = self.config.output_attentions

        embeddings, is_image = self._embed_text(input_ids, inputs_embeds)
        shape = (embeddings.shape[0], embeddings.shape[1])
        if attention_mask is not None and attention_mask.ndim != 4 and attention_mask.shape != shape:
            raise ValueError(f"attention_mask is {tuple(attention_mask.shape)}, but the tokens are {shape}.")
        # Planned before the tower starts, so that reading a mask back from a GPU waits for nothing.
        needs_dense = (
            output_attentions or is_being_traced() or (attention_mask is not None and attention_mask.ndim == 4)
        )
        layout = (DenseLayout if needs_dense else PackedLayout)(shape, attention_mask, position_ids, embeddings.device)

        kernels = choose_kernels(self.dtype, embeddings.device, record_attention=output_attentions)
        if pixel_values is not None or image_hidden_states is not None:
            image_tokens = self._image_tokens(is_image, pixel_values, image_hidden_states, tile_counts)
            embeddings = embeddings.to(kernels.dtype).masked_scatter(
                is_image[..., None].to(embeddings.device, non_blocking=True),
                image_tokens.to(embeddings.device, kernels.dtype),
            )
        elif input_ids is not None:
            torch_compilable_check(~is_image.any(), "The text holds <image> tokens, but no images were passed.")
        if self.training and torch.is_grad_enabled():
            embeddings = self._involve_idle_tower(embeddings, is_image)

        hidden_states: list[Tensor] | None = [] if output_hidden_states else None
        states = self.text_model(embeddings, layout, kernels, hidden_states)
        return BaseModelOutput(
            last_hidden_state=states,
            hidden_states=None if hidden_states is None else (*hidden_states, states),
            attentions=tuple(kernels.attentions) if isinstance(kernels, RecordingKernels) else None,
        )

    @can_return_tuple
    def get_image_features(
        self,
        pixel_values: Tensor,
        pixel_attention_mask: Tensor | None = None,
        tile_counts: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """Run the tower and the connector alone.

        ``pooler_output`` holds one (image tokens, width) tensor a row, to be reused as ``image_hidden_states``.
        The other fields describe the tower, with one entry for each real tile.
        """
        batch = TileBatch(pixel_values, tile_counts, self.config.vision_config.image_size)
        if not batch.tiles:
            raise ValueError("pixel_values holds only padding.")
        device = self._tower_device(pixel_values)
        kernels = self._tower_kernels(device, output_attentions)
        layers: list[Tensor] | None = [] if output_hidden_states else None
        size = len(batch.tiles) if output_hidden_states or output_attentions else self._chunk_size(device)
        patches = [self.vision_model(chunk, kernels, layers) for chunk in batch.chunks(size, device)]
        tokens = torch.cat([self.connector(chunk, kernels) for chunk in patches]).to(self.dtype)
        return BaseModelOutputWithPooling(
            last_hidden_state=torch.cat(patches).to(self.dtype),
            pooler_output=[row.flatten(0, 1) for row in tokens.split(batch.counts)],
            hidden_states=None if layers is None else tuple(layer.to(self.dtype) for layer in layers),
            attentions=tuple(kernels.attentions) if isinstance(kernels, RecordingKernels) else None,
        )

    def compile_tower(self, **options: Any) -> "UltraVBertModel":
        """``torch.compile`` the tower, whose shapes never change. It is meant for long runs on a GPU."""
        # Layer by layer: the layers share their compiled code, and only the number of tiles varies.
        for layer in self.vision_model.encoder.layers:
            layer.compile(**options)
        self._tower_is_compiled = True
        return self

    def _embed_text(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> tuple[Tensor, Tensor]:
        """The word embeddings, and a (batch, length) mask of the ``<image>`` tokens."""
        table = self.get_input_embeddings()
        if input_ids is not None:
            if input_ids.ndim != 2 or not input_ids.numel():
                raise ValueError(f"input_ids must be (batch, length) and not empty; got {tuple(input_ids.shape)}.")
            if inputs_embeds is None:
                inputs_embeds = table(input_ids.to(_device_of(table, input_ids), non_blocking=True))
            return inputs_embeds, input_ids == self.config.image_token_id
        if inputs_embeds is None:
            raise ValueError("Pass input_ids or inputs_embeds.")
        placeholder = table(torch.full((1,), self.config.image_token_id, device=inputs_embeds.device))
        return inputs_embeds, (inputs_embeds == placeholder).all(dim=-1)

    def _image_tokens(
        self, is_image: Tensor, pixel_values: Tensor | None, features: ImageFeatures | None, tile_counts: Tensor | None
    ) -> Tensor:
        """The vectors that replace the ``<image>`` embeddings, in order."""
        if pixel_values is None:
            assert features is not None
            tokens, counts = flatten_features(features, tile_counts, len(is_image))
            check_image_tokens(is_image, len(tokens) if counts is None else counts)
            return tokens
        if features is not None:
            raise ValueError("Pass pixel_values or image_hidden_states, not both.")

        device = self._tower_device(pixel_values)
        batch, repeats = self._select_tiles(is_image, pixel_values, tile_counts, device)
        if not batch.tiles:
            return torch.empty(0)
        kernels = self._tower_kernels(device)
        chunks = batch.chunks(self._chunk_size(device), device)
        tokens = torch.cat([self._encode_tiles(chunk, kernels) for chunk in chunks])
        return tokens if repeats is None else tokens[repeats]

    @torch.compiler.disable
    def _select_tiles(
        self, is_image: Tensor, pixel_values: Tensor, tile_counts: Tensor | None, device: torch.device
    ) -> tuple[TileBatch, Tensor | None]:
        batch = TileBatch(pixel_values, tile_counts, self.config.vision_config.image_size)
        check_image_tokens(is_image, [count * self.config.tokens_per_tile for count in batch.counts])
        # Dropout tells identical tiles apart, and a GPU encodes a tile faster than the host hashes it.
        return batch, batch.drop_repeats() if device.type == "cpu" and not self.vision_model.training else None

    def _encode_tiles(self, tiles: Tensor, kernels: Kernels) -> Tensor:
        return self.connector(self.vision_model(tiles, kernels), kernels)

    def _involve_idle_tower(self, embeddings: Tensor, is_image: Tensor) -> Tensor:
        """Give the tower zero gradients on a text-only step: distributed training waits for every parameter's."""
        trainable = any(p.requires_grad for part in (self.vision_model, self.connector) for p in part.parameters())
        if not trainable or is_image.any():
            return embeddings
        side = self.config.vision_config.patch_size * self.config.pixel_shuffle_factor
        device = self._tower_device(embeddings)
        one_token = self._encode_tiles(torch.zeros(1, 3, side, side, device=device), choose_kernels(self.dtype, device))
        return embeddings + 0 * one_token.to(embeddings)

    def _tower_kernels(self, device: torch.device, record_attention: bool = False) -> Kernels:
        int8 = self.precision == "int8" and not self._trains_tower()
        return choose_kernels(
            self.dtype,
            device,
            record_attention=record_attention,
            compiled=self._tower_is_compiled,
            int8_tower=self.vision_model if int8 else None,
        )

    def _trains_tower(self) -> bool:
        return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.vision_model.parameters())

    def _tower_device(self, given: Tensor) -> torch.device:
        return _device_of(self.vision_model.embeddings, given)

    def _chunk_size(self, device: torch.device) -> int:
        # One tile's activations stay in a CPU's cache; a GPU needs many to be busy.
        return self.tile_chunk_size or (1 if device.type == "cpu" else 64)


def _device_of(module: nn.Module, given: Tensor) -> torch.device:
    """Where a module wants its input. An offloaded one moves the input itself."""
    device = next(module.parameters()).device
    return given.device if device.type == "meta" else device


class UltraVBertTaskModel(UltraVBertPreTrainedModel):
    """The encoder under a task head. Subclasses give the head and ``_predict``."""

    output_class: type

    def __init__(self, config: UltraVBertConfig) -> None:
        super().__init__(config)
        self.model = UltraVBertModel(config)

    def get_image_features(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPooling:
        return self.model.get_image_features(*args, **kwargs)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        image_hidden_states: ImageFeatures | None = None,
        labels: Tensor | None = None,
        tile_counts: Tensor | None = None,
        logits_mask: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Takes the arguments of ``UltraVBertModel.forward``, and these.

        Args:
            labels: Targets. Those equal to -100 are left out of the loss.
            logits_mask: (batch, length), for the heads that score tokens. Only these tokens get logits, which are
                then (selected tokens, classes).
            num_items_in_batch: What the summed loss is divided by. ``Trainer`` passes the count for the whole step.
        """
        encoded = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            pixel_values=pixel_values,
            image_hidden_states=image_hidden_states,
            tile_counts=tile_counts,
            return_dict=True,
            **kwargs,
        )
        logits, loss = self._predict(encoded.last_hidden_state, attention_mask, labels, logits_mask, num_items_in_batch)
        return self.output_class(
            loss=loss, logits=logits, hidden_states=encoded.hidden_states, attentions=encoded.attentions
        )

    def _predict(
        self,
        states: Tensor,
        attention_mask: Tensor | None,
        labels: Tensor | None,
        logits_mask: Tensor | None,
        num_items_in_batch: Tensor | int | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Logits and loss, here of a head that scores each token."""
        logits = self._score(states if logits_mask is None else states[logits_mask.to(states.device).bool()])
        if labels is None:
            return logits, None
        # Scored apart from the logits returned, so that the backward pass visits labelled tokens only.
        labels = labels.to(states.device)
        labelled = labels != IGNORED
        return logits, class_loss(self._score(states[labelled]), labels[labelled], num_items_in_batch)

    def _score(self, states: Tensor) -> Tensor:
        raise NotImplementedError


class UltraVBertForMaskedLM(UltraVBertTaskModel):
    output_class = MaskedLMOutput
    _tied_weights_keys = {"head.decoder.weight": "model.text_model.embed_tokens.weight"}

    def __init__(self, config: UltraVBertConfig) -> None:
        super().__init__(config)
        self.head = MaskedLMHead(config.text_config)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.head.decoder

    def set_output_embeddings(self, value: nn.Linear) -> None:
        self.head.decoder = value

    def _score(self, states: Tensor) -> Tensor:
        return self.head(states, choose_kernels(self.dtype, states.device))


class UltraVBertForTokenClassification(UltraVBertTaskModel):
    output_class = TokenClassifierOutput

    def __init__(self, config: UltraVBertConfig) -> None:
        super().__init__(config)
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.classifier = nn.Linear(config.text_config.hidden_size, config.num_labels)
        self.post_init()

    def _score(self, states: Tensor) -> Tensor:
        return self.classifier(self.dropout(states))


class UltraVBertForSequenceClassification(UltraVBertTaskModel):
    """Single-label, multi-label or regression, by ``config.problem_type`` or else by the first labels seen."""

    output_class = SequenceClassifierOutput

    def __init__(self, config: UltraVBertConfig) -> None:
        super().__init__(config)
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.classifier = nn.Linear(config.text_config.hidden_size, config.num_labels)
        self.post_init()

    def _predict(
        self,
        states: Tensor,
        attention_mask: Tensor | None,
        labels: Tensor | None,
        logits_mask: Tensor | None,
        num_items_in_batch: Tensor | int | None,
    ) -> tuple[Tensor, Tensor | None]:
        logits = self.classifier(self.dropout(pool(states, attention_mask, self.config.classifier_pooling)))
        return logits, None if labels is None else sequence_loss(logits, labels, self.config, num_items_in_batch)


__all__ = [
    "UltraVBertForMaskedLM",
    "UltraVBertForSequenceClassification",
    "UltraVBertForTokenClassification",
    "UltraVBertModel",
    "UltraVBertPreTrainedModel",
]
