"""Configuration. The defaults describe the released 293M model."""

from typing import Any

from transformers import PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .remote_code import CUSTOM_PIPELINES, MODEL_AUTO_MAP, SavesRemoteCode

LOCAL = "sliding_attention"
GLOBAL = "full_attention"
_ROPE_THETA = {LOCAL: 10_000.0, GLOBAL: 2_560_000.0}


class UltraVBertTextConfig(PreTrainedConfig):
    """The UltraBERT text stack: a bidirectional Llama whose local layers see ``sliding_window`` tokens each way."""

    model_type = "ultrabert"
    base_config_key = "text_config"

    vocab_size: int = 49_280
    hidden_size: int = 768
    intermediate_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 6
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 32_768
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float = 0.0
    sliding_window: int = 128
    layer_types: list[str] | None = None
    rope_parameters: dict[str, Any] | None = None
    prediction_head_size: int = 768
    pad_token_id: int | None = 0
    bos_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 0
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads

        # The released repos spell windows and RoPE bases per layer; we keep one of each per layer type.
        windows, thetas = kwargs.pop("attention_windows", None), kwargs.pop("rope_theta", None)
        if windows is not None:
            self.layer_types = self.layer_types or [LOCAL if window else GLOBAL for window in windows]
            if any(windows):
                self.sliding_window = _only_value("attention_windows", [window for window in windows if window])
        kinds = self.layer_types or [GLOBAL if layer % 3 == 2 else LOCAL for layer in range(self.num_hidden_layers)]
        if len(kinds) != self.num_hidden_layers or not set(kinds) <= {LOCAL, GLOBAL}:
            raise ValueError(f"layer_types needs {self.num_hidden_layers} entries, each {LOCAL!r} or {GLOBAL!r}.")
        self.layer_types = kinds
        self.rope_parameters = self.rope_parameters or _rope_parameters(kinds, thetas)
        for kind in set(kinds):
            if kind not in self.rope_parameters or self.rope_parameters[kind].get("rope_type", "default") != "default":
                raise ValueError(f"rope_parameters needs an entry {kind!r} whose rope_type is 'default'.")
        super().__post_init__(**kwargs)


def _rope_parameters(kinds: list[str], thetas: list[float] | float | None) -> dict[str, Any]:
    if not isinstance(thetas, list):
        thetas = [thetas or _ROPE_THETA[kind] for kind in kinds]
    layers = list(zip(kinds, thetas, strict=True))
    return {
        kind: {
            "rope_type": "default",
            "rope_theta": float(_only_value("rope_theta", [theta for other, theta in layers if other == kind])),
        }
        for kind in dict.fromkeys(kinds)
    }


def _only_value(field: str, values: list[Any]) -> Any:
    if len(set(values)) > 1:
        raise ValueError(f"Layers of one type must agree on {field}; got {sorted(set(values))}.")
    return values[0]


class UltraVBertVisionConfig(PreTrainedConfig):
    """The SigLIP2 tower. ``vision_use_head`` says whether the checkpoint carries its unused pooling head."""

    model_type = "siglip_vision_model"
    base_config_key = "vision_config"

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_channels: int = 3
    image_size: int = 512
    patch_size: int = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    attention_dropout: float = 0.0
    vision_use_head: bool = True


class UltraVBertConfig(SavesRemoteCode, PreTrainedConfig):
    """The whole model. ``text_config`` and ``vision_config`` may be given as dicts."""

    model_type = "ultravbert"
    sub_configs_defaults = {
        "text_config": SubConfigSpec(config_class=UltraVBertTextConfig),
        "vision_config": SubConfigSpec(config_class=UltraVBertVisionConfig),
    }

    text_config: Any = None
    vision_config: Any = None
    image_token_id: int = 49_191
    pixel_shuffle_factor: int = 4
    initializer_range: float = 0.02
    classifier_pooling: str = "cls"
    classifier_dropout: float = 0.0
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if not kwargs.get("connector_norm", True):
            raise ValueError("connector_norm is false, but UltraVBERT's connector always ends in an RMSNorm.")
        if self.classifier_pooling not in ("cls", "mean"):
            raise ValueError(f"classifier_pooling is 'cls' or 'mean', not {self.classifier_pooling!r}.")
        super().__post_init__(**kwargs)

    @property
    def tokens_per_tile(self) -> int:
        return (self.vision_config.image_size // self.vision_config.patch_size // self.pixel_shuffle_factor) ** 2

    def point_at_remote_code(self) -> None:
        self.auto_map = dict(MODEL_AUTO_MAP)
        self.custom_pipelines = dict(CUSTOM_PIPELINES)


__all__ = ["UltraVBertConfig", "UltraVBertTextConfig", "UltraVBertVisionConfig"]
