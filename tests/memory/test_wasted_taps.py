"""The note on taps that only read padding, against the weights that get no gradient in torch."""

import random
import re

import torch
from torch import nn

import convcalc


def notes(source, shape=None, **options):
    found = convcalc.analyze(source, shape, **options).findings
    return [one for one in found if one.code == "wasted-taps"]


def test_it_counts_the_outer_taps_that_get_no_gradient_and_its_fix_changes_nothing():
    draw, noted, fixed = random.Random(0), 0, 0
    for _ in range(300):
        size, kernel, stride, dilation, padding = (draw.randint(1, top) for top in (4, 6, 3, 2, 5))
        if size + 2 * padding <= dilation * (kernel - 1):
            continue
        conv = nn.Conv1d(1, 1, kernel, stride, padding, dilation, bias=False)
        x = torch.rand(1, 1, size) + 1
        conv(x).sum().backward()
        live = conv.weight.grad.flatten().nonzero().flatten().tolist()
        found = notes([f"Conv1d(1,1,{kernel},{stride},{padding},{dilation})"], x.shape)
        if not found:
            # With a stride, a tap inside the reach of the others may skip the input too.
            assert stride > size or not live or (live[0], live[-1]) == (0, kernel - 1)
            continue
        noted += 1
        wasted = int(re.search(r"so (\d+) of", found[0].message)[1])
        assert wasted <= kernel - len(live)
        assert stride > size or wasted == kernel - len(live)
        if smaller := re.search(r"kernel_size=(\d+) with padding=(\d+)", found[0].fix):
            fixed += 1
            width, less = map(int, smaller.groups())
            weight = conv.weight.narrow(2, (padding - less) // dilation, width)
            torch.testing.assert_close(
                torch.conv1d(x, weight, None, stride, less, dilation), conv(x)
            )
    assert noted > fixed > 20


def test_resnet50_on_small_images(cli):
    result = cli("specs/resnet50.yaml", "--size", 32)
    assert result.returncode == 0
    named = re.findall(r"note: (\S+): .*\[wasted-taps\]", result.stderr)
    assert named == [f"layer4.{block}.conv2" for block in range(3)]
    assert not notes("specs/resnet50.yaml", size=64)


def test_padding_by_another_layer_counts_and_copies_of_the_input_do_not():
    assert notes(nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(1, 1, 3)), (1, 1, 1, 1))
    assert not notes(["Conv2d(1,1,3,padding=1,padding_mode='replicate')"], (1, 1, 1, 1))


def test_copies_of_padding_and_of_the_input_are_not_wasted():
    conv = nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect")
    model = nn.Sequential(nn.ZeroPad2d(1), conv)
    model(torch.ones(1, 1, 1, 1)).sum().backward()
    assert conv.weight.grad.all()
    assert not notes(model, (1, 1, 1, 1))


def test_shared_weights_may_matter_elsewhere():
    conv = nn.Conv2d(1, 1, 3, padding=1)
    assert not notes(nn.Sequential(conv, nn.AdaptiveAvgPool2d(1), conv), (1, 1, 8, 8))
