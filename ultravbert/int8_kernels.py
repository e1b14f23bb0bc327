"""The tower's linear layers in 8 bits, for x86 CPUs. Only on request, since it is not exact."""

import math
import random
import string
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from .cpu_kernels import CpuKernels, fuse, needs_gradient, parameters_if_plain, stack
from .onednn import linear_int8, pack_int8
from .plain_kernels import activate
from .vision_encoder import VisionEncoder
from .weight_cache import derived

# How much of a channel's size moves from the input into the weights. Best on SmolVLM's tower and real pages.
_MIGRATION = 0.3
# Tokens that pass through the MLP together, so that its wide activations are quantised while still in cache.
_MLP_TOKENS = 256


class Int8Linear:
    """One or more layers on the same input, with int8 weights and one scale an output."""

    def __init__(self, layers: tuple[nn.Module, ...], sample: Tensor) -> None:
        weight, bias, self.widths = fuse(layers, torch.float32)
        sample = sample.flatten(0, -2).float()
        # A few input channels are far larger than the rest. Centring them and moving part of their size into the
        # weights leaves the product as it is, and both factors easier to round.
        centre = sample.mean(dim=0)
        spread = (sample - centre).abs().amax(dim=0)
        spread = spread.clamp(min=0.1 * float(spread.median()) + 1e-6)
        smoothing = spread**_MIGRATION / weight.square().mean(dim=0).sqrt().clamp(min=1e-6) ** (1 - _MIGRATION)
        self.gain, self.offset = 1 / smoothing, -centre / smoothing
        self.bias = weight @ centre + (0 if bias is None else bias)
        weight = weight * smoothing

        # Without VNNI, neighbouring products are added in 16 bits, which hold 255 * 128. So neighbours share that
        # range; 127 leaves room for their rounding.
        reach = torch.maximum(weight.abs().amax(dim=1), (weight[:, ::2] + weight[:, 1::2]).abs().amax(dim=1))
        self.scales = reach.clamp(min=1e-12) / 127
        rounded = (weight / self.scales[:, None]).round()
        self.weight = pack_int8(rounded.to(torch.int8))
        self.row_sums = rounded.sum(dim=1) * self.scales
        # The MLP's wide activations differ greatly from token to token. All other inputs are of one size.
        self.per_token = weight.shape[1] > weight.shape[0]

    def __call__(self, x: Tensor, activation: str | None) -> Tensor:
        """(tiles, tokens, inputs) to (tiles, tokens, outputs)."""
        smooth = torch.addcmul(self.offset, x, self.gain)
        if self.per_token:
            y = self._scaled_by_token(smooth)
            return (y if activation is None else activate(y, activation)).to(x.dtype)
        return stack([self._scaled_as_one(tile, x.dtype, activation) for tile in smooth])

    def _scaled_as_one(self, x: Tensor, dtype: torch.dtype, activation: str | None) -> Tensor:
        """With one scale, oneDNN can apply it, the bias and the activation inside the product."""
        low, high = min(float(x.amin()), 0.0), max(float(x.amax()), 0.0)
        # One level is spare, for the rounding of the zero point.
        step = max(high - low, 1e-12) / 254
        zero = math.ceil(-low / step)
        # The cast truncates, so the half makes it round.
        levels = torch.add(torch.tensor(zero + 0.499), x, alpha=1 / step, out=x).to(torch.uint8)
        return linear_int8(levels, step, zero, self.weight, self.scales, self.bias, dtype, activation)

    def _scaled_by_token(self, x: Tensor) -> Tensor:
        low = x.amin(dim=-1, keepdim=True)
        step = (x.amax(dim=-1, keepdim=True) - low).clamp_(min=1e-12) / 255
        levels = torch.addcmul(0.5 - low / step, x, 1 / step, out=x).to(torch.uint8)
        y = linear_int8(levels, 1.0, 0, self.weight, self.scales, None, torch.float32)
        return torch.addcmul(self.bias, y, step, out=y).addcmul_(low, self.row_sums)


class Int8Kernels(CpuKernels):
    def __init__(self, weight_dtype: torch.dtype, dtype: torch.dtype, tower: VisionEncoder) -> None:
        super().__init__(weight_dtype, dtype)
        sources = [tensor for layer in tower.modules() for tensor in parameters_if_plain((layer,)) or []]

        def calibrate() -> dict[int, Int8Linear]:
            calibration = _Calibration(weight_dtype, dtype)
            tower.forward(_calibration_tiles(tower.tile_side), calibration)
            return calibration.quantized

        self._quantized = derived(tower, "int8", sources, calibrate)

    def _products(self, layers: tuple[nn.Module, ...], x: Tensor, activation: str | None) -> tuple[Tensor, ...] | None:
        quantized, tensors = self._quantized.get(id(layers[0])), parameters_if_plain(layers)
        if quantized is None or tensors is None or needs_gradient(x, *tensors):
            return super()._products(layers, x, activation)
        return quantized(x, activation).split_with_sizes(quantized.widths, dim=-1)

    def feed_forward(self, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return torch.cat([block(tokens) for tokens in x.split(_MLP_TOKENS, dim=1)], dim=1)


class _Calibration(CpuKernels):
    """Computes exactly, and quantises each layer for the input that it sees."""

    def __init__(self, weight_dtype: torch.dtype, dtype: torch.dtype) -> None:
        super().__init__(weight_dtype, dtype)
        self.quantized: dict[int, Int8Linear] = {}

    def _products(self, layers: tuple[nn.Module, ...], x: Tensor, activation: str | None) -> None:
        if parameters_if_plain(layers) is not None:
            with torch.autocast("cpu", enabled=False):
                self.quantized[id(layers[0])] = Int8Linear(layers, x)


def _calibration_tiles(side: int) -> Tensor:
    """A tile of text, and one of figures and colour. Drawn and not taken from the input, so no page affects another."""
    rng = random.Random(0)
    text, figures = Image.new("RGB", (512, 512), "white"), Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(figures)
    for _ in range(12):
        left, top = rng.randrange(400), rng.randrange(400)
        box = (left, top, left + rng.randrange(20, 200), top + rng.randrange(20, 200))
        colour = (rng.randrange(256), rng.randrange(256), rng.randrange(256))
        rng.choice([pen.rectangle, pen.ellipse])(box, rng.choice([colour, None]), "black")
    for tile, sizes in [(text, [30, 24, 24, 24, 20, 20, 20, 16, 16, 12, 12, 8, 8, 8]), (figures, [20, 14, 7, 7])]:
        top = 20
        for size in sizes:
            alphabets = rng.choices([string.ascii_lowercase, string.ascii_letters, string.digits], [6, 1, 1], k=20)
            line = " ".join("".join(rng.choices(alphabet, k=rng.randint(2, 8))) for alphabet in alphabets)
            ImageDraw.Draw(tile).text((40, top), line, "black", font_size=size)
            top += size * 3 // 2
    return torch.from_numpy(np.stack([np.asarray(tile.resize((side, side))) for tile in (text, figures)]))
