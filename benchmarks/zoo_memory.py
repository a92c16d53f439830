"""Checks the bytes that convcalc gives for public models against those measured in real torch.

make zoo ARGS='memory.*'      as a part of the zoo
python benchmarks/zoo_memory.py [NAME ...]    prints the table of docs/memory.md
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import measured_memory as measured
import timm
import torch
import torchvision
import transformers
import zoo_small
from monai.networks import nets
from segmentation_models_pytorch import create_model as segmenter
from torch import Tensor, nn

import convcalc

TOLERANCES = {"weight_bytes": 0.0, "peak_bytes": 0.10, "saved_bytes": 0.05}
_VOCABULARY = 256


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    input: tuple[int, ...]
    ids: bool = False
    dtype: str = "float32"


class Tagger(nn.Module):
    def __init__(self, recurrence: type[nn.RNNBase], **settings: Any) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, 64)
        self.recurrence = recurrence(64, 96, 2, batch_first=True, dropout=0.1, **settings)
        self.head = nn.Linear(96 * (1 + self.recurrence.bidirectional), 20)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.recurrence(self.embedding(ids))[0]).log_softmax(-1)


def _transformer(kind: str, attention: str = "sdpa", **settings: Any) -> nn.Module:
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=_VOCABULARY, **sizes, **settings)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def _whisper_encoder() -> nn.Module:
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    sizes = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 256}
    config = transformers.WhisperConfig(max_source_positions=150, **sizes, **heads)
    return transformers.WhisperModel(config).encoder


def _vision(name: str, **settings: Any) -> Callable[[], nn.Module]:
    return partial(torchvision.models.get_model, name, **settings)


_IMAGES, _TOKENS = (2, 3, 64, 64), (2, 96)
_SMALL = {entry.name: entry.build for entry in zoo_small.entries()}
_VIT = {"patch_size": 8, "num_layers": 2, "num_heads": 4, "hidden_dim": 64, "mlp_dim": 256}
_SWIN = {"img_size": 112, "embed_dim": 24, "depths": (2, 2), "num_heads": (2, 4)}
_LLAMA = {"intermediate_size": 176, "num_key_value_heads": 2}
# Layer drop skips layers at random, and masking draws spans, so no two runs would be alike.
_WAV2VEC2 = {"conv_dim": [32] * 7, "intermediate_size": 256, "layerdrop": 0, "mask_time_prob": 0}
CASES = {
    "resnet50": Case(_vision("resnet50"), _IMAGES),
    "vgg11_bn": Case(lambda: _vision("vgg11_bn", init_weights=False)().features, _IMAGES),
    "densenet121": Case(_vision("densenet121"), _IMAGES),
    "mobilenet_v3_small": Case(_vision("mobilenet_v3_small"), _IMAGES),
    "efficientnet_b0": Case(_vision("efficientnet_b0"), _IMAGES),
    "shufflenet_v2_x0_5": Case(_vision("shufflenet_v2_x0_5"), _IMAGES),
    "convnext_atto": Case(partial(timm.create_model, "convnext_atto"), _IMAGES),
    "smp.Unet": Case(partial(segmenter, "Unet", "resnet18", None), _IMAGES),
    "monai.UNet": Case(
        partial(nets.UNet, 3, 1, 2, (4, 8, 16), (2, 2), num_res_units=2), (2, 1, 16, 16, 16)
    ),
    "monai.SegResNet": Case(_SMALL["monai.SegResNet"], (1, 1, 16, 16, 16)),
    "spandrel.ESRGAN": Case(_SMALL["spandrel.ESRGAN"], (1, 3, 32, 32)),
    "torchvision.ViT": Case(partial(torchvision.models.VisionTransformer, 64, **_VIT), _IMAGES),
    "timm.vit_tiny": Case(
        partial(timm.create_model, "vit_tiny_patch16_224", img_size=96, depth=2), (2, 3, 96, 96)
    ),
    "timm.swin_tiny": Case(
        partial(timm.create_model, "swin_tiny_patch4_window7_224", **_SWIN), (2, 3, 112, 112)
    ),
    "bert": Case(partial(_transformer, "bert", intermediate_size=256), _TOKENS, True),
    "gpt2": Case(partial(_transformer, "gpt2"), _TOKENS, True),
    "gpt2.eager": Case(partial(_transformer, "gpt2", "eager"), _TOKENS, True),
    "llama.bfloat16": Case(partial(_transformer, "llama", **_LLAMA), _TOKENS, True, "bfloat16"),
    "wav2vec2": Case(partial(_transformer, "wav2vec2", **_WAV2VEC2), (2, 8000)),
    "whisper.encoder": Case(_whisper_encoder, (2, 80, 300)),
    "encodec.encoder": Case(_SMALL["encodec.small.encoder"], (2, 1, 3200)),
    "dac.decoder": Case(_SMALL["dac.small.decoder"], (2, 16, 200)),
    "lstm.bidirectional": Case(partial(Tagger, nn.LSTM, bidirectional=True), _TOKENS, True),
    "gru": Case(partial(Tagger, nn.GRU), _TOKENS, True),
}


def compared(case: Case) -> dict[str, tuple[int, int, bool]]:
    """By key: convcalc's figure, the measured one, and whether the figure claims to be exact.

    The peak is that of eval mode, and what is saved is that of train mode.
    """
    torch.manual_seed(0)
    model, dtype = case.build(), getattr(torch, case.dtype)
    analyze = partial(convcalc.analyze, model, case.input, dtype=case.dtype)
    inference, training = analyze(), analyze(train=True)
    model = model.to(dtype)
    x = torch.randint(_VOCABULARY, case.input) if case.ids else torch.randn(case.input).to(dtype)
    peak, saved = measured.peak_bytes(model.eval(), [x]), measured.saved_bytes(model.train(), [x])
    return {
        "weight_bytes": (inference.weight_bytes, measured.weight_bytes(model), True),
        "peak_bytes": (inference.peak_bytes, peak, inference.peak_exact),
        "saved_bytes": (training.saved_bytes, saved, training.saved_exact),
    }


def check(case: Case) -> dict[str, str]:
    """For the zoo. A bound has to be as near as an exact figure."""
    found = compared(case)
    wrong = any(abs(ours / real - 1) > TOLERANCES[key] for key, (ours, real, _) in found.items())
    figures = ", ".join(f"{key} {ours / real - 1:+.1%}" for key, (ours, real, _) in found.items())
    return {"memory": f"{'FAILED:' if wrong else 'measured:'} {figures}"}


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    print("| Model | Input | Peak | Measured | Error | Saved | Measured | Error |")
    print(f"|---|---|{'--:|' * 6}")
    for name in names or CASES:
        cells = [name, "×".join(map(str, CASES[name].input))]
        for ours, real, exact in list(compared(CASES[name]).values())[1:]:
            cells += [f"{'' if exact else '≥'}{ours:,}", f"{real:,}", f"{ours / real - 1:+.1%}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
