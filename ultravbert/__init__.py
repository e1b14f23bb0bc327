"""UltraVBERT: a vision-language encoder for documents."""

# Lazy, so that the command line starts without importing torch.
lazy from .checkpoints.starter import starter_checkpoint
lazy from .collator import UltraVBertCollator
lazy from .configuration_ultravbert import UltraVBertConfig, UltraVBertTextConfig, UltraVBertVisionConfig
lazy from .documents.pages import load_pages
lazy from .image_processing_ultravbert import UltraVBertImageProcessor
lazy from .modeling_ultravbert import (
    UltraVBertForMaskedLM,
    UltraVBertForSequenceClassification,
    UltraVBertForTokenClassification,
    UltraVBertModel,
    UltraVBertPreTrainedModel,
)
lazy from .processing_ultravbert import UltraVBertProcessor
lazy from .retrieval.retriever import Retriever
lazy from .search.index import Index
lazy from .training.finetuning import finetune
lazy from .training.recipe_files import load_recipe
lazy from .training.stages import train

__all__ = [
    "Index",
    "Retriever",
    "UltraVBertCollator",
    "UltraVBertConfig",
    "UltraVBertForMaskedLM",
    "UltraVBertForSequenceClassification",
    "UltraVBertForTokenClassification",
    "UltraVBertImageProcessor",
    "UltraVBertModel",
    "UltraVBertPreTrainedModel",
    "UltraVBertProcessor",
    "UltraVBertTextConfig",
    "UltraVBertVisionConfig",
    "finetune",
    "load_pages",
    "load_recipe",
    "starter_checkpoint",
    "train",
]
