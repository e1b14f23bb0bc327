"""The checkpoint that a recipe starts from."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from ultravbert.checkpoints.assemble import ADDED_TOKENS, MASK, assemble_from_encoders
from ultravbert.checkpoints.folders import new_folder
from ultravbert.checkpoints.loading import find_checkpoint
from ultravbert.configuration_ultravbert import UltraVBertConfig
from ultravbert.image_processing_ultravbert import UltraVBertImageProcessor
from ultravbert.modeling_ultravbert import UltraVBertForMaskedLM
from ultravbert.processing_ultravbert import UltraVBertProcessor
from ultravbert.tiling import IMAGE

from .recipe import Recipe
from .sources import WORDS

_BOS = "<|endoftext|>"


def starting_point(recipe: Recipe, place: Path) -> Path:
    """The recipe's ``model``, or else one that is built in ``place`` if it is not there yet."""
    if recipe.model is not None:
        return find_checkpoint(recipe.model)
    if not place.exists():
        if recipe.parents is not None:
            assemble_from_encoders(recipe.parents.text, recipe.parents.vision, place, seed=recipe.seed)
        else:
            _write_random_model(recipe.scratch or {}, place, recipe.seed)
    return place


def _write_random_model(settings: dict[str, Any], place: Path, seed: int) -> None:
    tokenizer = _small_tokenizer()
    text = settings.get("text_config", {}) | {"vocab_size": len(tokenizer)}
    config = UltraVBertConfig(**settings | {"text_config": text, "image_token_id": tokenizer.vocab[IMAGE]})
    side = config.vision_config.image_size
    image_processor = UltraVBertImageProcessor(size=side, max_image_size=side)
    torch.manual_seed(seed)
    with new_folder(place) as draft:
        UltraVBertForMaskedLM(config).save_pretrained(draft)
        UltraVBertProcessor(image_processor, tokenizer, config.tokens_per_tile).save_pretrained(draft)


def _small_tokenizer() -> PreTrainedTokenizerFast:
    """Bytes, and one token for each of the built-in words."""
    backend, mask = Tokenizer(models.BPE()), AddedToken(MASK, lstrip=True, special=True)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[_BOS, mask], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(["User Assistant", *WORDS, *(f" {word}" for word in WORDS)], trainer)
    backend.add_special_tokens(ADDED_TOKENS)
    backend.post_processor = processors.TemplateProcessing(f"{_BOS} $A", special_tokens=[(_BOS, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        mask_token=mask,
        model_input_names=["input_ids", "attention_mask"],
        **dict.fromkeys(["bos_token", "eos_token", "pad_token"], _BOS),
    )
