"""Published figures, and worked cases of each kind of answer."""

from pathlib import Path

import pytest
import torch
from torch import nn

import convcalc
from convcalc.solver.nearest import nearest_sizes
from tests.solver.reading import computed, in_data, in_rule

LENET = "conv:6,k5 maxpool:2 conv:16,k5 maxpool:2"


def hint(source, **options):
    with pytest.raises(convcalc.ShapeError) as raised:
        convcalc.analyze(source, **options)
    return nearest_sizes(raised.value.report.network)


def test_the_atari_network_needs_36_with_no_size_given():
    solution = convcalc.solve(["conv2d:32,k8,s4 conv2d:64,k4,s2 conv2d:64,k3"])
    assert (solution.min_size, solution.max_size) == ([36, 36], [None, None])
    assert solution.fits is None and solution.below == solution.above == [None, None]


def test_the_unpadded_unet():
    assert convcalc.solve("specs/unet.yaml").min_size == [188, 188]
    solution = convcalc.solve("specs/unet.yaml", output="388x388")
    assert (solution.min_size, solution.max_size) == ([572, 572], [587, 587])
    assert computed(solution.formula[0], H=572) == 388


@pytest.mark.parametrize("bilinear", [False, True])
def test_the_padded_unet_takes_multiples_of_16(bilinear):
    options = {"size": (350, 525), "vars": {"bilinear": bilinear}}
    solution = convcalc.solve("specs/unet_padded.yaml", **options)
    assert solution.rule == ["multiples of 16, from 16"] * 2 and not solution.coupled
    assert (solution.fits, solution.below, solution.above) == (False, [336, 512], [352, 528])
    assert solution.formula == ["H", "W"]
    assert hint("specs/unet_padded.yaml", **options).endswith("336×512 and 352×528")
    assert convcalc.solve("specs/unet_padded.yaml", size=(320, 480)).fits


def test_wav2vec2():
    solution = convcalc.solve("specs/wav2vec2.yaml")
    assert (solution.formula, solution.min_size) == (["(L - 400) // 320 + 1"], [400])
    assert (solution.lossless_size, solution.lossless_padding) == ([16080], [80])
    assert (solution.halo, solution.global_from) == ([None], ["groupnorm1"])


def test_patchgan():
    assert computed(convcalc.solve("specs/patchgan.yaml").formula[1], W=256) == 30


def test_a_block_has_its_own_formula():
    solution = convcalc.solve("specs/resnet50.yaml", layer="layer4", output=7)
    assert solution.formula == ["(H + 31) // 32", "(W + 31) // 32"]
    assert (solution.min_size, solution.max_size) == ([193, 193], [224, 224])


def test_a_codec_says_what_padding_keeps_the_size():
    layers = ["conv:k4,s2,p1 conv:k8,s4,p2 convt:k8,s4,p2 convt:k4,s2,p1"]
    solution = convcalc.solve(layers, size=1001)
    assert (solution.ratio, solution.proportional) == ([1], ["multiples of 8, from 8"])
    assert (solution.proportional_size, solution.proportional_padding) == ([1008], [7])


def test_a_flatten_and_a_linear_couple_the_axes():
    solution = convcalc.solve([LENET, "flatten Linear(400, 10)"], input=("N", 1, 28, 28))
    assert solution.coupled and solution.coupled_at == "linear1"
    assert (solution.min_size, solution.max_size) == ([32, 32], [35, 35])
    assert solution.alternatives == [("16 to 19", "112 to 115"), ("112 to 115", "16 to 19")]
    wide = convcalc.solve([LENET, "flatten Linear(400, 10)"], input=("N", 1, 17, 100))
    assert wide.nearest == [17, 112]


def test_axes_that_must_be_equal_are_solved_for_equal_sides():
    layers = ["conv:k3,name=a", "transpose(2, 3)", {"type": "add", "from": ["a", -1]}]
    solution = convcalc.solve([*layers, "maxpool:4"], input=(1, 1, 20, 30))
    assert solution.coupled and solution.equal_sides and not solution.searched
    assert (solution.min_size, solution.below, solution.above) == ([6, 6], [20, 20], [30, 30])


def test_float_scales_round_as_torch_does():
    assert nn.Upsample(scale_factor=1.15)(torch.ones(1, 1, 100)).shape[-1] == 114
    solution = convcalc.solve(["upsample:1.15"], size=50, output=114)
    assert (solution.formula, solution.max_size) == (["int(L * 1.15)"], [100])


def test_float_scales_that_drift_apart_leave_a_largest_size():
    layers = ["upsample:1.15", "upsample:0.87", {"type": "cat", "from": ["input", -1]}]
    solution = convcalc.solve(layers, input=(1, 1, 100))
    working = [size for size in range(1, 50_000) if int(int(size * 1.15) * 0.87) == size]
    assert [size for size in range(1, 5000) if in_data(solution.sizes[0], size)] == working
    assert (solution.max_size, solution.searched) == ([working[-1]], None)


def test_where_no_rule_can_be_proven_the_range_searched_is_stated():
    layers = ["upsample:1.15", f"upsample:{1 / 1.15}", {"type": "cat", "from": ["input", -1]}]
    solution = convcalc.solve(layers, input=(1, 1, 2000))
    assert solution.searched == [1, 1024] and "tried" in solution.rule[0]
    assert solution.min_size == [
        min(n for n in range(1, 999) if int(int(n * 1.15) * (1 / 1.15)) == n)
    ]
    with pytest.raises(convcalc.SpecError, match="max_size is not known"):
        solution.get("max_size")


