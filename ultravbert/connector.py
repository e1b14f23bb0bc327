"""The connector: a tile's patch states in, its image tokens out."""

import math

from torch import Tensor, nn

from .configuration_ultravbert import UltraVBertConfig
from .norms import RMSNorm
from .plain_kernels import Kernels

# A new connector's tokens have this many times the RMS of the word embeddings.
IMAGE_TOKEN_GAIN = 10.0


class Connector(nn.Module):
    def __init__(self, config: UltraVBertConfig) -> None:
        super().__init__()
        self.block = config.pixel_shuffle_factor
        text = config.text_config
        merged_width = config.vision_config.hidden_size * self.block**2
        self.modality_projection = nn.Linear(merged_width, text.hidden_size, bias=False)
        self.norm = RMSNorm(text.hidden_size, text.rms_norm_eps)

    def forward(self, patches: Tensor, kernels: Kernels) -> Tensor:
        """(tiles, patches, vision width) to (tiles, patches / block², text width)."""
        tiles, count, width = patches.shape
        side = math.isqrt(count) // self.block
        blocks = patches.reshape(tiles, side, self.block, side, self.block * width).transpose(2, 3)
        return self.norm(kernels.linear(self.modality_projection, blocks.reshape(tiles, side * side, -1)))
