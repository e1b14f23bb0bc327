"""What makes a saved folder self-contained: the code, the ``auto_map`` that points at it, and the licences."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import has_file

from .licenses import LICENSE_FILES

if TYPE_CHECKING:
    # transformers fetches a class's files by following lines like these. Naming every entry point here brings the
    # whole code along with any one class, so that class can save it again.
    from .modeling_ultravbert import UltraVBertModel  # noqa: F401
    from .pipelines import PagePipeline  # noqa: F401
    from .processing_ultravbert import UltraVBertProcessor  # noqa: F401

PROCESSOR_AUTO_MAP = {
    "AutoProcessor": "processing_ultravbert.UltraVBertProcessor",
    "AutoImageProcessor": "image_processing_ultravbert.UltraVBertImageProcessor",
}
MODEL_AUTO_MAP = {
    "AutoConfig": "configuration_ultravbert.UltraVBertConfig",
    "AutoModel": "modeling_ultravbert.UltraVBertModel",
    "AutoModelForMaskedLM": "modeling_ultravbert.UltraVBertForMaskedLM",
    "AutoModelForSequenceClassification": "modeling_ultravbert.UltraVBertForSequenceClassification",
    "AutoModelForTokenClassification": "modeling_ultravbert.UltraVBertForTokenClassification",
    **PROCESSOR_AUTO_MAP,
}
CUSTOM_PIPELINES = {
    task: {"impl": f"pipelines.{pipeline}", "pt": [auto_class]}
    for task, pipeline, auto_class in [
        ("page-fill-mask", "PageFillMaskPipeline", "AutoModelForMaskedLM"),
        ("page-feature-extraction", "PageFeatureExtractionPipeline", "AutoModel"),
        ("page-classification", "PageClassificationPipeline", "AutoModelForSequenceClassification"),
        ("page-token-classification", "PageTokenClassificationPipeline", "AutoModelForTokenClassification"),
    ]
}
# The class that transformers builds without trust_remote_code. Under any other name AutoProcessor fails there.
BUILT_IN_PROCESSOR = "Idefics3Processor"


def code_files() -> list[Path]:
    return sorted({Path(__file__), *map(Path, get_relative_import_files(__file__))})


class SavesRemoteCode:
    """Mixin: saving or pushing the object also writes the whole code and the licences."""

    def point_at_remote_code(self) -> None:
        """Set whatever the saved JSON needs to find the code."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        for source in code_files():
            (folder / source.name).write_bytes(source.read_bytes())
        for name, text in LICENSE_FILES.items():
            if not (folder / name).exists():
                (folder / name).write_text(text, encoding="utf-8")
        self.point_at_remote_code()
        return super().save_pretrained(str(folder), *args, **kwargs)  # type: ignore[misc]

    def _upload_modified_files(
        self, working_dir: str, repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
    ) -> Any:
        # transformers uploads the files that are newer than these stamps: all our code, and no licence over the
        # owner's own.
        stamps = files_timestamps | {source.name: -math.inf for source in code_files()}
        for name in LICENSE_FILES:
            stamps[name] = math.inf if has_file(repo_id, name, token=kwargs.get("token")) else -math.inf
        return super()._upload_modified_files(working_dir, repo_id, stamps, **kwargs)  # type: ignore[misc]
