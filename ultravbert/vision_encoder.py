"""The SigLIP2 tower: a tile in, one state per patch out."""

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_ultravbert import UltraVBertVisionConfig
from .norms import LayerNorm
from .plain_kernels import Kernels
from .pooling_head import StoredPoolingHead


class PatchEmbeddings(nn.Module):
    def __init__(self, config: UltraVBertVisionConfig) -> None:
        super().__init__()
        patch = config.patch_size
        self.patch_embedding = nn.Conv2d(config.num_channels, config.hidden_size, patch, stride=patch)
        self.position_embedding = nn.Embedding((config.image_size // patch) ** 2, config.hidden_size)

    def forward(self, pixels: Tensor, kernels: Kernels) -> Tensor:
        patches = kernels.call(self.patch_embedding, pixels).flatten(2).transpose(1, 2).contiguous()
        return patches + self.position_embedding(torch.arange(patches.shape[1], device=patches.device))


class VisionAttention(nn.Module):
    def __init__(self, config: UltraVBertVisionConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.dropout = config.attention_dropout
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        projections = kernels.linears((self.q_proj, self.k_proj, self.v_proj), x)
        q, k, v = (projection.unflatten(-1, (self.heads, -1)) for projection in projections)
        mixed = kernels.attention(q, k, v, dropout=self.dropout if self.training else 0.0)
        return kernels.linear(self.out_proj, mixed.flatten(-2))


class VisionMLP(nn.Module):
    def __init__(self, config: UltraVBertVisionConfig) -> None:
        super().__init__()
        self.activation = config.hidden_act
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.linear(self.fc2, kernels.linear(self.fc1, x, self.activation))


class VisionLayer(GradientCheckpointingLayer):
    def __init__(self, config: UltraVBertVisionConfig) -> None:
        super().__init__()
        self.layer_norm1 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = VisionAttention(config)
        self.layer_norm2 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = VisionMLP(config)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x), kernels)
        return x + kernels.feed_forward(lambda x: self.mlp(self.layer_norm2(x), kernels), x)


class VisionLayers(nn.Module):
    def __init__(self, config: UltraVBertVisionConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(VisionLayer(config) for _ in range(config.num_hidden_layers))


class VisionEncoder(nn.Module):
    def __init__(self, config: UltraVBertVisionConfig) -> None:
        super().__init__()
        self.tile_side = config.image_size
        self.embeddings = PatchEmbeddings(config)
        self.encoder = VisionLayers(config)
        self.post_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.head = StoredPoolingHead(config) if config.vision_use_head else None

    def forward(self, tiles: Tensor, kernels: Kernels, hidden_states: list[Tensor] | None = None) -> Tensor:
        """uint8 (tiles, H, W, 3), or float (tiles, 3, H, W) in [-1, 1], to (tiles, patches, width).

        ``hidden_states``, if given, collects the embeddings and every layer's output.
        """
        if tiles.dtype == torch.uint8:
            tiles = tiles.permute(0, 3, 1, 2).float().sub_(127.5).div_(127.5)
        x = self.embeddings(tiles.to(kernels.dtype), kernels)
        for layer in self.encoder.layers:
            if hidden_states is not None:
                hidden_states.append(x)
            x = layer(x, kernels)
        if hidden_states is not None:
            hidden_states.append(x)
        return self.post_layernorm(x)
