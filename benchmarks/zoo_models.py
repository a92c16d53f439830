"""The public models of the zoo, built from their configurations with random weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# One model of each family.
TIMM_CONVOLUTIONAL = [
    "convmixer_1024_20_ks9_p14",
    "convnextv2_atto",
    "cspresnet50",
    "darknet17",
    "densenetblur121d",
    "dla34",
    "dpn68",
    "eca_resnet33ts",
    "efficientnetv2_rw_t",
    "ese_vovnet19b_dw",
    "fasternet_t0",
    "fbnetc_100",
    "gernet_s",
    "ghostnet_050",
    "hardcorenas_a",
    "hgnetv2_b0",
    "hrnet_w18_small",
    "inception_next_atto",
    "inception_resnet_v2",
    "inception_v4",
    "lcnet_050",
    "legacy_xception",
    "mixnet_s",
    "mobilenetv4_conv_small",
    "mobileone_s0",
    "nfnet_l0",
    "poolformer_s12",
    "repvgg_a0",
    "res2net50_26w_4s",
    "resnest14d",
    "resnetv2_50x1_bit",
    "rexnet_100",
    "selecsls42b",
    "skresnet18",
    "starnet_s050",
    "tresnet_m",
]
TIMM_OTHER = [
    "beit_base_patch16_224",
    "cait_xxs24_224",
    "coatnet_nano_rw_224",
    "convit_tiny",
    "deit_tiny_patch16_224",
    "edgenext_xx_small",
    "efficientformer_l1",
    "levit_128s",
    "mobilevit_xxs",
    "pit_ti_224",
    "pvt_v2_b0",
    "resmlp_12_224",
    "twins_svt_small",
    "xcit_nano_12_p16_224",
]
VIDEO = ("r3d_18", "mc3_18", "r2plus1d_18")
_ATTENDING = ("vit_", "swin_", "maxvit_")
# They end in a list of tokens, where the probe cannot tell rows from columns.
END_IN_TOKENS = ("vit_", "beit_", "deit_", "resmlp_", "twins_")
PUBLISHED = {"inception_v3": 1311, "wav2vec2.feature_extractor": 400}


class Entry(NamedTuple):
    name: str
    group: str
    build: Callable[[], nn.Module]
    convolutional: bool
    input: tuple[int, ...] | None = None  # None: timm's own for the model
    phases: int = 1  # outputs to probe: more than one where the model upsamples at its end
    time_first: bool = False  # its output is N×L×C
    tokens: bool = False  # its input is ids
    small: bool = False  # cheap enough to run once for each input position

    def example(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(1, 32, shape) if self.tokens else torch.randn(shape)


class QuickInit(TorchFunctionMode):
    """Fills each large weight from one block of noise, in place of drawing billions of numbers."""

    noise = torch.randn(65_537, generator=torch.Generator().manual_seed(0)).clamp(-1.9, 1.9)
    draws = ("uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if getattr(func, "__name__", "") not in self.draws or tensor.dim() < 2:
            return func(*args, **kwargs)
        return self._filled(tensor)

    def _filled(self, tensor: Tensor) -> Tensor:
        noise = self.noise / (2 * prod(tensor.shape[1:]) ** 0.5)
        for piece in tensor.detach().view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)])
        return tensor


def _wav2vec2() -> nn.Module:
    return transformers.Wav2Vec2Model(transformers.Wav2Vec2Config())


def _whisper() -> nn.Module:
    return transformers.WhisperModel(transformers.WhisperConfig()).encoder


def _encodec() -> nn.Module:
    return transformers.EncodecModel(transformers.EncodecConfig()).encoder


def entries() -> Iterator[Entry]:
    models = torchvision.models
    for name in models.list_models(models):
        side = 299 if name == "inception_v3" else 224
        options = {"init_weights": True} if name in ("inception_v3", "googlenet") else {}
        build = partial(models.get_model, name, **options)
        convolutional = not name.startswith(_ATTENDING)
        yield Entry(name, "torchvision classification", build, convolutional, (1, 3, side, side))
    for name in models.list_models(models.segmentation):
        build = partial(models.get_model, name, weights_backbone=None, aux_loss=False)
        phases = 16 if "mobilenet" in name else 8
        yield Entry(name, "torchvision segmentation", build, True, (1, 3, 224, 224), phases)
    for name in VIDEO:
        build = partial(models.get_model, name)
        yield Entry(name, "torchvision 3-D ResNets", build, True, (1, 3, 16, 112, 112))
    for name in (*TIMM_CONVOLUTIONAL, *TIMM_OTHER):
        yield Entry(name, "timm", partial(timm.create_model, name), name in TIMM_CONVOLUTIONAL)
    yield Entry("wav2vec2", "transformers", _wav2vec2, False, (1, 16000), time_first=True)
    features = "wav2vec2.feature_extractor"
    yield Entry(features, "transformers", lambda: _wav2vec2().feature_extractor, True, (1, 16000))
    yield Entry("whisper.encoder", "transformers", _whisper, False, (1, 80, 3000), time_first=True)
    yield Entry("encodec.encoder", "transformers", _encodec, True, (1, 1, 24000))
