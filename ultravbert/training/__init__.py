"""The model card's training recipe, and the fine-tuning of retrievers."""
