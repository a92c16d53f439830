"""The torch models that the tools are compared on. Each function gives one with its input."""

from collections import OrderedDict

import torch
from torch import nn
from torchvision.models import resnet50, swin_t


def image(side):
    return torch.randn(1, 3, side, side)


def resnet(side):
    return resnet50().eval(), image(side)


def resnet_features():
    """Up to the last pool, which reads everything."""
    return nn.Sequential(*list(resnet50().children())[:-2]).eval(), image(224)


def swin(side):
    return swin_t().eval(), image(side)


def swin_stage():
    return swin_t().features[:2].eval(), image(224)


def gpt(tokens):
    """GPT-2's 12 layers of width 768, with the mask written out."""
    import transformers  # here, as it takes seconds that the other models should not pay

    config = transformers.GPT2Config(
        n_positions=tokens, use_cache=False, attn_implementation="eager"
    )
    return transformers.GPT2Model(config).eval(), torch.randint(1, 99, (1, tokens))


class UNet(nn.Module):
    def __init__(self, levels):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.ReLU())
        inner = UNet(levels - 1) if levels > 1 else nn.Conv2d(3, 3, 3, padding=1)
        upsample = nn.Upsample(scale_factor=2, mode="bilinear")
        self.below = nn.Sequential(nn.MaxPool2d(2), inner, upsample)
        self.up = nn.Conv2d(6, 3, 3, padding=1)

    def forward(self, x):
        skip = self.down(x)
        return self.up(torch.cat([skip, self.below(skip)], 1))


def unet():
    return UNet(levels=3).eval(), image(128)


def misfit():
    """The classifier gets 864 features."""
    layers = OrderedDict(
        conv=nn.Conv2d(3, 6, 5),
        pool=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        classifier=nn.Linear(400, 10),
    )
    return nn.Sequential(layers), image(28)
