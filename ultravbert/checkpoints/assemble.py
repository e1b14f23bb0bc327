"""New checkpoints from pretrained parents."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import AddedToken, Tokenizer
from tokenizers.processors import TemplateProcessing
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from ultravbert.configuration_ultravbert import GLOBAL, UltraVBertConfig, UltraVBertTextConfig, UltraVBertVisionConfig
from ultravbert.connector import IMAGE_TOKEN_GAIN
from ultravbert.image_processing_ultravbert import UltraVBertImageProcessor
from ultravbert.model_card import model_card
from ultravbert.modeling_ultravbert import UltraVBertForMaskedLM
from ultravbert.processing_ultravbert import UltraVBertProcessor
from ultravbert.tiling import AROUND_IMAGE, END_OF_UTTERANCE, GLOBAL_VIEW, IMAGE, MAX_GRID_SIDE, TILE_TAGS

from .folders import fetch, new_folder, read_config, read_tensors

ADDED_TOKENS = [GLOBAL_VIEW, *TILE_TAGS, END_OF_UTTERANCE, AROUND_IMAGE, IMAGE]
MASK = "<|mask|>"
_VOCABULARY_MULTIPLE = 128
# The median RMS of SmolVLM-256M's image tokens, which it feeds to its text stack without a norm.
_SMOLVLM_TOKEN_RMS = 5.9
# Near 0 a GELU is x / 2, so a head that shrinks its input this much is linear. A power of two is exact in bfloat16,
# and the next one down would push the decoder out of the range of float16.
_LINEAR_RANGE = 2.0**-13

_EMBEDDINGS = "model.text_model.embed_tokens.weight"
_DECODER = "head.decoder.weight"
_POSITIONS = "model.vision_model.embeddings.position_embedding.weight"
_PROJECTION = "model.connector.modality_projection.weight"
_CONNECTOR_NORM = "model.connector.norm.weight"


def assemble_from_encoders(
    text: str | Path, vision: str | Path, out: Path, tile_side: int = 512, seed: int = 0
) -> None:
    """Join an UltraBERT and a SigLIP tower with a new connector: the start of the model card's training."""
    with new_folder(out) as draft:
        text_folder, vision_folder = _parent(text, "ultrabert"), _parent(vision, "siglip", "siglip_vision_model")
        tokenizer = AutoTokenizer.from_pretrained(text_folder, config=PreTrainedConfig(), trust_remote_code=False)
        words = len(tokenizer)
        tokenizer.add_tokens([AddedToken(token, special=True) for token in ADDED_TOKENS], special_tokens=True)
        vocabulary = math.ceil(len(tokenizer) / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE

        tensors = _renamed(
            read_tensors(text_folder), {"ultrabert.": "model.text_model.", "head.": "head.", "cls.": "head.decoder."}
        )
        tower = read_tensors(vision_folder)
        # A tower saved on its own has no prefix.
        prefix = "vision_model." if any(name.startswith("vision_model.") for name in tower) else ""
        tensors |= _renamed(tower, {prefix: "model.vision_model."})
        if (
            lacking := {_EMBEDDINGS, _DECODER, _POSITIONS, "head.linear1.weight", "head.linear2.weight"}
            - tensors.keys()
        ):
            raise ValueError(f"{text} and {vision} have no tensor for {', '.join(sorted(lacking))}.")

        siglip = AutoConfig.from_pretrained(vision_folder, trust_remote_code=False)
        config = UltraVBertConfig(
            text_config=_fields(read_config(text_folder), UltraVBertTextConfig, "attention_windows", "rope_theta")
            | {"vocab_size": vocabulary, "prediction_head_size": len(tensors["head.linear1.weight"])},
            vision_config=_fields(getattr(siglip, "vision_config", siglip).to_dict(), UltraVBertVisionConfig)
            | {"image_size": tile_side, "vision_use_head": "model.vision_model.head.probe" in tensors},
            image_token_id=tokenizer.convert_tokens_to_ids(IMAGE),
        )
        token_side = config.vision_config.patch_size * config.pixel_shuffle_factor
        if tile_side % token_side:
            raise ValueError(f"The tile side must be a multiple of {token_side}; got {tile_side}.")

        generator = torch.Generator().manual_seed(seed)
        word_embeddings = tensors[_EMBEDDINGS][:words].float()
        width = word_embeddings.shape[1]
        # New tokens start like ordinary words, each distinct, and no likelier to be predicted than the average one.
        noise = torch.randn(vocabulary - words, width, generator=generator)
        tensors[_EMBEDDINGS] = torch.cat([word_embeddings, word_embeddings.mean(0) + word_embeddings.std(0) * noise])
        decoder = tensors[_DECODER][:words].float()
        tensors[_DECODER] = torch.cat([decoder, decoder.mean(0).expand(vocabulary - words, -1)])
        tensors[_POSITIONS] = _resampled(tensors[_POSITIONS], tile_side // config.vision_config.patch_size)
        merged_width = config.vision_config.hidden_size * config.pixel_shuffle_factor**2
        tensors[_PROJECTION] = config.initializer_range * torch.randn(width, merged_width, generator=generator)
        tensors[_CONNECTOR_NORM] = IMAGE_TOKEN_GAIN * word_embeddings.square().mean().sqrt() * torch.ones(width)

        about = f"`{text}` and `{vision}`, joined by a new connector. It cannot read pages until it is trained."
        save_checkpoint(config, tensors, tokenizer, draft, about)


def assemble_from_smolvlm(parent: str | Path, out: Path, revision: str | None = None) -> None:
    """Recast a SmolVLM, whose parts match ours one to one. It was trained causally, and its mask token is new."""
    about = (
        f"`{parent}` recast as an UltraVBERT checkpoint, with no further training. It is not the released "
        "UltraVBERT. It embeds pages, but cannot fill masks until it is trained."
    )
    with new_folder(out) as draft:
        save_checkpoint(*recast_smolvlm(parent, revision), draft, about)


def recast_smolvlm(parent: str | Path, revision: str | None) -> tuple[UltraVBertConfig, dict[str, Tensor], Any]:
    """Its config, tensors and tokenizer, in our terms."""
    folder = _parent(parent, "idefics3", "smolvlm", revision=revision)
    smolvlm = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text, width = smolvlm.text_config, smolvlm.text_config.hidden_size
    config = UltraVBertConfig(
        text_config=_fields(text.to_dict(), UltraVBertTextConfig)
        | {
            "layer_types": [GLOBAL] * text.num_hidden_layers,
            "rope_parameters": {GLOBAL: text.rope_parameters},
            "prediction_head_size": width,
        },
        vision_config=_fields(smolvlm.vision_config.to_dict(), UltraVBertVisionConfig) | {"vision_use_head": False},
        image_token_id=smolvlm.image_token_id,
        pixel_shuffle_factor=smolvlm.scale_factor,
    )
    tensors = _renamed(
        read_tensors(folder),
        {"model.connector.modality_projection.proj.weight": _PROJECTION, "lm_head.": "head.decoder.", "": ""},
    )
    tensors[_CONNECTOR_NORM] = torch.full((width,), _SMOLVLM_TOKEN_RMS)
    tensors["head.linear1.weight"] = _LINEAR_RANGE * torch.eye(width)
    tensors["head.linear2.weight"] = torch.eye(width)
    tensors[_DECODER] = tensors[_DECODER] * (4 / _LINEAR_RANGE)
    tokenizer = _recast_tokenizer(folder)
    tensors[_EMBEDDINGS][tokenizer.mask_token_id] = tensors[_EMBEDDINGS].float().mean(0)
    return config, tensors, tokenizer


def _parent(name: str | Path, *model_types: str, revision: str | None = None) -> Path:
    folder = fetch(name, revision)
    if (found := read_config(folder).get("model_type")) not in model_types:
        raise ValueError(f"{name} is of type {found}, where {' or '.join(model_types)} is needed.")
    return folder


def _fields(source: dict[str, Any], config_class: type, *extra: str) -> dict[str, Any]:
    """The entries of a parent's config that describe the architecture."""
    names = {field.name for field in dataclasses.fields(config_class)}
    names -= {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return {name: value for name, value in source.items() if name in names or name in extra}


def _renamed(tensors: dict[str, Tensor], prefixes: dict[str, str]) -> dict[str, Tensor]:
    """Each tensor under the replacement of the first prefix that it has. Those with none are left out."""
    renamed = {}
    for name, tensor in tensors.items():
        if (prefix := next((prefix for prefix in prefixes if name.startswith(prefix)), None)) is not None:
            renamed[prefixes[prefix] + name.removeprefix(prefix)] = tensor
    return renamed


def _resampled(positions: Tensor, side: int) -> Tensor:
    """A square table of position embeddings, for a tile of ``side`` patches each way."""
    if len(positions) == side**2:
        return positions
    grid = positions.float().T.unflatten(1, (math.isqrt(len(positions)), -1))
    return F.interpolate(grid[None], (side, side), mode="bicubic")[0].flatten(1).T


def _recast_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    """SmolVLM's, with a spare token as the mask, and with the BOS that SmolVLM leaves to its chat template."""
    original = PreTrainedTokenizerFast.from_pretrained(folder)
    fields, bos = json.loads(original.backend_tokenizer.to_str()), original.bos_token
    spare = next((token for token in fields["added_tokens"] if "reserved" in token["content"]), None)
    if spare is None:
        raise ValueError(f"{folder}: the tokenizer has no reserved token to use as {MASK}.")
    spare |= {"content": MASK, "lstrip": True, "special": True}
    backend = Tokenizer.from_str(json.dumps(fields))
    backend.post_processor = TemplateProcessing(f"{bos} $A", f"{bos} $A {bos} $B", [(bos, original.bos_token_id)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=original.model_max_length,
        model_input_names=["input_ids", "attention_mask"],
        **original.special_tokens_map | {"mask_token": AddedToken(MASK, lstrip=True, special=True)},
    )


def save_checkpoint(
    config: UltraVBertConfig,
    tensors: dict[str, Tensor],
    tokenizer: Any,
    folder: Path,
    about: str,
    longest_edge: int | None = None,
) -> None:
    model = UltraVBertForMaskedLM.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.bfloat16)
    (folder / "README.md").write_text(model_card(model, folder.name, about), encoding="utf-8")
    model.save_pretrained(folder)
    side = config.vision_config.image_size
    image_processor = UltraVBertImageProcessor(size=longest_edge or MAX_GRID_SIDE * side, max_image_size=side)
    UltraVBertProcessor(image_processor, tokenizer, config.tokens_per_tile).save_pretrained(folder)
