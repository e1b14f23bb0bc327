"""Retriever checkpoints: sentence-transformers repos, here always run on our encoder."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import torch
from sentence_transformers import MultiVectorEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import Pooling

from ultravbert.configuration_ultravbert import UltraVBertConfig
from ultravbert.modeling_ultravbert import UltraVBertModel
from ultravbert.processing_ultravbert import UltraVBertProcessor

from .folders import new_folder, reading_weights

type Kind = Literal["col", "bi"]
type Pipeline = Any
"""A ``MultiVectorEncoder`` or a ``SentenceTransformer``."""

# sentence-transformers passes ``task``, and sends a prompt as a system message.
_TEMPLATE = """\
{%- for message in messages -%}
    {%- set parts = [{'type': 'text', 'text': message['content']}] if message['content'] is string
        else message['content'] -%}
    {%- set images = parts | selectattr('type', 'equalto', 'image') | list -%}
    {%- set text = parts | selectattr('type', 'equalto', 'text') | map(attribute='text') | join -%}
    {%- if images -%}
        {{- 'User:' + '<image>' * images | length + (text or 'Describe the image.') -}}
        {{- '<end_of_utterance>\\nAssistant:' -}}
    {%- else -%}
        {{- text + ('<end_of_utterance>' * QUERY_PADDING if loop.last and task != 'document' else '') -}}
    {%- endif -%}
{%- endfor -%}
"""
_CARD = """\
---
library_name: sentence-transformers
pipeline_tag: visual-document-retrieval
language: en
tags:
- ultravbert
- sentence-transformers
---

# {title}

{about}

```python
from PIL import Image
from sentence_transformers import {pipeline}

model = {pipeline}("{repo}", trust_remote_code=True)
queries = model.encode_query(["revenue by year"])
pages = model.encode_document([Image.open("page.png")])
print(model.similarity(queries, pages))
```

It gives {vectors} of up to {width} dimensions, and also loads without `trust_remote_code` on transformers 5.21 or
later. The code is MIT. UltraBERT, SigLIP2 and SmolVLM, from which UltraVBERT weights derive, are Apache-2.0.
"""
_PATCHING = threading.Lock()


@contextmanager
def _on_our_classes() -> Iterator[None]:
    """The library builds its backbone through the Auto classes alone, which give the repo's code or the built-in port.

    A subclass of its module would be recorded in every repo that we save, and so tie those to this package.
    """
    with (
        _PATCHING,
        patch.multiple(transformer, AutoConfig=UltraVBertConfig, AutoProcessor=UltraVBertProcessor),
        patch.dict(transformer.TRANSFORMER_TASK_TO_AUTO_MODEL, {"feature-extraction": UltraVBertModel}),
    ):
        yield


def retriever_kind(folder: Path) -> Kind | None:
    """``None`` for a base checkpoint."""
    if not (folder / "modules.json").is_file():
        return None
    modules = json.loads((folder / "modules.json").read_bytes())
    return "bi" if any(module["type"].endswith(".Pooling") for module in modules) else "col"


def kind_of(pipeline: Pipeline) -> Kind:
    return "col" if isinstance(pipeline, MultiVectorEncoder) else "bi"


def open_pipeline(folder: Path, kind: Kind, model_options: dict[str, Any]) -> Pipeline:
    """The retriever in ``folder``, on the host. If that is not of this ``kind``, a new head on its encoder."""
    pipeline_class = MultiVectorEncoder if kind == "col" else SentenceTransformer
    with _on_our_classes(), reading_weights(folder):
        if retriever_kind(folder) == kind:
            pipeline = pipeline_class(str(folder), device="cpu", local_files_only=True, model_kwargs=model_options)
        else:
            backbone = transformer.Transformer(str(folder), model_kwargs=model_options)
            modules = [backbone, *_new_head(kind, backbone.get_embedding_dimension())]
            pipeline = pipeline_class(modules=modules, device="cpu", local_files_only=True)
    if retriever_kind(folder) is None or "task" not in pipeline[0].processor.chat_template:
        set_prompts(pipeline)
    # A repo that lists no modalities is taken by the library for a text model.
    message = {"method": "forward", "method_output_name": "last_hidden_state", "format": "structured"}
    pipeline[0].modality_config = {"image": message, "message": message} | pipeline[0].modality_config
    return pipeline.eval()


def set_prompts(pipeline: Pipeline, query_padding: int = 10) -> None:
    """The released retrievers' prompts, in which ``query_padding`` tokens follow a query."""
    pipeline[0].processor.chat_template = _TEMPLATE.replace("QUERY_PADDING", str(query_padding))


def _new_head(kind: Kind, width: int) -> list[torch.nn.Module]:
    vectors = "sentence_embedding" if kind == "bi" else "token_embeddings"
    # The identity keeps what the encoder already knows about which tokens are alike.
    start = {"init_weight": torch.eye(width), "init_bias": torch.zeros(width)}
    projection = Dense(width, width, activation_function=None, module_input_name=vectors, **start)
    middle = [Pooling(width, "mean"), projection] if kind == "bi" else [projection, MultiVectorMask()]
    return [*middle, Normalize(module_input_name=vectors)]


def projection_of(pipeline: Pipeline) -> torch.nn.Linear:
    """The one linear layer of a head like those that are made here."""
    match [module for module in pipeline if isinstance(module, Dense)]:
        case [Dense(activation_function=torch.nn.Identity(), use_residual=False) as dense]:
            return dense.linear
    raise ValueError("This retriever's head is not one linear projection, so it cannot be whitened.")


def save_pipeline(pipeline: Pipeline, folder: Path, repo: str, about: str | None = None) -> None:
    """Write a new repo. Its card is ours, because the library's would quote training queries and pages."""
    is_col = kind_of(pipeline) == "col"
    card = _CARD.format(
        title=repo.rpartition("/")[2],
        repo=repo,
        about=about or f"{'Col' if is_col else 'Bi'}UltraVBERT: a retriever of document pages.",
        pipeline=type(pipeline).__name__,
        vectors="a vector for each token, each" if is_col else "one vector",
        width=pipeline.get_embedding_dimension(),
    )
    with new_folder(folder) as draft:
        (draft / "README.md").write_text(card, encoding="utf-8")
        pipeline.save(str(draft), create_model_card=False)
