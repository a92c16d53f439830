"""The zoo's models that take or return several tensors, each called as it ships."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import diffusers
import timm
import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import detection, optical_flow
from zoo_checks import figures, same

import convcalc
from convcalc.report.report import Report

_UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
_LEVELS = ("0", "1", "2", "p6", "p7")


class Several(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    inputs: Mapping[str, tuple[int, ...]]
    integers: tuple[str, ...] = ()
    forward: Mapping[str, Any] = {}

    def check(self) -> dict[str, str]:
        """Only shapes go to convcalc, as from the command line."""
        model = self.build().eval()
        dtypes = {name: "long" if name in self.integers else None for name in self.inputs}
        given = {name: {"shape": self.inputs[name], "dtype": dtypes[name]} for name in dtypes}
        report = convcalc.analyze(model, given, forward=self.forward)
        tensors = {
            name: torch.ones(shape, dtype=torch.long) if dtypes[name] else torch.randn(shape)
            for name, shape in self.inputs.items()
        }
        # Torch does not count its fused attention kernel for the CPU.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as flops:
            returned = model(**tensors, **self.forward)
        ours = sorted(map(tuple, [*(row.output for row in report.outputs), *report.state.values()]))
        same("outputs", ours, sorted(tuple(tensor.shape) for tensor in _tensors(returned)))
        same("params", report.params, sum(weight.numel() for weight in model.parameters()))
        same("macs", (report.macs, report.macs_exact), (flops.get_total_flops() // 2, True))
        return {"shapes": "equal, and MACs", "figures": figures(report)}


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, transformers.EncoderDecoderCache):
        return _tensors([value.self_attention_cache, value.cross_attention_cache])
    if isinstance(value, transformers.Cache):
        return _tensors([(layer.keys, layer.values) for layer in value.layers])
    items = value.values() if isinstance(value, Mapping) else value
    return [tensor for item in items for tensor in _tensors(item)]


def _unet() -> nn.Module:
    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    return diffusers.UNet2DModel(down_block_types=down, up_block_types=up, **_UNET)


def _conditioned_unet() -> nn.Module:
    down, up = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
    return diffusers.UNet2DConditionModel(
        down_block_types=down, up_block_types=up, cross_attention_dim=24, **_UNET
    )


def _bert() -> nn.Module:
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.BertModel(transformers.BertConfig(intermediate_size=64, **sizes))


def _t5() -> nn.Module:
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=99, **sizes))


def _detector(name: str) -> Report:
    model = getattr(detection, name)(weights_backbone=None, min_size=256)
    report = convcalc.analyze(model, (1, 3, 256, 256))
    same("last output", report.outputs[-1].name, "outputs.selection")
    same("params", report.params, sum(weight.numel() for weight in model.parameters()))
    return report


def _retinanet() -> dict[str, str]:
    report = _detector("retinanet_resnet50_fpn")
    levels = report["backbone"].outputs
    same("levels", tuple(level.name.rpartition(".")[2] for level in levels), _LEVELS)
    same("P7", (levels[-1].rf, levels[-1].jump), ([683, 683], [128, 128]))
    return {"shapes": "equal up to the selection", "figures": figures(report)}


def _faster_rcnn() -> dict[str, str]:
    report = _detector("fasterrcnn_resnet50_fpn")
    levels = report["backbone"].outputs
    same("levels", [level.output[-1] for level in levels], [64, 32, 16, 8, 4])
    return {"shapes": "equal up to the selection", "figures": figures(report)}


_MODELS = [
    Several("UNet2DModel", _unet, {"sample": (1, 3, 32, 32)}, forward={"timestep": 10}),
    Several(
        "UNet2DConditionModel",
        _conditioned_unet,
        {"sample": (2, 4, 16, 16), "timestep": (2,), "encoder_hidden_states": (2, 7, 24)},
        ("timestep",),
    ),
    Several(
        "bert",
        _bert,
        {"input_ids": (2, 16), "attention_mask": (2, 16)},
        ("input_ids", "attention_mask"),
    ),
    Several(
        "t5",
        _t5,
        {"input_ids": (2, 12), "decoder_input_ids": (2, 5)},
        ("input_ids", "decoder_input_ids"),
    ),
    Several(
        "raft_small",
        optical_flow.raft_small,
        {"image1": (1, 3, 128, 128), "image2": (1, 3, 128, 128)},
        forward={"num_flow_updates": 3},
    ),
    Several(
        "resnet18.features_only",
        lambda: timm.create_model("resnet18", features_only=True),
        {"x": (1, 3, 224, 224)},
    ),
]
CHECKS: dict[str, Callable[[], dict[str, str]]] = {
    **{model.name: model.check for model in _MODELS},
    "retinanet_resnet50_fpn": _retinanet,
    "fasterrcnn_resnet50_fpn": _faster_rcnn,
}
