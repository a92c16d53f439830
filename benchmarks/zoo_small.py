"""The zoo's models that are built from small configurations, so that they are quick to measure."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import diffusers
import timm
import transformers
from monai.networks import nets
from segmentation_models_pytorch import create_model as segmenter
from spandrel.architectures import ESRGAN, HAT, Compact, Swin2SR, SwinIR
from torch import nn
from zoo_models import Entry

Named = Iterator[tuple[str, Callable[[], nn.Module], tuple[int, ...]]]

# The side of the input, and what is changed in the model's configuration.
TIMM = {
    "swin_tiny_patch4_window7_224": (112, {"img_size": 112, "embed_dim": 12, "depths": (2, 2)}),
    "swinv2_tiny_window8_256": (128, {"img_size": 128, "embed_dim": 12, "depths": (2, 2)}),
    "maxvit_pico_rw_256": (64, {"img_size": 64}),
    "coatnet_pico_rw_224": (64, {"img_size": 64}),
    "cait_xxs36_224": (64, {"img_size": 64, "depth": 2}),
    "beitv2_base_patch16_224": (64, {"img_size": 64, "embed_dim": 48, "depth": 2}),
    "eva02_tiny_patch14_224": (56, {"img_size": 56, "depth": 2}),
    "pvt_v2_b2_li": (64, {"depths": (1, 1, 1, 1)}),
    "twins_pcpvt_small": (64, {"depths": (1, 1, 1, 1)}),
    "levit_conv_128s": (64, {"img_size": 64, "depth": (1, 1, 1)}),
    "mobilevitv2_050": (64, {}),
    "davit_tiny": (64, {"depths": (1, 1, 1, 1)}),
}

_DECODER = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "use_cache": False,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
_HEADS = {"num_attention_heads": 4}
_GROUPED = {**_HEADS, "num_key_value_heads": 2, "head_dim": 8}
_BOTH = ("eager", "sdpa")
# The kinds of attention to try, and the model's own settings.
DECODERS = {
    "gpt2": (_BOTH, _HEADS),
    "opt": (_BOTH, {**_HEADS, "ffn_dim": 64, "word_embed_proj_dim": 32}),
    "gpt_neox": (_BOTH, _HEADS),
    "llama": (_BOTH, _GROUPED),
    "mistral": (_BOTH, {**_GROUPED, "sliding_window": 5}),
    "gemma2": (("eager",), {**_GROUPED, "sliding_window": 5}),
    "phi3": (_BOTH, {**_HEADS, "sliding_window": 5}),
    "qwen3": (_BOTH, _GROUPED),
    "bloom": (("eager",), _HEADS),
    "gptj": (("eager",), {**_HEADS, "rotary_dim": 4}),
    "gpt_neo": (("eager",), {**_HEADS, "attention_types": [[["local"], 2]], "window_size": 5}),
    "mamba": (("eager",), {"state_size": 4}),
    "mamba2": (
        ("eager",),
        {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
    ),
}

CODECS = {
    "encodec": {
        "num_filters": 4,
        "hidden_size": 8,
        "upsampling_ratios": [4, 2],
        "codebook_size": 16,
        "sampling_rate": 800,
        "target_bandwidths": [1.0],
    },
    "dac": {
        "encoder_hidden_size": 4,
        "decoder_hidden_size": 16,
        "downsampling_ratios": [2, 4],
        "n_codebooks": 2,
        "codebook_size": 16,
    },
    "mimi": {
        "num_filters": 4,
        "hidden_size": 16,
        "upsampling_ratios": [4, 2],
        "sampling_rate": 200,
        "codebook_size": 16,
        "codebook_dim": 8,
        "vector_quantization_hidden_dimension": 8,
        "num_quantizers": 2,
        "upsample_groups": 16,
        "sliding_window": 5,
        "num_hidden_layers": 2,
        "intermediate_size": 32,
        **_GROUPED,
    },
}


def _timm() -> Named:
    for name, (side, settings) in TIMM.items():
        yield name, partial(timm.create_model, name, **settings), (1, 3, side, side)
    halo = partial(timm.layers.halo_attn.HaloAttn, 16, num_heads=2, block_size=4, halo_size=2)
    yield "halonet.attention", lambda: nn.Sequential(halo(), halo()), (1, 16, 32, 32)


def _decoder(kind: str, attention: str) -> nn.Module:
    config = transformers.AutoConfig.for_model(kind, **_DECODER, **DECODERS[kind][1])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def _codec(kind: str, part: str = "") -> nn.Module:
    config = transformers.AutoConfig.for_model(kind, **CODECS[kind])
    return transformers.AutoModel.from_config(config).get_submodule(part)


def _codecs() -> Named:
    for kind, features in (("encodec", 8), ("dac", 16), ("mimi", 16)):
        yield f"{kind}.small", partial(_codec, kind), (1, 1, 320)
        yield f"{kind}.small.encoder", partial(_codec, kind, "encoder"), (1, 1, 320)
        yield f"{kind}.small.decoder", partial(_codec, kind, "decoder"), (1, features, 64)


def _monai() -> Named:
    volume, levels = (1, 1, 16, 16, 16), {"channels": (4, 8, 16), "strides": (2, 2)}
    yield "monai.UNet", partial(nets.UNet, 3, 1, 2, num_res_units=2, **levels), volume
    yield "monai.AttentionUnet", partial(nets.AttentionUnet, 3, 1, 2, **levels), volume
    yield "monai.SegResNet", partial(nets.SegResNet, blocks_down=(1, 1), blocks_up=(1,)), volume
    swin = partial(nets.SwinUNETR, 1, 2, feature_size=12, spatial_dims=2)
    yield "monai.SwinUNETR", swin, (1, 1, 64, 64)
    sizes = {"feature_size": 4, "hidden_size": 24, "mlp_dim": 24}
    yield "monai.UNETR", partial(nets.UNETR, 1, 2, 32, spatial_dims=2, **sizes), (1, 1, 32, 32)


def _segmenters() -> Named:
    for kind in ("FPN", "PSPNet", "DeepLabV3Plus", "MAnet"):
        yield f"smp.{kind}", partial(segmenter, kind, "resnet18", None), (1, 3, 64, 64)
    yield "smp.Segformer", partial(segmenter, "Segformer", "mit_b0", None), (1, 3, 64, 64)


def _upscalers() -> Named:
    image = (1, 3, 32, 32)
    windows = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4, "img_size": 32}
    for model in (SwinIR.SwinIR, Swin2SR.Swin2SR, HAT.HAT):
        build = partial(model, upscale=2, upsampler="pixelshuffle", **windows)
        if model is HAT.HAT:
            build = partial(build, squeeze_factor=4)
        yield f"spandrel.{model.__name__}", build, image
    yield (
        "spandrel.ESRGAN",
        partial(ESRGAN.ESRGAN, num_filters=8, num_blocks=1, scale=2),
        (1, 3, 40, 40),
    )
    yield "spandrel.Compact", partial(Compact.Compact, num_feat=8, num_conv=4), image


def _both_halves(**settings: object) -> nn.Module:
    """Its own forward rounds the latents to bytes, which has no float64 form."""
    model = diffusers.AutoencoderTiny(**settings)
    return nn.Sequential(model.encoder, model.decoder)


def _autoencoders() -> Named:
    image, video = (1, 3, 32, 32), (1, 3, 9, 16, 16)
    levels = {"block_out_channels": (8, 8), "layers_per_block": 1}
    grouped = {**levels, "norm_num_groups": 4}
    flat = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }
    tiny = {
        **dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (8, 8)),
        **dict.fromkeys(("num_encoder_blocks", "num_decoder_blocks"), (1, 1)),
    }
    cog = {
        "down_block_types": ("CogVideoXDownBlock3D",) * 4,
        "up_block_types": ("CogVideoXUpBlock3D",) * 4,
        "block_out_channels": (8,) * 4,
    }
    wan = {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    hunyuan = {"block_out_channels": (8,) * 4, "latent_channels": 4}
    for name, settings, shape in (
        ("AutoencoderKL", grouped | flat, image),
        ("VQModel", grouped | flat, image),
        ("AutoencoderKLCogVideoX", grouped | cog, video),
        ("AutoencoderKLWan", wan, video),
        ("AutoencoderKLHunyuanVideo", grouped | hunyuan, video),
    ):
        yield name, partial(getattr(diffusers, name), **settings), shape
    yield "AutoencoderTiny", partial(_both_halves, **tiny), (1, 3, 64, 64)


def entries() -> Iterator[Entry]:
    for kind, (attentions, _) in DECODERS.items():
        for attention in attentions:
            build = partial(_decoder, kind, attention)
            name, group = f"{kind}.{attention}", "transformers decoders"
            yield Entry(
                name, group, build, False, (1, 24), time_first=True, tokens=True, small=True
            )
    for kind in ("Unet", "UnetPlusPlus", "Linknet"):  # their fields are too wide to sweep
        build = partial(segmenter, kind, "resnet18", None)
        yield Entry(f"smp.{kind}", "segmentation_models_pytorch", build, True, (1, 3, 64, 64), 32)
    for group, models in (
        ("timm attention and hybrids", _timm),
        ("audio codecs", _codecs),
        ("MONAI", _monai),
        ("segmentation_models_pytorch", _segmenters),
        ("spandrel", _upscalers),
        ("diffusers autoencoders", _autoencoders),
    ):
        for name, build, shape in models():
            yield Entry(name, group, build, False, shape, small=True)
