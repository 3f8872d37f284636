"""The autoencoder between pixels and latents. Attribute names are the checkpoint's.

It is a video autoencoder. Activations are [batch, channels, frames, height, width], and drop the frame axis
while there is only one frame. A 3D convolution runs as a 2D one for each time slice of its kernel: that skips the
zero frames of the padding (two thirds of the work on one frame) and avoids torch's slow 3D kernel on the CPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.models.hunyuan_image3.config import VaeConfig


class Conv(nn.Conv3d):
    def __init__(self, config: VaeConfig, width_in: int, width_out: int, side: int = 3) -> None:
        depth = min(side, config.kernel_frames)
        super().__init__(width_in, width_out, (depth, side, side), padding=(depth // 2, side // 2, side // 2))

    def forward(self, x: Tensor) -> Tensor:
        middle = self.kernel_size[0] // 2
        out = self._each_frame(x, middle, self.bias)
        if x.ndim == 5 and middle:
            out[:, :, 1:] += self._each_frame(x[:, :, :-1], 0, None)
            out[:, :, :-1] += self._each_frame(x[:, :, 1:], 2, None)
        return out

    def _each_frame(self, x: Tensor, time_slice: int, bias: Tensor | None) -> Tensor:
        frames = x if x.ndim == 4 else x.transpose(1, 2).flatten(0, 1)
        out = F.conv2d(frames, self.weight[:, :, time_slice], bias, padding=self.kernel_size[1] // 2)
        return out if x.ndim == 4 else out.unflatten(0, (len(x), -1)).transpose(1, 2)


class Norm(nn.GroupNorm):
    def __init__(self, config: VaeConfig, width: int) -> None:
        super().__init__(config.norm_groups, width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return super().forward(x)
        # The CPU's channels-last kernel loses digits over this many positions.
        return super().forward(x.contiguous()).contiguous(memory_format=torch.channels_last_3d)


def _unfold(x: Tensor, frames: int) -> Tensor:
    """Moves channels, ordered (frames, 2, 2, c), out into time, height and width."""
    x = x if x.ndim == 5 else x.unsqueeze(2)
    batch, _, time, height, width = x.shape
    x = x.unflatten(1, (frames, 2, 2, -1)).permute(0, 5, 1, 6, 2, 7, 3, 4)  # channels last: fastest convolutions
    return x.reshape(batch, time * frames, height * 2, width * 2, -1).movedim(-1, 1).squeeze(2)


def _fold(x: Tensor, frames: int) -> Tensor:
    """The inverse of `_unfold`."""
    x = x if x.ndim == 5 else x.unsqueeze(2)
    x = x.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, frames))
    return x.permute(0, 2, 4, 6, 3, 5, 7, 1).flatten(4).movedim(-1, 1).squeeze(2)


def _widen(x: Tensor, width: int) -> Tensor:
    return x.movedim(1, -1).repeat_interleave(width // x.shape[1], dim=-1).movedim(-1, 1)


def _narrow(x: Tensor, width: int) -> Tensor:
    return x.movedim(1, -1).unflatten(-1, (width, -1)).mean(-1).movedim(-1, 1)


class ResidualBlock(nn.Module):
    def __init__(self, config: VaeConfig, width_in: int, width: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = Norm(config, width_in), Conv(config, width_in, width)
        self.norm2, self.conv2 = Norm(config, width), Conv(config, width, width)
        self.nin_shortcut = Conv(config, width_in, width, side=1) if width_in != width else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(h)))


class Attention(nn.Module):
    def __init__(self, config: VaeConfig, width: int) -> None:
        super().__init__()
        self.norm = Norm(config, width)
        self.q, self.k, self.v, self.proj_out = (Conv(config, width, width, side=1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        q, k, v = (conv(h).flatten(2).mT.unsqueeze(1).contiguous() for conv in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(q, k, v)  # [batch, 1, positions, channels]
        return x + self.proj_out(attended.squeeze(1).mT.reshape(x.shape))


class Middle(nn.Sequential):
    def __init__(self, config: VaeConfig, width: int) -> None:
        super().__init__()
        self.block_1 = ResidualBlock(config, width, width)
        self.attn_1 = Attention(config, width)
        self.block_2 = ResidualBlock(config, width, width)


class Upsample(nn.Module):
    def __init__(self, config: VaeConfig, width_in: int, width: int, frames: int) -> None:
        super().__init__()
        self.frames = frames
        self.conv = Conv(config, width_in, width * frames * 4)

    def forward(self, x: Tensor) -> Tensor:
        return _unfold(self.conv(x) + _widen(x, self.conv.out_channels), self.frames)


class Downsample(nn.Module):
    def __init__(self, config: VaeConfig, width_in: int, width: int, frames: int) -> None:
        super().__init__()
        self.frames = frames
        self.conv = Conv(config, width_in, width // (frames * 4))

    def forward(self, x: Tensor) -> Tensor:
        # Folding keeps a position's channels adjacent, so the average may come before it.
        return _fold(self.conv(x) + _narrow(x, self.conv.out_channels), self.frames)


def _level(config: VaeConfig, width_in: int, width: int, blocks: int) -> nn.Sequential:
    level = nn.Sequential()
    level.block = nn.Sequential(*(ResidualBlock(config, width if i else width_in, width) for i in range(blocks)))
    return level


class Decoder(nn.Module):
    keeps_float32 = True

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.block_out_channels[::-1]
        width = widths[0]
        self.conv_in = Conv(config, config.latent_channels, width)
        self.mid = Middle(config, width)
        self.up = nn.Sequential()
        for i, level_width in enumerate(widths):
            level = _level(config, width, level_width, config.layers_per_block + 1)
            width = level_width
            if 2**i < config.ffactor_spatial:
                width = widths[i + 1] if config.upsample_match_channel else width
                level.upsample = Upsample(config, level_width, width, 2 if 2**i < config.ffactor_temporal else 1)
            self.up.append(level)
        self.norm_out, self.conv_out = Norm(config, width), Conv(config, width, 3)

    def forward(self, latents: Tensor) -> Tensor:
        """Scaled latents [batch, C, h, w] to pixels [batch, 3, height, width], nominally in [-1, 1]."""
        z = latents / (self.config.scaling_factor or 1.0) + (self.config.shift_factor or 0.0)
        x = self.conv_in(z) + _widen(z, self.conv_in.out_channels)
        x = self.norm_out(self.up(self.mid(x)))
        if x.ndim == 4:
            return self.conv_out(F.silu(x))
        return self.conv_out(F.silu(x[:, :, -2:]))[:, :, -1]  # the picture is the last frame, which sees two


class Encoder(nn.Module):
    keeps_float32 = True

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.block_out_channels
        width = widths[0]
        self.conv_in = Conv(config, 3, width)
        self.down = nn.Sequential()
        for i, level_width in enumerate(widths):
            level = _level(config, width, level_width, config.layers_per_block)
            width = level_width
            if 2**i < config.ffactor_spatial:
                width = widths[i + 1] if config.downsample_match_channel else width
                frames = 2 if 2**i * config.ffactor_temporal >= config.ffactor_spatial else 1
                level.downsample = Downsample(config, level_width, width, frames)
            self.down.append(level)
        self.mid = Middle(config, width)
        self.norm_out, self.conv_out = Norm(config, width), Conv(config, width, 2 * config.latent_channels)

    def forward(self, pixels: Tensor) -> Tensor:
        """Pixels [batch, 3, height, width] in [-1, 1] to the scaled mean latents [batch, C, h, w]."""
        x = torch.stack([pixels] * self.config.ffactor_temporal, dim=2).squeeze(2)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        x = self.mid(self.down(self.conv_in(x)))
        moments = self.conv_out(F.silu(self.norm_out(x))) + _narrow(x, self.conv_out.out_channels)
        mean = moments[:, : self.config.latent_channels]
        return (mean - (self.config.shift_factor or 0.0)) * (self.config.scaling_factor or 1.0)
