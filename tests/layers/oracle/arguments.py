"""Random arguments for every layer type, mostly ones that suit the given input shape."""

from math import prod

import torch

from tests.layers.oracle.drawing import INF, draws

MODES = ["reflect", "replicate", "circular"]


def rank_of(name):
    return int(name[-2])


def known(shape):
    return [1 if size == "N" else size for size in shape]


@draws("Conv# LazyConv# ConvTranspose# LazyConvTranspose#")
def conv(d, name, shape):
    rank = rank_of(name)
    channels = d.size(shape, -rank - 1)
    groups = d.of(1, d.divisor(channels))
    args = {} if "Lazy" in name else {"in_channels": channels}
    args |= {"out_channels": d.near(groups * d.int(1, 3)), "kernel_size": d.per_axis(rank, 1, 4)}
    args |= {"groups": groups} if groups > 1 else {}
    args |= d.some(stride=d.per_axis(rank, 1, 3), dilation=d.per_axis(rank, 1, 3), bias=d.flag())
    amount = d.per_axis(rank, -d.chance(0.1), 3)
    if "Transpose" in name:
        extra = d.per_axis(rank, 0, d.of(0, 1, 2))
        return args | d.some(
            padding=d.of(amount, amount, "tf_same"), output_padding=extra, padding_mode="zeros"
        )
    padding = d.of(amount, amount, amount, "same", "valid", "causal", "tf_same")
    # Where time is a matter of layout, only modes that take any amount are alike on every axis.
    modes = ["replicate"] if padding == "causal" and rank > 1 else MODES
    return args | d.some(padding_mode=d.of("zeros", *modes)) | {"padding": padding}


@draws("MaxPool# AvgPool# LPPool#")
def pool(d, name, shape):
    rank = rank_of(name)
    args = {"norm_type": d.of(1, 2, 1.5, -1, INF, -INF)} if "LP" in name else {}
    args |= {"kernel_size": d.per_axis(rank, 1, 4)}
    args |= d.some(stride=d.per_axis(rank, 1, 4), ceil_mode=d.flag())
    if "LP" not in name:
        args |= d.some(padding=d.of(d.per_axis(rank, 0, d.of(1, 1, 2)), 1, "tf_same"))
    if "Max" in name:
        args |= d.some(dilation=d.per_axis(rank, 1, 3), return_indices=d.flag())
    if "Avg" in name:
        args |= d.some(count_include_pad=d.flag())
        args |= d.some(divisor_override=d.of(None, 3, -1)) if rank > 1 else {}
    return args


