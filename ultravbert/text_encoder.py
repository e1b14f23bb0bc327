"""The UltraBERT text stack, run on a stream of tokens with the padding removed."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_ultravbert import LOCAL, UltraVBertTextConfig
from .norms import RMSNorm
from .plain_kernels import Kernels, activate
from .token_layout import Attend, TokenGroup, TokenLayout

# On a CPU, this many tokens multiply at full speed and their activations stay in cache.
_CPU_GROUP_TOKENS = 1536


class Rotation(NamedTuple):
    """Split-half RoPE for a stream. Both tables are (tokens, 1, head_dim)."""

    cos: Tensor
    signed_sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, head_dim: int, theta: float, dtype: torch.dtype) -> "Rotation":
        exponents = torch.arange(0, head_dim, 2, device=positions.device, dtype=torch.float32) / head_dim
        angles = positions[:, None, None].float() * (1.0 / theta**exponents)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return cls(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))

    def apply(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, dims=-1), self.signed_sin).to(x.dtype)


class TextAttention(nn.Module):
    def __init__(self, config: UltraVBertTextConfig) -> None:
        super().__init__()
        assert config.head_dim and config.num_key_value_heads
        self.head_dim = config.head_dim
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_width, config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_width, config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_width, config.attention_bias)
        self.o_proj = nn.Linear(query_width, config.hidden_size, config.attention_bias)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, kernels: Kernels) -> Tensor:
        projections = kernels.linears((self.q_proj, self.k_proj, self.v_proj), x)
        q, k, v = (projection.view(x.shape[0], -1, self.head_dim) for projection in projections)
        return kernels.linear(self.o_proj, attend(rotation.apply(q), rotation.apply(k), v).flatten(1))


class TextMLP(nn.Module):
    def __init__(self, config: UltraVBertTextConfig) -> None:
        super().__init__()
        self.activation = config.hidden_act
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        gate, up = kernels.linears((self.gate_proj, self.up_proj), x)
        return kernels.linear(self.down_proj, activate(gate, self.activation) * up)


class TextLayer(GradientCheckpointingLayer):
    def __init__(self, config: UltraVBertTextConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = TextAttention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = TextMLP(config)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, kernels: Kernels) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, attend, kernels)
        return x + self.mlp(self.post_attention_layernorm(x), kernels)


class TextEncoder(nn.Module):
    def __init__(self, config: UltraVBertTextConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(TextLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, embeddings: Tensor, layout: TokenLayout, kernels: Kernels, hidden_states: list[Tensor] | None = None
    ) -> Tensor:
        """(batch, length, width) in and out. ``hidden_states``, if given, collects every layer's input."""
        stream = layout.pack(embeddings).to(kernels.dtype)
        groups = layout.groups(_CPU_GROUP_TOKENS if stream.is_cpu and hidden_states is None else None)
        inputs: list[Tensor] | None = None if hidden_states is None else []
        parts = stream.split([len(group.positions) for group in groups])
        states = torch.cat([self._encode(x, group, kernels, inputs) for x, group in zip(parts, groups, strict=True)])
        if hidden_states is not None:
            hidden_states += [layout.unpack(x.to(kernels.weight_dtype)) for x in inputs or []]
        return layout.unpack(states)

    def _encode(self, x: Tensor, group: TokenGroup, kernels: Kernels, inputs: list[Tensor] | None) -> Tensor:
        config = self.config
        assert config.layer_types and config.rope_parameters and config.head_dim
        dropout = config.attention_dropout if self.training else 0.0
        shared = {
            kind: (
                Rotation.at(group.positions, config.head_dim, config.rope_parameters[kind]["rope_theta"], x.dtype),
                group.attention(kernels, config.sliding_window if kind == LOCAL else None, dropout),
            )
            for kind in dict.fromkeys(config.layer_types)
        }
        for layer, kind in zip(self.layers, config.layer_types, strict=True):
            if inputs is not None:
                inputs.append(x)
            x = layer(x, *shared[kind], kernels)
        return self.norm(x).to(kernels.weight_dtype)
