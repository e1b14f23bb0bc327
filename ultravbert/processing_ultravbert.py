"""Text and pages to the model's inputs."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig
from transformers.feature_extraction_utils import BatchFeature
from transformers.processing_utils import ProcessorMixin

from .collator import UltraVBertCollator
from .image_processing_ultravbert import UltraVBertImageProcessor, image_rows, is_image_list
from .images import ImageLike
from .remote_code import BUILT_IN_PROCESSOR, PROCESSOR_AUTO_MAP, SavesRemoteCode
from .tiling import AROUND_IMAGE, GLOBAL_VIEW, IMAGE, TILE_TAGS, Grid
from .token_rows import TokenRow, escape, pad, tokenize
from .word_labels import append_words, token_labels, word_ids

CHAT_TEMPLATE = """\
{%- for message in messages -%}
    {%- set parts = [{'type': 'text', 'text': message['content']}] if message['content'] is string
        else message['content'] -%}
    {{- ('' if loop.first else '\\n') + message['role'] | capitalize + ':' -}}
    {%- for part in parts -%}
        {{- '<image>' if part['type'] == 'image' else (' ' if loop.first else '') + part['text'] -}}
    {%- endfor -%}
    {{- '<end_of_utterance>' -}}
{%- endfor -%}
{{- '\\nAssistant:' if add_generation_prompt else '' -}}
"""
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class UltraVBertProcessor(SavesRemoteCode, ProcessorMixin):
    """Tiles pages, and tokenizes text in which each ``<image>`` expands to its page's tokens."""

    def __init__(
        self,
        image_processor: UltraVBertImageProcessor,
        tokenizer: Any,
        image_seq_len: int = 64,
        chat_template: str | None = None,
    ) -> None:
        added = tokenizer.get_added_vocab()
        if lacking := [token for token in (IMAGE, AROUND_IMAGE, GLOBAL_VIEW, *TILE_TAGS) if token not in added]:
            raise ValueError(f"This is not an UltraVBERT tokenizer: it lacks {lacking[0]}.")
        self.image_token = IMAGE
        self.image_token_id = added[IMAGE]
        self.image_seq_len = image_seq_len
        super().__init__(image_processor, tokenizer, chat_template=chat_template or CHAT_TEMPLATE)

    @property
    def collator(self) -> UltraVBertCollator:
        """For ``Trainer(data_collator=...)``."""
        return UltraVBertCollator(self)

    def escape(self, text: str, keep: Sequence[str] = ()) -> str:
        """``text`` in a form that this processor reads literally, even where it spells ``<image>`` or ``<|mask|>``.

        Use it on whatever you did not write before putting it in a prompt. The tokens in ``keep`` stay special.
        """
        return escape(text, [token for token in self.tokenizer.get_added_vocab() if token not in keep])

    def __call__(self, images: Any = None, text: str | Sequence[str] | None = None, **kwargs: Any) -> BatchFeature:
        """Prepare a batch. The arguments are those of ``_encode``, flat or in transformers' ``*_kwargs`` groups."""
        if any(kwargs.pop(modality, None) is not None for modality in ("audio", "videos")):
            raise TypeError("UltraVBERT reads text and images only.")
        for group in ("audio_kwargs", "videos_kwargs"):
            kwargs.pop(group, None)
        for group in ("text_kwargs", "images_kwargs", "common_kwargs"):
            kwargs = {**(kwargs.pop(group, None) or {}), **kwargs}
        return self._encode(images, text, **kwargs)

    def _encode(
        self,
        images: Any,
        text: str | Sequence[str] | None,
        *,
        words: Sequence[Any] | None = None,
        word_labels: Sequence[Any] | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        padding: bool | str | None = None,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool = True,
        return_offsets_mapping: bool = False,
        return_special_tokens_mask: bool = False,
        return_mm_token_type_ids: bool = False,
        **image_settings: Any,
    ) -> BatchFeature:
        """Most arguments mean what they do to a tokenizer, but tensors are padded unless ``padding=False``.

        Args:
            images: One image, a flat list that the texts' ``<image>`` take in order, or one list (or ``None``) a row.
            text: One text or a list. Left out, each row is its images alone.
            words: A list of words, or one list a row, to follow the text. They are read literally, and add
                ``word_ids``: each token's word, or -1.
            word_labels: One class a word. Adds ``labels``, with the class on the word's first token.
            image_settings: Any setting of the image processor, such as ``size`` or ``max_image_tiles``.
        """
        if words is not None and (len(words) == 0 or isinstance(words[0], str)):
            words, word_labels = [words], None if word_labels is None else [word_labels]
        texts, pages = self._pair(images, text, None if words is None else len(words), split_special_tokens)
        starts = self._append_words(texts, words, word_labels)

        rows = tokenize(self.tokenizer, texts, add_special_tokens)
        tiles: dict[str, Any] = {}
        if any(pages):
            tiles, grids = self.image_processor.tile(pages, **image_settings)
            self._expand_images(rows, grids)
        else:
            self.image_processor.tiling(**image_settings)
        if truncation not in (None, False, "do_not_truncate") or (truncation is None and max_length and not padding):
            for row in rows:
                row.truncate(max_length or self.tokenizer.model_max_length, self.tokenizer.truncation_side)

        columns: dict[str, list[list[Any]]] = {"input_ids": [row.ids for row in rows]}
        if return_attention_mask:
            columns["attention_mask"] = [[1] * len(row.ids) for row in rows]
        if return_offsets_mapping:
            columns["offset_mapping"] = [row.offsets for row in rows]
        if return_mm_token_type_ids:
            columns["mm_token_type_ids"] = [row.image_mask() for row in rows]
        if return_special_tokens_mask:
            columns["special_tokens_mask"] = [[1] * row.prefix + row.image_mask()[row.prefix :] for row in rows]
        if words is not None:
            columns["word_ids"] = list(map(word_ids, rows, starts))
        if word_labels is not None:
            columns["labels"] = list(map(token_labels, columns["word_ids"], word_labels))

        if padding not in (None, False, "do_not_pad") or (padding is None and return_tensors):
            length = (max_length or self.tokenizer.model_max_length) if padding == "max_length" else None
            columns = pad(columns, self.tokenizer, length, pad_to_multiple_of, padding_side)
        return BatchFeature({**columns, **tiles}, tensor_type=return_tensors)

    def _pair(
        self, images: Any, text: str | Sequence[str] | None, word_rows: int | None, literal: bool
    ) -> tuple[list[str], list[list[ImageLike]]]:
        """Each row's text and images, with as many ``<image>`` as images."""
        pages = [] if images is None else image_rows(images)
        if text is None:
            pages = pages or [[] for _ in range(word_rows or 0)]
            if word_rows == 1:
                pages = [[image for row in pages for image in row]]
            if not pages or (word_rows is None and not all(pages)):
                raise ValueError("Every row needs text or an image.")
            return [IMAGE * len(row) for row in pages], pages

        texts = [text] if isinstance(text, str) else list(text)
        if not texts or not all(isinstance(row, str) for row in texts):
            raise TypeError("text must be a string or a non-empty list of strings; pass split text as words.")
        if literal:
            texts = [self.escape(row) for row in texts]
        wanted = [row.count(IMAGE) for row in texts]
        is_flat = not is_image_list(images) or not any(row is None or is_image_list(row) for row in images)
        if is_flat and len(pages) == sum(wanted):
            remaining = (row[0] for row in pages)
            pages = [list(islice(remaining, count)) for count in wanted]
        if [len(row) for row in pages] != wanted:
            given = len(pages) if is_flat else [len(row) for row in pages]
            raise ValueError(f"The text holds {wanted} {IMAGE} in its rows, but the number of images is {given}.")
        return texts, pages

    def _append_words(
        self, texts: list[str], words: Sequence[Any] | None, labels: Sequence[Any] | None
    ) -> list[list[int]]:
        """Extend ``texts`` in place, and return where each row's words start."""
        if labels is not None and (words is None or list(map(len, labels)) != list(map(len, words))):
            raise ValueError("word_labels needs words, and one label for each.")
        if words is None:
            return []
        if len(words) != len(texts):
            raise ValueError(f"There are {len(texts)} rows, but words for {len(words)}.")
        special_tokens, starts = list(self.tokenizer.get_added_vocab()), []
        for index, row in enumerate(words):
            texts[index], row_starts = append_words(texts[index], [escape(word, special_tokens) for word in row])
            starts.append(row_starts)
        return starts

    def _expand_images(self, rows: list[TokenRow], grids: list[list[Grid]]) -> None:
        distinct = list({grid for row in grids for grid in row})
        prompts = tokenize(self.tokenizer, [grid.prompt(self.image_seq_len) for grid in distinct], False)
        expansions = {grid: prompt.ids for grid, prompt in zip(distinct, prompts, strict=True)}
        for row, row_grids in zip(rows, grids, strict=True):
            row.expand_images(self.image_token_id, map(expansions.__getitem__, row_grids))

    def apply_chat_template(
        self, conversation: Any, *args: Any, sanitize_control_tokens: bool | None = None, **kwargs: Any
    ) -> Any:
        """As in transformers. ``sanitize_control_tokens=True`` reads the messages' text literally."""
        if sanitize_control_tokens:
            conversation = self._escape_messages(conversation)
        return super().apply_chat_template(conversation, *args, **kwargs)

    def _escape_messages(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return value | {key: self._escape_messages(value[key]) for key in value.keys() & {"content", "text"}}
        return [self._escape_messages(item) for item in value] if isinstance(value, (list, tuple)) else value

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> "UltraVBertProcessor":
        """Load from any UltraVBERT repo, whatever code it carries. Other arguments override the saved settings."""
        name = os.fspath(pretrained_model_name_or_path)
        hub = {key: kwargs.pop(key) for key in _HUB_ARGUMENTS if key in kwargs}
        saved, _ = cls.get_processor_dict(name, **hub)
        own = {key: kwargs.pop(key, saved.get(key)) for key in ("image_seq_len", "chat_template")}
        image_settings = {
            key: kwargs.pop(key) for key in UltraVBertImageProcessor.valid_kwargs.__annotations__ if key in kwargs
        }
        image_processor, tokenizer = kwargs.pop("image_processor", None), kwargs.pop("tokenizer", None)
        if image_processor is None:
            image_processor = UltraVBertImageProcessor.from_pretrained(name, **hub, **image_settings)
        if tokenizer is None:
            # The blank config keeps AutoTokenizer from loading the repo's, and with it the repo's code.
            kwargs |= {"config": PreTrainedConfig(), "trust_remote_code": False}
            tokenizer = AutoTokenizer.from_pretrained(name, **hub, **kwargs)
        return cls(image_processor, tokenizer, **{key: value for key, value in own.items() if value is not None})

    def to_json_file(self, json_file_path: str | os.PathLike[str]) -> None:
        super().to_json_file(json_file_path)
        # In their own file, the image settings can also be saved by the image processor alone.
        self.image_processor.to_json_file(Path(json_file_path).with_name("preprocessor_config.json"))

    def to_dict(self) -> dict[str, Any]:
        return {
            "image_seq_len": self.image_seq_len,
            "auto_map": dict(PROCESSOR_AUTO_MAP),
            "processor_class": BUILT_IN_PROCESSOR,
        }


__all__ = ["UltraVBertCollator", "UltraVBertProcessor"]
