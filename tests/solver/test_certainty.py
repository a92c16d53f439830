"""`solve` says what it does not know, and gives no figure that real torch contradicts."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import convcalc
from convcalc.layers import BY_NAME
from convcalc.layers.declare import Fit, LayerType
from tests.solver import models
from tests.solver.test_tiling import tiles_agree


def noise(*shape):
    torch.manual_seed(0)
    return torch.randn(*shape, dtype=torch.float64)


def solve_model(cli, name, shape, *more):
    return cli("solve", "--model", f"tests.solver.models:{name}", "-i", shape, *more)


def is_refused(result, words):
    return (result.returncode, result.stdout) == (2, "") and words in result.stderr


def test_a_codec_streams_although_it_reads_ahead_within_a_chunk(cli):
    model, x = models.codec().double(), noise(1, 1, 64)
    assert tiles_agree(model, x, 1, 16, 8, 0) and not tiles_agree(model, x, 1, 16, 4, 0)
    result = solve_model(cli, "codec", "1,1,64", "--get", "history")
    assert (result.returncode, result.stdout) == (0, "8\n")


def test_a_causal_network_that_blanks_its_end_does_not_stream(cli):
    assert not tiles_agree(lambda x: F.pad(x[..., :-5], (0, 5)), noise(1, 1, 64), 1, 16, 16, 0)
    result = cli("solve", "-i", "1,1,64", "-l", "crop(0,5) pad(0,5)", "--get", "history")
    assert is_refused(result, "5 inputs past its end")


DRIFT = f"upsample:1.15 upsample:{1 / 1.15} cat:from=input"


@pytest.mark.parametrize(
    ("shape", "layers", "key", "words"),
    [
        ("1,1,64", "conv:k3,p1", "history", "1 input past its end"),
        ("1,1,64", "conv:k3,p1,padding_mode=circular", "history", "the other end"),
        ("1,1,64", "upsample:1.15", "lossless", "no pattern"),
        ("1,1,64", "upsample:1.15", "proportional_size", "no pattern"),
        ("1,2,64", "conv:k3 squeeze", "formula", "depends on the size"),
        ("1,2,64", "conv:k3 squeeze", "output_formula", "depends on the size"),
        ("1,1,60", DRIFT, "output_formula", "one by one"),
        ("1,1,60", DRIFT, "coupled", "one by one"),
        (None, "conv1d:k3", "fits", "no input size"),
        (None, "conv1d:k3", "below", "no input size"),
        ("2,3", "Linear(?,4)", "min_size", "could not be solved"),
    ],
)
def test_get_refuses_what_is_not_known(cli, shape, layers, key, words):
    result = cli("solve", *(["-i", shape] if shape else []), "-l", layers, "--get", key)
    assert is_refused(result, words), result


def test_get_prints_none_for_what_does_not_exist(cli):
    keys = [word for key in ("below", "max_size", "formula", "ratio") for word in ("--get", key)]
    result = cli("solve", "-i", "1,1,2", "-l", "conv:k3 mean(2)", *keys)
    assert (result.returncode, result.stdout.split()) == (0, ["none"] * 4)


def lenet(ceil_mode):
    pool = nn.AvgPool2d(2, ceil_mode=ceil_mode)
    first, second = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
    return nn.Sequential(first, pool, second, pool, nn.Flatten(), nn.Linear(400, 10))


@pytest.mark.parametrize(("ceil_mode", "largest"), [(False, 35), (True, 32)])
def test_a_printed_pool_that_hides_its_rounding_leaves_the_sizes_open(cli, ceil_mode, largest):
    model = lenet(ceil_mode)
    model(torch.ones(1, 1, largest, largest))
    with pytest.raises(RuntimeError):
        model(torch.ones(1, 1, largest + 1, largest + 1))
    arguments = "solve", "-", "-i", "1,1,32,32", "--get", "max_size"
    assert is_refused(cli(*arguments, stdin=str(model)), "add ceil_mode")
    completed = str(model).replace("padding=0", f"padding=0, ceil_mode={ceil_mode}")
    assert cli(*arguments, stdin=completed).stdout == f"{largest},{largest}\n"


def test_a_printed_upsample_by_a_whole_factor_takes_any_size(cli):
    model = nn.Sequential(nn.Upsample(scale_factor=2))
    assert model(torch.ones(1, 1, 7)).shape[-1] == 14
    result = cli("solve", "-", "-i", "1,1,8", "--get", "formula", stdin=str(model))
    assert (result.returncode, result.stdout) == (0, "2 * L\n")


def test_sizes_that_fold_a_free_batch_count(cli):
    assert torch.ones(3, 1, 8).reshape(-1, 4).shape == (6, 4)
    result = cli("solve", "-i", "N,1,4", "--layout", "NCL", "-l", "reshape(-1,4)")
    assert "multiples of 4" in result.stdout


def test_sizes_that_mix_the_samples_of_a_free_batch_are_said_to_be_left_out(cli):
    result = cli("solve", "-i", "N,1,1", "--layout", "NCL", "-l", "transpose(0,2) reshape(N,-1)")
    assert "only 1" in result.stdout and "need a number for the batch" in result.stdout


def test_no_size_is_called_the_largest_if_another_group_goes_further():
    assert torch.ones(1, 1, 2, 3)[..., :3, :3].reshape(-1, 3).shape == (2, 3)
    assert torch.ones(1, 1, 900, 900)[..., :3, :3].reshape(-1, 3).shape == (3, 3)
    solution = convcalc.solve(["slice(2,0,3) slice(3,0,3) reshape(-1,3)"], (1, 1, 2, 5))
    assert solution.coupled and solution.max_size == [None, None]


def test_a_value_that_misses_only_on_a_bound_is_not_said_to_fail(cli):
    layers = "conv:3,k? reshape(1,4,-1) conv:k3"
    result = cli("solve", "-i", "1,1,100", "--layout", "NCL", "-l", layers, "--expect", "rf>=5")
    assert is_refused(result, "cannot tell whether 1 works"), result


def test_a_model_that_crops_only_long_inputs_has_no_formula_and_no_halo(cli):
    model = models.crops_long_inputs()
    assert [model(torch.ones(1, 2, size)).shape[-1] for size in (64, 5000)] == [64, 4096]
    result = solve_model(cli, "crops_long_inputs", "1,2,64", "--format", "json")
    found = json.loads(result.stdout)
    assert (found["formula"], found["halo"]) == ([None], [None])
    assert found["rule"] == ["any size from 1 (as far as tried)"]


def test_a_model_that_refuses_long_inputs_is_not_said_to_take_any(cli):
    with pytest.raises(AssertionError):
        models.refuses_long_inputs()(torch.ones(1, 2, 100_001))
    assert is_refused(solve_model(cli, "refuses_long_inputs", "1,2,64", "--get", "max_size"), "one")


def test_coordinates_leave_no_halo_along_their_axis(cli):
    model, x = models.coord_conv().double(), noise(1, 3, 64, 64)
    assert not tiles_agree(lambda x: model(x.mT).mT, x, 1, 16, 16, 16)
    assert tiles_agree(model, x, 1, 16, 1, 1)
    found = json.loads(solve_model(cli, "coord_conv", "1,3,64,64", "--format", "json").stdout)
    assert found["halo"] == [None, 1] and "varies with position" in found["no_halo"][0]
    assert found["rule"] == ["any size from 1"] * 2
    assert is_refused(solve_model(cli, "coord_conv", "1,3,64,64", "--get", "halo"), "varies")


def length(x):
    return x.shape[-1]


BEFORE_A_CONV = {
    "resized table": lambda x, table: x + F.interpolate(table, length(x), mode="linear"),
    "sliced table": lambda x, table: x + table[..., : length(x)],
    "sines": lambda x, table: x + torch.arange(length(x)).sin(),
    "noise": lambda x, table: x + torch.randn_like(x),
    "number": lambda x, table: x / length(x),
    "tensor of a number": lambda x, table: x * torch.tensor(length(x)),
    "filled": lambda x, table: x + torch.full_like(x, length(x)),
    "gains": lambda x, table: x * torch.tensor([[1], [length(x)]]),
    "entry of a table": lambda x, table: x + table[..., length(x), None],
    "alpha": lambda x, table: torch.add(x, x, alpha=length(x)),
    "fill value": lambda x, table: x.masked_fill(x < 0, length(x)),
    "slope": lambda x, table: F.leaky_relu(x, 1 / length(x)),
    "divisor": lambda x, table: F.avg_pool2d(x, 1, divisor_override=length(x)),
    "short inputs": lambda x, table: x.relu() if length(x) < 32 else x,
    "ones": lambda x, table: x + torch.ones_like(x),
    "channel bias": lambda x, table: x + table[..., :1].expand_as(x),
    "fixed gains": lambda x, table: x * torch.tensor([[1.0], [2.0]]).expand_as(x),
    "reshaped": lambda x, table: x.mT.reshape(1, length(x), 2, 1).sum(3).mT,
}


@pytest.mark.parametrize("name", BEFORE_A_CONV)
def test_a_model_has_a_halo_only_if_its_constants_are_the_same_in_every_tile(name):
    x, model = noise(1, 2, 64), models.before_a_conv(BEFORE_A_CONV[name]).double()
    halo = 1 if tiles_agree(model, x, 1, 16, 1, 1) else None
    assert convcalc.solve(model, (1, 2, 64), layout="NCL").halo == [halo]


@pytest.mark.parametrize(
    ("layer", "values"),
    [
        ("parameter:1,2,8", noise(1, 2, 8)),
        ("constant:1,2,8", noise(1, 2, 8)),
        ("constant:1,2,8,value=3", torch.full((1, 2, 8), 3.0)),
        ("parameter:1,2,1", noise(1, 2, 1)),
    ],
)
def test_a_spec_that_resizes_a_position_embedding_has_no_halo(cli, layer, values):
    def run(x):
        return x + F.interpolate(values, length(x))

    layers = f"{layer},name=table resize_like:from=table+input add:from=input"
    result = cli("solve", "-i", "1,2,64", "--layout", "NCL", "-l", layers, "--get", "halo")
    if tiles_agree(run, noise(1, 2, 64), 1, 16, 0, 0):
        assert (result.returncode, result.stdout) == (0, "0\n")
    else:
        assert is_refused(result, "varies with position")


def test_a_halo_that_holds_only_for_even_sizes_says_so(cli):
    conv = nn.Conv1d(1, 1, 3, 2).double()

    def run(x):
        return conv(F.pad(x, (length(x) % 2, 1)))

    assert tiles_agree(run, noise(1, 1, 64), 2, 16, 0, 2)
    assert not tiles_agree(run, noise(1, 1, 65), 2, 16, 0, 2)
    result = cli("solve", "-i", "1,1,64", "-l", "conv:k3,s2,tf_same")
    assert (
        "0 before and 2 after, on tiles aligned to 2, for sizes that are multiples" in result.stdout
    )


@pytest.mark.parametrize(("scale", "kernel", "stride", "size"), [(4, 5, 3, 47), (1, 3, 16, 50)])
def test_every_phase_of_a_stride_is_tried(scale, kernel, stride, size):
    conv = nn.Conv1d(1, 1, kernel, stride).double()

    def run(x):
        x = x.repeat_interleave(scale, -1)
        total = max(kernel - (length(x) % stride or stride), 0)
        return conv(F.pad(x, (total // 2, total - total // 2)))

    found = convcalc.solve([f"upsample:{scale} conv:k{kernel},s{stride},tf_same"], (1, 1, size))
    tiles = stride / scale, 3 * stride, found.halo_before[0], found.halo_after[0]
    agree = [tiles_agree(run, noise(1, 1, size + 96 + extra), *tiles) for extra in range(stride)]
    assert agree[0] and not all(agree)
    assert found.tiled_remainder == [size % stride]


def test_the_remainder_matters_even_if_the_next_sizes_do_not_fit():
    def run(x):
        y = x + F.interpolate(F.avg_pool1d(x, 3), scale_factor=3)
        return F.interpolate(F.avg_pool1d(y, 2), length(x))

    assert tiles_agree(run, noise(1, 1, 60), 1, 12, 0, 0)
    assert not tiles_agree(run, noise(1, 1, 63), 1, 12, 0, 0)
    thirds = "avgpool:3 upsample:3 add:from=input"
    layers = [thirds, "avgpool:2,name=half resize_like:from=half+input"]
    assert convcalc.solve(layers, (1, 1, 60), layout="NCL").tiled_remainder == [0]


def test_a_halo_that_may_be_more_than_is_needed_is_a_bound(cli):
    model = nn.Sequential(
        nn.ConvTranspose1d(1, 1, 1, 2, 0, 1, bias=False), nn.Conv1d(1, 1, 3, 1, 1)
    )
    assert tiles_agree(model.double(), noise(1, 1, 64), 0.5, 16, 0, 1)
    arguments = "solve", "-i", "1,1,64", "-l", "convt:k1,s2,op1,bias=false conv:k3,p1"
    assert "a halo of at most 1 on each side" in cli(*arguments).stdout
    assert is_refused(cli(*arguments, "--get", "halo_before"), "not known exactly")


def test_an_unsolved_question_is_falsy():
    assert convcalc.solve("specs/unet.yaml", output=388)
    assert not convcalc.solve("specs/unet.yaml", output=390)


def with_rule(monkeypatch, rule):
    layer = LayerType(
        "odd", "A test.", (), lambda call, args: rule(*call.shape[2:]) or Fit(call.shape)
    )
    monkeypatch.setitem(BY_NAME, "odd", layer)
    return convcalc.solve(["odd"], (1, 1, 5, 5), layout="NCHW")


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        (lambda h, w: h * w == 12 and {}["missing"], KeyError),
        (lambda h, w: h == 2 * w and [][0], IndexError),
        (lambda h, w: h > 2000 and len(None), TypeError),
    ],
)
def test_a_fault_in_a_rule_is_raised(monkeypatch, rule, error):
    with pytest.raises(error):
        with_rule(monkeypatch, rule)


@pytest.mark.parametrize("use", [range, float, lambda h: h / 2, lambda h: h**2, lambda h: h + 0.5])
def test_a_rule_that_needs_the_value_of_a_size_has_sizes_tried(monkeypatch, use):
    solution = with_rule(monkeypatch, lambda h, w: use(h) is None)
    assert solution.searched and solution.min_size == [1, 1]