@draws("MaxUnpool#", inputs=(2,))
def unpool(d, name, shape):
    """Its inputs mostly have one shape, which only a stride of 1 keeps."""
    if d.chance(0.6):
        return {"kernel_size": (k := d.of(1, 3)), "stride": 1, "padding": k // 2}
    rank = rank_of(name)
    return {"kernel_size": d.per_axis(rank, 1, 3)} | d.some(stride=d.per_axis(rank, 1, 2))


@draws("FractionalMaxPool2d", ranks=(3, 4))
@draws("FractionalMaxPool3d", ranks=(4, 5))
def fractional(d, name, shape):
    rank = rank_of(name)
    both = {"output_size": d.of(1, d.per_axis(rank, 1, 3)), "output_ratio": d.of(0.5, 0.3, 0.7)}
    args = d.some(**both) if d.chance(0.1) else dict([d.of(*both.items())])
    return {"kernel_size": d.of(1, d.per_axis(rank, 1, 3))} | args | d.some(return_indices=d.flag())


@draws("AdaptiveAvgPool# AdaptiveMaxPool#")
def adaptive(d, name, shape):
    kept = tuple(d.of(None, 1, 3) for _ in range(rank_of(name)))
    args = {"output_size": d.of(1, d.per_axis(rank_of(name), 1, 9), kept)}
    return args | (d.some(return_indices=d.flag()) if "Max" in name else {})


def resize_mode(d, shape):
    linear = {3: "linear", 4: "bilinear"}.get(len(shape), "trilinear")
    mode = d.of("nearest", "nearest-exact", "area", linear, linear, d.of("bicubic", "linear"))
    aligned = d.some(align_corners=d.flag()) if "linear" in mode or d.chance(0.2) else {}
    return {"mode": mode} | aligned


@draws("Upsample UpsamplingNearest2d UpsamplingBilinear2d", ranks=(3, 4, 4, 5))
def upsample(d, name, shape):
    rank = max(len(shape) - 2, 1)
    scales = tuple(d.of(1, 2, 3, 2.0, 0.5, 0.7, 1.15, 1.5, 0.3, 1 / 3) for _ in range(rank))
    both = {"size": d.per_axis(rank, 1, 12), "scale_factor": d.of(scales, scales[0])}
    args = d.some(**both) if d.chance(0.1) else dict([d.of(*both.items())])
    if name == "Upsample":
        args |= resize_mode(d, shape) | d.some(recompute_scale_factor=d.of(None, False, True))
    return args


@draws("resize_like", ranks=(3, 4, 5), inputs=(2,))
def resize_like(d, name, shape):
    return resize_mode(d, shape)


@draws("PixelShuffle PixelUnshuffle ChannelShuffle", ranks=(3, 4, 4, 5))
def shuffle(d, name, shape):
    if name == "ChannelShuffle":
        return {"groups": d.divisor(d.size(shape, 1))}
    return {"upscale_factor" if name == "PixelShuffle" else "downscale_factor": d.of(1, 2, 2, 3)}


@draws("Unfold", ranks=(3, 4))
def unfold(d, name, shape):
    optional = {key: d.per_axis(2, 1, 3) for key in ("dilation", "stride")}
    return {"kernel_size": d.per_axis(2, 1, 3)} | d.some(padding=d.per_axis(2, 0, 3), **optional)


@draws("Fold", ranks=(2, 3))
def fold(d, name, shape):
    blocks, area = d.size(shape, -1), d.divisor(d.size(shape, -2))
    counts = (rows := d.divisor(blocks), max(blocks // rows, 1))
    kernel = (height := d.divisor(area), max(area // height, 1))
    stride, dilation, padding = d.int(1, 3), d.int(1, 2), d.int(0, 1)
    size = tuple(
        (count - 1) * stride + dilation * (k - 1) + 1 - 2 * padding + d.int(0, stride - 1)
        for count, k in zip(counts, kernel, strict=True)
    )
    settings = {"dilation": dilation, "padding": padding, "stride": stride}
    return {"output_size": size, "kernel_size": kernel} | settings


def amounts(d, pairs):
    low = d.of(0, 0, -2, -6)
    return tuple(d.int(low, 4) for _ in range(2 * pairs))


@draws("ZeroPad# ConstantPad# ReflectionPad# ReplicationPad# CircularPad#")
def pad_module(d, name, shape):
    pairs = rank_of(name) if d.chance(0.9) else d.int(0, 3)
    args = {"padding": d.of(d.int(-1, 3), amounts(d, pairs), list(amounts(d, pairs)))}
    return args | ({"value": d.of(0, 1.5)} if "Constant" in name else {})


@draws("pad")
def pad(d, name, shape):
    pairs = max(len(shape) - d.of(0, 1, 2, 2), 0)
    return {"pad": amounts(d, pairs)} | d.some(
        mode=d.of("constant", *MODES), value=d.of(None, 0, 2)
    )


@draws("slice")
def slice_(d, name, shape):
    return {"dim": d.axis(shape)} | d.some(start=d.int(-5, 3), stop=d.int(-3, 9), step=d.int(1, 3))


@draws("crop")
def crop(d, name, shape):
    return d.some(left=d.int(0, 3), right=d.int(0, 3), dim=d.axis(shape))


@draws("select")
def select(d, name, shape):
    return {"dim": d.axis(shape)} | d.some(index=d.int(-4, 3))


@draws("center_crop", ranks=(3, 4, 5))
def center_crop(d, name, shape):
    return {"size": d.per_axis(max(len(shape) - 2, 1), 1, 5)}


@draws("crop_like pad_like", ranks=(3, 4, 5), inputs=(2,))
@draws("add sub mul div", inputs=(2, 2, 3))
@draws("Identity LogSigmoid Sigmoid Softsign Tanh Tanhshrink")
@draws("Softmax2d", ranks=(3, 4))
def no_arguments(d, name, shape):
    return {}


@draws("cat", inputs=(2, 2, 3))
@draws("GLU Softmax Softmin LogSoftmax")
def along(d, name, shape):
    return d.some(dim=d.axis(shape))


@draws("expand")
def expand(d, name, shape):
    grown = [d.int(1, 3) if size == 1 else d.of(-1, d.near(size)) for size in shape]
    return {"sizes": (*d.of((), (), (2,), (-1,)), *grown)}


@draws("constant Parameter", inputs=(0,))
def constant(d, name, shape):
    sizes = shape if name == "constant" else known(shape)
    value = d.some(value=2) if name == "constant" else {}
    return {"shape": tuple(d.of(size, size, 1) for size in sizes[d.int(0, 1) :]), **value}


@draws("transpose")
def transpose(d, name, shape):
    return {"dim0": d.axis(shape), "dim1": d.axis(shape)}


@draws("permute")
def permute(d, name, shape):
    order = d.rng.sample(range(len(shape)), len(shape))
    return {"dims": tuple(d.near(axis) - len(shape) * d.chance(0.2) for axis in order)}


def factors(d, total):
    sizes = []
    for _ in range(d.int(0, 2)):
        sizes.append(d.divisor(total))
        total = max(total // sizes[-1], 1)
    sizes.append(total)
    if d.flag():
        sizes[d.int(0, len(sizes) - 1)] = -1
    return tuple(sizes)


@draws("reshape")
def reshape(d, name, shape):
    kept = d.int(0, min(len(shape), 2))
    front = [d.of(size, size, -1) if size == "N" else size for size in shape[:kept]]
    return {"shape": (*front, *factors(d, prod(known(shape[kept:]))))}


@draws("Flatten")
def flatten(d, name, shape):
    return d.some(start_dim=d.axis(shape), end_dim=d.axis(shape))


@draws("Unflatten")
def unflatten(d, name, shape):
    return {"dim": (dim := d.axis(shape)), "unflattened_size": factors(d, d.size(shape, dim))}


@draws("squeeze")
def squeeze(d, name, shape):
    return d.some(dim=d.axes(shape))


@draws("unsqueeze")
def unsqueeze(d, name, shape):
    return {"dim": d.axis(shape, extra=1)}


@draws("mean sum max min")
def reduction(d, name, shape):
    return {"dim": d.axes(shape)} | d.some(keepdim=d.flag())


@draws("Linear LazyLinear")
def linear(d, name, shape):
    args = {} if "Lazy" in name else {"in_features": d.size(shape, -1)}
    return args | {"out_features": d.int(1, 8)} | d.some(bias=d.flag())


@draws("Embedding", ranks=(1, 2, 2, 3))
def embedding(d, name, shape):
    return {"num_embeddings": d.int(3, 9), "embedding_dim": d.int(1, 6)} | d.some(
        padding_idx=d.int(-5, 4),
        max_norm=d.of(None, 1.0),
        norm_type=d.of(1, 2.0),
        scale_grad_by_freq=d.flag(),
        sparse=d.flag(),
    )


@draws("EmbeddingBag", ranks=(2,))
def embedding_bag(d, name, shape):
    last = d.flag() and torch.__version__ >= "2.13"  # on 2.4 it corrupts memory
    options = d.some(mode=d.of("sum", "mean", "max"), include_last_offset=last)
    return embedding(d, name, shape) | options


@draws("Bilinear", inputs=(2,))
def bilinear(d, name, shape):
    sizes = {"in1_features": d.size(shape, -1), "in2_features": d.size(shape, -1)}
    return sizes | {"out_features": d.int(1, 5)} | d.some(bias=d.flag())


@draws("BatchNorm# LazyBatchNorm# InstanceNorm# LazyInstanceNorm# SyncBatchNorm")
def running_norm(d, name, shape):
    axis = -rank_of(name) - 1 if "Instance" in name else 1
    return ({} if "Lazy" in name else {"num_features": d.size(shape, axis)}) | d.some(
        eps=d.of(1e-3, 1e-3, 1, 0),
        momentum=d.of(None, 0.2),
        affine=d.flag(),
        track_running_stats=d.flag(),
        bias=d.flag(),
    )


@draws("GroupNorm", ranks=(2, 3, 4, 5))
def group_norm(d, name, shape):
    args = {"num_groups": d.divisor(size := d.size(shape, 1)), "num_channels": size}
    return args | d.some(eps=1e-3, affine=d.flag(), bias=d.flag())


@draws("LayerNorm RMSNorm")
def layer_norm(d, name, shape):
    last = tuple(d.size(shape, axis) for axis in range(-d.int(1, 2), 0))
    args = {"normalized_shape": d.of(last[-1], last, list(last))}
    args |= d.some(eps=1e-3, elementwise_affine=d.flag())
    return args | (d.some(bias=d.flag()) if name == "LayerNorm" else {})


@draws("LocalResponseNorm CrossMapLRN2d", ranks=(3, 4, 4, 5))
def response_norm(d, name, shape):
    return {"size": d.int(1, 6)} | d.some(alpha=1e-3, beta=0.5, k=2)


NUMBERS = {
    **dict.fromkeys(["ReLU", "ReLU6", "SELU", "Mish", "Hardsigmoid", "Hardswish", "SiLU"], ""),
    **dict.fromkeys(["ELU", "CELU"], "alpha"),
    **dict.fromkeys(["Hardshrink", "Softshrink"], "lambd"),
    "Softplus": "beta threshold",
    "LeakyReLU": "negative_slope",
    "Hardtanh": "min_val max_val",
    "RReLU": "lower upper",
    "Threshold": "threshold value",
}


@draws(" ".join(NUMBERS))
def activation(d, name, shape):
    numbers = {key: d.of(-1, 0, 0.2, 0.5, 1, 3.0) for key in NUMBERS[name].split()}
    args = numbers if name == "Threshold" else d.some(**numbers)
    return args | ({} if name.endswith(("shrink", "plus")) else d.some(inplace=d.flag()))


@draws("GELU")
def gelu(d, name, shape):
    return d.some(approximate=d.of("none", "tanh"))


@draws("PReLU")
def prelu(d, name, shape):
    return d.some(num_parameters=d.size(shape, 1), init=0.1)


@draws("Dropout AlphaDropout FeatureAlphaDropout Dropout1d Dropout2d Dropout3d")
def dropout(d, name, shape):
    return d.some(p=d.of(0, 0.3, 1, 1.0), inplace=d.flag())


@draws("RNN GRU LSTM", ranks=(2, 3, 3))
def recurrent(d, name, shape):
    args = {"input_size": d.size(shape, -1), "hidden_size": d.int(1, 6)}
    args |= d.some(num_layers=d.int(1, 3), bias=d.flag(), batch_first=d.flag())
    args |= d.some(dropout=d.of(0, 0.5), bidirectional=d.flag())
    own = {"RNN": {"nonlinearity": d.of("tanh", "relu")}, "LSTM": {"proj_size": d.int(0, 3)}}
    return args | d.some(**own.get(name, {}))


@draws("RNNCell GRUCell", ranks=(1, 2, 2), inputs=(1, 1, 2))
@draws("LSTMCell", ranks=(1, 2, 2), inputs=(1, 1, 3))
def cell(d, name, shape):
    args = {"input_size": (size := d.size(shape, -1)), "hidden_size": d.of(size, size, 3)}
    own = d.some(nonlinearity=d.of("tanh", "relu")) if name == "RNNCell" else {}
    return args | d.some(bias=d.flag()) | own


@draws("Transformer", ranks=(2, 3, 3), inputs=(2,))
def whole_transformer(d, name, shape):
    args = {k: v for k, v in transformer(d, name, shape).items() if k not in ("window", "chunk")}
    return args | {"num_encoder_layers": d.int(1, 2), "num_decoder_layers": d.int(1, 2)}


def _limited(d):
    return {"window": d.int(3, 5), "chunk": d.int(1, 3)}


@draws("MultiheadAttention", ranks=(2, 3, 3))
def attention(d, name, shape):
    args = {"embed_dim": (width := d.size(shape, -1)), "num_heads": d.divisor(width)}
    flags = {key: d.flag() for key in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    sizes = {key: d.of(None, d.near(width)) for key in ("kdim", "vdim")}
    return args | d.some(dropout=0.1, causal=d.flag(), **_limited(d), **flags, **sizes)


@draws("TransformerEncoderLayer", ranks=(2, 3, 3))
@draws("TransformerDecoderLayer", ranks=(2, 3, 3), inputs=(2,))
def transformer(d, name, shape):
    args = {"d_model": (width := d.size(shape, -1)), "nhead": d.divisor(width)}
    args |= {"dim_feedforward": d.int(1, 9)} if d.chance(0.95) else {}
    flags = {key: d.flag() for key in ("batch_first", "norm_first", "bias", "causal")}
    return args | d.some(
        dropout=0.2, activation=d.of("relu", "gelu"), layer_norm_eps=1e-3, **flags, **_limited(d)
    )
