"""Loading, initialising and saving: what every UltraVBERT model class shares."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .configuration_ultravbert import UltraVBertConfig
from .connector import IMAGE_TOKEN_GAIN
from .kernel_choice import check_int8
from .model_card import add_model_card
from .pooling_head import NAME_IN_MEMORY, PREFIX, StoredPoolingHead
from .remote_code import SavesRemoteCode
from .weight_cache import forget

# Other spellings on disk, as patterns, and our own. We save the released layout.
_KEY_MAPPING = {
    r"vision_model\.vision_model\.": "vision_model.",
    r"^projection_head\.": "head.",
    r"^lm_head\.": "head.decoder.",
    **{re.escape(on_disk): in_memory for on_disk, in_memory in NAME_IN_MEMORY.items()},
}
_TASK_HEAD = r"^(head|classifier)\."


class UltraVBertPreTrainedModel(SavesRemoteCode, PreTrainedModel):
    config_class = UltraVBertConfig
    base_model_prefix = "model"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _no_split_modules = ["PatchEmbeddings", "VisionLayer", "Connector", "TextLayer", "MaskedLMHead"]
    _keys_to_ignore_on_load_unexpected = [_TASK_HEAD]
    # attn_implementation is accepted and has no effect: each call takes the fastest exact route.
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, StoredPoolingHead):
            for parameter in module.parameters():
                init.zeros_(parameter)
        elif module is self.base_model.connector.norm:
            init.constant_(module.weight, IMAGE_TOKEN_GAIN * self.config.initializer_range)
        else:
            super()._init_weights(module)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *args: Any, precision: str | None = None, **kwargs: Any
    ) -> Any:
        """Load any UltraVBERT checkpoint onto this code, whatever code its repo carries.

        ``precision="int8"`` runs the tower's linear layers in 8 bits at inference. The weights stay as they are.
        """
        if precision not in (None, "int8"):
            raise ValueError(f"precision is 'int8' or None, not {precision!r}; choose a float type with dtype.")
        kwargs["key_mapping"] = _KEY_MAPPING | (kwargs.get("key_mapping") or {})
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        if precision == "int8":
            check_int8(model.device)
            model.base_model.precision = precision
        return loaded

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # After a move to a GPU, nothing else would ever free the copies made for the CPU.
        forget(self)
        return super()._apply(*args, **kwargs)

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        """Turn the loader's warning about the encoder's weights into an error."""
        super()._adjust_missing_and_unexpected_keys(loading_info)
        tower = self.base_model.vision_model
        if tower.head is not None:
            tower.head.requires_grad_(False)
            absent = {key for key in loading_info.missing_keys if PREFIX in key}
            if len(absent) == len(list(tower.head.parameters())):
                tower.head, self.config.vision_config.vision_use_head = None, False
                loading_info.missing_keys -= absent

        faults = {
            "missing": loading_info.missing_keys,
            "unused": loading_info.unexpected_keys,
            "of the wrong shape": [key for key, *_ in loading_info.mismatched_keys],
        }
        for fault, keys in faults.items():
            if keys := sorted(key for key in keys if _is_encoder_weight(key)):
                shown = ", ".join(keys[:3]) + (", ..." if len(keys) > 3 else "")
                raise ValueError(f"{self.config.name_or_path}: {len(keys)} encoder weights are {fault} ({shown}).")

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Write the weights in the released layout, with the config, the code, the licences and a model card."""
        state_dict = kwargs.pop("state_dict", None) or self.state_dict()
        on_disk = {flat: dotted for dotted, flat in NAME_IN_MEMORY.items()}
        kwargs["state_dict"] = {
            re.sub(f"{re.escape(PREFIX)}.*", lambda name: on_disk.get(name[0], name[0]), key): tensor
            for key, tensor in state_dict.items()
        }
        kwargs["save_original_format"] = False
        # Not the mixin's: the config writes the code when it is saved, and only in the main process.
        PreTrainedModel.save_pretrained(self, save_directory, is_main_process, *args, **kwargs)
        folder = Path(save_directory)
        if self.should_save_on_this_rank(is_main_process):
            add_model_card(self, folder, folder.resolve().name)

    def _upload_modified_files(
        self, working_dir: str, repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
    ) -> Any:
        add_model_card(self, Path(working_dir), repo_id)
        return super()._upload_modified_files(working_dir, repo_id, files_timestamps, **kwargs)


def _is_encoder_weight(key: str) -> bool:
    return re.search(r"(^|\.)(text_model|vision_model|connector)\.", key) is not None
