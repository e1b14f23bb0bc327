"""Any UltraVBERT checkpoint, rewritten as a complete repo on our code."""

import shutil
from pathlib import Path

from safetensors import safe_open

from ultravbert.modeling_ultravbert import (
    UltraVBertForMaskedLM,
    UltraVBertForSequenceClassification,
    UltraVBertForTokenClassification,
    UltraVBertModel,
    UltraVBertPreTrainedModel,
)
from ultravbert.processing_ultravbert import UltraVBertProcessor

from .folders import new_folder, read_config, reading_weights, weight_files
from .loading import find_checkpoint

# Written anew, or replaced by what is. The rest is the owner's: a card, licences, a retriever's modules.
_REWRITTEN = (
    *("*.py", "__pycache__", ".*", "config.json", "model*.safetensors*", "pytorch_model*"),
    *("*processor_config.json", "chat_template.*", "tokenizer*", "added_tokens.json", "special_tokens_map.json"),
    *("vocab.json", "merges.txt"),
)


def convert(source: str | Path, out: Path) -> None:
    """Rewrite ``source`` in ``out``, with every tensor unchanged. None of the source's code is run or kept."""
    with new_folder(out) as draft:
        folder = find_checkpoint(source)
        if draft.is_relative_to(folder.resolve()):
            raise ValueError(f"{out} is inside {source}; write the copy somewhere else.")
        processor = UltraVBertProcessor.from_pretrained(folder)
        with reading_weights(folder):
            model_class, dtype = _describe(folder)
            model = model_class.from_pretrained(folder, dtype=dtype)
        rewritten = shutil.ignore_patterns(*_REWRITTEN)
        shutil.copytree(
            folder,
            draft,
            ignore=lambda parent, names: rewritten(parent, names) if Path(parent) == folder else [],
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
        model.save_pretrained(draft)
        processor.save_pretrained(draft)


def _describe(folder: Path) -> tuple[type[UltraVBertPreTrainedModel], str]:
    """The class and the type that hold every tensor exactly. The tensors decide, since a config can be stale."""
    heads, dtypes = set(), set()
    for file in weight_files(folder):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                heads.add(name.partition(".")[0])
                dtypes.add(tensors.get_slice(name).get_dtype())
    dtype = "bfloat16" if dtypes == {"BF16"} else "float16" if dtypes == {"F16"} else "float32"
    if "classifier" in heads:
        per_token = any("TokenClassification" in name for name in read_config(folder).get("architectures") or [])
        return UltraVBertForTokenClassification if per_token else UltraVBertForSequenceClassification, dtype
    return UltraVBertForMaskedLM if heads & {"head", "lm_head"} else UltraVBertModel, dtype
