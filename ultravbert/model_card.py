"""The model card written beside saved weights."""

from pathlib import Path
from typing import Any

from .remote_code import MODEL_AUTO_MAP

# transformers puts an empty form with this sentence in any repo that it pushes to.
_BLANK_FORM = "This model card has been automatically generated."

_CARD = """\
---
library_name: transformers
language: en
tags:
- ultravbert
- document-understanding
- vision-language
---

# {title}

{about}

| Part | Configuration |
| --- | --- |
| Class | `{model_class}`, {parameters:,} parameters |
| Vision tower | SigLIP, {vision.num_hidden_layers} layers, width {vision.hidden_size}, {vision.image_size} px tiles |
| Connector | pixel shuffle to {tokens_per_tile} tokens a tile, linear, RMSNorm |
| Text stack | bidirectional, {text.num_hidden_layers} layers, width {text.hidden_size} |

## Use

Needs `torch`, `pillow` and `transformers>=5.20`. The code is in this repository.

```python
import torch
from transformers import {auto_class}, AutoProcessor

repo = "{repo}"
processor = AutoProcessor.from_pretrained(repo, trust_remote_code=True)
model = {auto_class}.from_pretrained(repo, trust_remote_code=True)

inputs = processor(text="<image>", images=["page.png"], return_tensors="pt")
with torch.no_grad():
    outputs = model(**inputs)
```

Without `trust_remote_code`, transformers 5.21 or later runs the same weights on its built-in classes.

## Licence

The code is MIT. UltraBERT, SigLIP2 and SmolVLM, from which UltraVBERT weights derive, are Apache-2.0
(`LICENSE-APACHE`).
"""
_ABOUT = "An UltraVBERT checkpoint: a vision-language encoder that gives a vector for every text and image token."


def model_card(model: Any, repo: str, about: str = _ABOUT) -> str:
    auto_classes = {path.rpartition(".")[2]: auto_class for auto_class, path in MODEL_AUTO_MAP.items()}
    model_class = type(model).__name__
    return _CARD.format(
        title=repo.rpartition("/")[2],
        repo=repo,
        about=about,
        model_class=model_class,
        auto_class=auto_classes.get(model_class, "AutoModel"),
        parameters=model.num_parameters(),
        vision=model.config.vision_config,
        text=model.config.text_config,
        tokens_per_tile=model.config.tokens_per_tile,
    )


def add_model_card(model: Any, folder: Path, repo: str) -> None:
    """Write ``README.md``, unless somebody has written one."""
    readme = folder / "README.md"
    if not readme.exists() or _BLANK_FORM.encode() in readme.read_bytes():
        readme.write_text(model_card(model, repo), encoding="utf-8")