@pytest.mark.parametrize(
    ("layers", "least"),
    [
        (["conv:k3,d500000000"], 10**9 + 1),
        (["conv:k10,s10"] * 9, 10**9),
        (["maxpool:2"] * 30, 2**30),
        (["conv:k1,s2,tf_same conv:k2,s3,tf_same maxpool:2,ceil=true"] * 8, 1),
    ],
)
def test_large_sizes_are_proven_and_not_searched_for(layers, least):
    solution = convcalc.solve(layers, size=(100, 100))
    assert solution.min_size == [least] * 2 and solution.searched is None


@pytest.mark.parametrize(
    ("layers", "conflict"),
    [
        ("conv:k3,p9,padding_mode=reflect relu flatten Linear(20,2)", ["conv1", "linear1"]),
        ("conv:k3 upsample:2 flatten Linear(7,2)", ["linear1"]),
        ("slice(2,-9,-1) crop(1,0) reshape(-1,9)", ["reshape1"]),
        ("conv:4,k3 Conv1d(5,4,3)", ["conv2"]),
        ("conv:4,k3 embedding:10,4", ["embedding1"]),
    ],
)
def test_where_no_size_works_the_layers_are_named(layers, conflict):
    solution = convcalc.solve([layers], input=(1, 1, 100))
    assert not solution.solved and solution.conflict == conflict
    assert solution.min_size == [None] and solution.error.exit_status == 1
    assert hint([layers], input=(1, 1, 100)) is None


def test_an_input_too_short_to_show_its_layout():
    layers = ["transpose(1, 2)", "Conv1d(4, 4, 5)"]
    solution = convcalc.solve(layers, input=(2, 3, 4))
    assert (solution.layout, solution.above) == ("NLC", [5])
    assert hint(layers, input=(2, 3, 4)).endswith("is 5")


def test_a_flattened_output_is_wanted_without_its_batch():
    solution = convcalc.solve("specs/lenet5.yaml", layer="features", output=400)
    assert solution.coupled and solution.min_size == [32, 32]


def test_shared_weights_tie_a_size():
    first = {"type": "linear:4", "name": "first"}
    second = {"type": "linear:4", "shares": "first"}
    solution = convcalc.solve(["conv:k3", "flatten", first, second], input=(1, 1, 9))
    assert solution.rule == ["only 6"]


@pytest.mark.parametrize("spec", sorted(Path(__file__).parents[2].glob("specs/*.yaml")), ids=str)
def test_every_shipped_spec_is_proven(spec):
    solution, report = convcalc.solve(spec), convcalc.analyze(spec)
    assert solution.fits and solution.searched is None
    sizes = dict(zip(solution.axes, solution.size, strict=True), N="N")
    assert report.output == [computed(text, **sizes) for text in solution.output_formula]


@pytest.mark.parametrize(
    "layers",
    [
        "pixelunshuffle:2 pixelshuffle:2 channelshuffle:2",
        "unfold:k3,s2 transpose(1,2) gru:4,batch_first=true select(1)",
        "unfold:k2,s2 Fold((6,8),2,stride=2)",
        "conv:k2,s2 flatten(2) transpose(1,2) attention:heads=2,batch_first=true ln mean(1)",
        "glu(dim=3) softmax(2) lrn:3",
        "groupnorm:4 bn inorm",
        "LayerNorm((6,8))",
        "ReflectionPad2d(3) CircularPad2d((5,-2,0,0)) ReplicationPad2d(-2) ZeroPad2d(-1)",
        "center_crop:5 adaptivemaxpool:2 upsample:size=7,bicubic",
        "upsample:2,bilinear,align_corners=true upsample:0.5,area lppool:2,3",
        "unflatten(3,(2,-1)) permute(0,1,3,2,4) reshape(1,8,-1) unsqueeze(1)",
        "slice(2,1,-1,3) select(3,4) select(2,-2)",
        "conv:k3 flatten reshape(-1,12)",
        "mean(2,keepdim=true) expand(-1,-1,5,-1) squeeze(0)",
    ],
)
def test_the_rules_of_every_family_run_on_symbols(layers):
    def output(height, width):
        try:
            return convcalc.analyze([layers], (1, 4, height, width), layout="NCHW").output
        except convcalc.ShapeError:
            return None

    solution = convcalc.solve([layers], (1, 4, 6, 8), layout="NCHW")
    assert solution.solved and solution.searched is None and not solution.equal_sides
    for height, width in ((h, w) for h in range(1, 11) for w in range(1, 11)):
        boxes = [solution.rule, *solution.alternatives]
        assert bool(found := output(height, width)) == any(
            in_rule(a, height) and in_rule(b, width) for a, b in boxes
        )
        assert not found or found == [
            computed(f, H=height, W=width) for f in solution.output_formula
        ]


def test_sizes_that_fit_only_with_a_side_of_one_are_kept_out_of_the_way():
    # A side of 1 broadcasts in the sum, and the norm needs more than one position.
    layers = ["instancenorm:name=a conv:k3,s2,p1 upsample:2 add:from=a"]
    solution = convcalc.solve(layers, (1, 1, 8, 8))
    assert solution.min_size == [2, 2] and solution.alternatives
    assert "some sizes with a side of 1 work too" in str(solution)
