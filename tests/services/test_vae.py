import numpy as np
import torch
from diffusers.models.resnet import ResnetBlock2D
from PIL import Image

from baton.config.checkpoint import Checkpoint
from baton_services.models.hunyuan_image3.config import Config, VaeConfig
from baton_services.models.hunyuan_image3.vae import Conv, Decoder, Encoder, ResidualBlock
from baton_services.weights.build import BuildConfig
from baton_services.weights.loader import load_weights
from tests.support.cases import CASES_FOLDER, CHECKPOINT, assert_close, tensors_of
from tests.support.random_model import SMALL_VAE

CONFIG = VaeConfig(**SMALL_VAE, kernel_frames=1)


def test_the_encoder_matches_the_reference():
    checkpoint = Checkpoint(str(CHECKPOINT))
    encoder = Encoder(checkpoint.parse("config.json", Config).vae)
    load_weights(
        torch.nn.ModuleDict({"vae": torch.nn.ModuleDict({"encoder": encoder})}),
        checkpoint,
        BuildConfig("ar", False, torch.device("cpu"), torch.float32),
        "",
        is_spare=lambda name: not name.startswith("vae.encoder."),
    )
    picture = Image.open(CASES_FOLDER / "input-wide.png").convert("RGB").resize((320, 192), Image.Resampling.LANCZOS)
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 127.5 - 1
    assert_close(encoder(pixels[None])[0], tensors_of("edit")["input_latents"])


@torch.inference_mode()
def test_a_convolution_by_time_slices_equals_torchs_3d_one():
    torch.manual_seed(0)
    conv = Conv(CONFIG.model_copy(update={"kernel_frames": 3}), 4, 6)
    for frames in (1, 2, 4):
        x = torch.randn(2, 4, frames, 5, 7)
        assert_close(conv(x.squeeze(2)), torch.nn.Conv3d.forward(conv, x).squeeze(2))


@torch.inference_mode()
def test_shift_factor_is_added_after_unscaling():
    torch.manual_seed(0)
    decoder, latents = Decoder(CONFIG), torch.randn(1, 32, 2, 3)
    expected = decoder(latents / 0.5 + 0.3)
    decoder.config = CONFIG.model_copy(update={"scaling_factor": 0.5, "shift_factor": 0.3})
    assert_close(decoder(latents), expected)


@torch.inference_mode()
def test_a_block_with_nin_shortcut_equals_diffusers():
    torch.manual_seed(0)
    block, x = ResidualBlock(CONFIG, 64, 32), torch.randn(1, 64, 4, 4)
    reference = ResnetBlock2D(in_channels=64, out_channels=32, temb_channels=None)
    weights = block.state_dict().items()
    reference.load_state_dict(
        {name.replace("nin_", "conv_"): w.squeeze(2) if w.ndim == 5 else w for name, w in weights}
    )
    assert_close(block(x), reference(x, None))


@torch.inference_mode()
def test_levels_change_width_in_their_blocks_when_resampling_does_not():
    decoder = Decoder(CONFIG.model_copy(update={"upsample_match_channel": False}))
    assert decoder.state_dict()["up.1.block.0.nin_shortcut.weight"].shape == (32, 64, 1, 1, 1)
    assert decoder(torch.zeros(1, 32, 2, 3)).shape == (1, 3, 32, 48)
