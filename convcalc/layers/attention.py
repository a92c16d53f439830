"""Self-attention, and the transformer and its layers."""

from __future__ import annotations

from typing import Any

from convcalc.indexing import strides
from convcalc.indexing.maps import Chunks, Dense, IndexMap, Prefix, Repeat, Whole
from convcalc.indexing.steps import Along
from convcalc.layers import checks, kinds, memory
from convcalc.layers.captured import unfused_attention
from convcalc.layers.causes import REMOVED, Wants
from convcalc.layers.declare import INFERRED, Args, Backend, Call, Fit, LayerType, Param
from convcalc.layers.dense import linear_weights
from convcalc.layers.kinds import Misfit
from convcalc.layers.memory import Run, Use
from convcalc.layers.recurrent import DEPTH, sequence_roles
from convcalc.shapes import elements, per_sample, shape_text, with_axis


def _projections(width: int, bias: bool, prefix: str) -> dict[str, tuple[int, ...]]:
    weights = linear_weights(3 * width, width, bias, f"{prefix}in_proj_")
    return weights | linear_weights(width, width, bias, f"{prefix}out_proj.")


def _scores(call: Call, args: Args, heads: int, keys: int) -> int:
    """torch holds the whole matrix of scores only where it has to drop some of them."""
    return 4 * elements(call.shape[:-1]) * heads * keys if call.train and args.dropout else 0


def _is_masked(args: Args) -> bool:
    return bool(args.causal or args.window or args.chunk)


def _ahead(args: Args) -> int:
    """A window alone is centred. If it is even, the spare step lies behind."""
    return 0 if args.causal or args.chunk else (args.window - 1) // 2


def _keys(args: Args, length: int) -> IndexMap:
    """The steps that each step attends to."""
    if not (args.window or args.chunk):
        return Prefix(length) if args.causal else Whole(length)
    chunk, window = args.chunk or 1, args.window or args.chunk
    if window < chunk:
        raise Misfit(
            f"a window of {window} does not cover a chunk of {chunk}, up to whose end it counts",
            {"window": chunk},
        )
    return Chunks(length, chunk, window, args.causal, _ahead(args))


def _attend(call: Call, args: Args, width_name: str, heads_name: str, prefix: str = "") -> Fit:
    roles = sequence_roles(call, args.batch_first)
    width, axis = checks.channels(call, args, width_name, -1), roles.index("S")
    heads, length = getattr(args, heads_name), per_sample(call.shape)[axis]
    checks.divides(heads, heads_name, width, width_name)
    steps = [Along(axis, _keys(args, length)), Along(len(roles) - 1, Whole(width))]
    macs = elements(call.shape) * (4 * width + 2 * length)
    scratch = 6 * elements(call.shape) + _scores(call, args, heads, length)
    scratch += 2 * length * length * _is_masked(args)
    weights = _projections(width, args.bias, prefix)
    cause = "it attends to later steps"
    return Fit(call.shape, (steps,), weights, macs, roles=roles, scratch=scratch, leak_cause=cause)


def _attention(call: Call, args: Args) -> Fit:
    fit, width = _attend(call, args, "embed_dim", "num_heads"), args.embed_dim
    for name in ("kdim", "vdim"):
        if getattr(args, name) not in (None, width):
            raise Misfit(f"in self-attention {name} must be embed_dim, {width}", {name: REMOVED})
    extra = dict.fromkeys(["bias_k", "bias_v"] if args.add_bias_kv else [], (1, 1, width))
    added_keys = bool(args.add_bias_kv) + bool(args.add_zero_attn)
    macs = fit.macs + 2 * elements(call.shape) * added_keys
    return fit._replace(weights={**fit.weights, **extra}, macs=macs)


def _encoder_layer(call: Call, args: Args) -> Fit:
    fit = _attend(call, args, "d_model", "nhead", "self_attn.")
    width, inner = args.d_model, args.dim_feedforward
    weights = {
        **fit.weights,
        **linear_weights(inner, width, args.bias, "linear1."),
        **linear_weights(width, inner, args.bias, "linear2."),
    }
    return fit._replace(
        weights=weights | _norms(args, "norm1", "norm2"),
        macs=fit.macs + elements(call.shape) * 2 * inner,
        scratch=fit.scratch + elements(call.shape[:-1]) * 2 * inner,
    )


def _norms(args: Args, *norms: str) -> dict[str, tuple[int, ...]]:
    names = ["weight", "bias"][: 1 + bool(args.bias)]
    return {f"{norm}.{name}": (args.d_model,) for norm in norms for name in names}


def _decoder_layer(call: Call, args: Args) -> Fit:
    fit, memory = _encoder_layer(call, args), call.shapes[1]
    axis, width = fit.roles.index("S"), args.d_model
    if len(memory) != len(call.shape) or with_axis(memory, axis) != with_axis(call.shape, axis):
        raise Misfit(
            f"got {shape_text(call.shape)} and a memory of {shape_text(memory)}, which may differ"
            f" only in length, on axis {axis}",
            {"batch_first": not args.batch_first},
            Wants((*memory[:-1], width), 1),
        )
    length, remembered = per_sample(call.shape)[axis], per_sample(memory)[axis]
    steps = [
        Along(axis, Dense(remembered, 1)),
        Along(axis, Repeat(length)),
        Along(len(memory) - 1, Whole(width)),
    ]
    cross = _projections(width, args.bias, "multihead_attn.")
    return fit._replace(
        routes=(*fit.routes, steps),
        weights={**fit.weights, **cross, **_norms(args, "norm3")},
        macs=fit.macs
        + 2 * (elements(call.shape) * (width + remembered) + elements(memory) * width),
        scratch=fit.scratch + _scores(call, args, args.nhead, remembered),
    )


def _transformer(call: Call, args: Args) -> Fit:
    unmasked = {"causal": False, "window": None, "chunk": None}
    sequence_roles(call, args.batch_first)
    checks.channels(call, args, "d_model", -1)
    encoder = _encoder_layer(call, Args(**vars(args) | unmasked))
    source, target = call.shapes
    if len(target) != len(source) or target[-1] != source[-1]:
        raise Misfit(
            f"got {shape_text(source)} and a target of {shape_text(target)}, which may differ only"
            " in length",
            Wants((*target[:-1], source[-1]), 1),
        )
    decoder = _decoder_layer(call.on(target, source), Args(**unmasked | vars(args)))
    weights = _norms(args, "encoder.norm", "decoder.norm")
    stacks = {
        "encoder": (encoder, args.num_encoder_layers),
        "decoder": (decoder, args.num_decoder_layers),
    }
    for stack, (fit, count) in stacks.items():
        for index in range(count):
            weights |= {f"{stack}.layers.{index}.{k}": v for k, v in fit.weights.items()}
    return decoder._replace(
        routes=decoder.routes[::-1],
        weights=weights,
        macs=sum(fit.macs * count for fit, count in stacks.values()),
        scratch=max(encoder.scratch, decoder.scratch),
    )


def _transformer_in_torch(backend: Backend, args: Args, source: Any, target: Any) -> Any:
    masks = Args(**vars(args), window=None, chunk=None)
    mask = {"tgt_mask": _hidden(backend, masks, target)} if args.causal else {}
    return backend.module("causal")(source, target, **mask)


def _time_first(run: Run) -> list[int]:
    rank = len(run.input.sizes)
    return [1, 0, 2] if run.args.batch_first and rank == 3 else list(range(rank))


def _is_fused(run: Run, heads: int) -> bool:
    """Whether inference takes torch's fast path for self-attention, which holds all the scores."""
    args = run.args
    extra = getattr(args, "add_bias_kv", False) or getattr(args, "add_zero_attn", False)
    plain = args.batch_first and args.bias and len(run.input.sizes) == 3 and not extra
    return bool(run.unlisted.get("fused", plain and heads % 2 == 0 and not run.train))


def _attention_use(run: Run, heads: int, source: int = 0) -> Use:
    """Of the first input attending to input `source`, short of what the projections read."""
    use, x = _unfused_use(run, heads, source), run.input
    if source or not _is_fused(run, heads):
        return use
    length, masked = x.sizes[1], _is_masked(run.args)
    scores = x.bytes_without(slice(-1, None)) * heads * length
    if run.unlisted.get("need_weights"):  # the weights are then a result, and counted as that
        scores = x.bytes + (scores if run.unlisted["average_attn_weights"] else x.bytes)
    # A masked softmax makes a second matrix, and the mask is spread out to one of booleans.
    scores += masked * (scores + scores // x.itemsize)
    mask = masked * length * length * (x.itemsize + 1)
    return use._replace(passing=max(5 * x.bytes, 2 * x.bytes + scores) + mask)


def _unfused_use(run: Run, heads: int, source: int) -> Use:
    x, other, args, given = run.input, run.inputs[source], run.args, run.unlisted
    queries, keys = x.elements // x.sizes[-1] * heads, other.sizes[_time_first(run)[0]]
    projected, dropout = x.bytes + 2 * other.bytes, bool(run.train and args.dropout)
    mask = given.get("attn_mask")
    # A mask of booleans is first made one of floats.
    pairs = keys * keys * (not source and _is_masked(args))
    masking = Use(saved=pairs * x.itemsize, passing=pairs * (x.itemsize + 1))
    if mask and mask.floats:
        masking = Use(("attn_mask",))
    # A learned or a zero key is appended in a copy of the keys and the values.
    added = bool(vars(args).get("add_bias_kv")) + bool(vars(args).get("add_zero_attn"))
    longer = other.elements // keys * (keys + added)
    copies = 2 * longer * x.itemsize * bool(added)
    scores, projecting = queries * (keys + added), 2 * projected - x.bytes
    if given.get("need_weights"):  # it does the products itself, and scales only the queries
        size = scores * x.itemsize
        mean = size // heads * given["average_attn_weights"]
        saved = 2 * x.bytes + (copies or projected) + size * (1 + 2 * dropout)
        # What lies beside the scores during the first product, the softmax and the last steps:
        moments = copies + x.bytes, copies // 2 + size * (1 + dropout), x.bytes + max(x.bytes, mean)
        passing = max(projected + size + masking.passing + max(moments) - x.bytes, projecting)
        return Use(saved=saved, passing=passing - (mean or size))  # the weights are a result
    if dropout:
        use = unfused_attention(run, x.elements, longer, longer, scores)
        values = (copies // 2 or (2 * other.bytes if source else projected)) * (x.itemsize >= 4)
        passing = max(use.passing + projected + copies + masking.passing, projecting)
        return Use(saved=use.saved + values + x.bytes, passing=passing)
    saved = projected + copies + x.bytes + queries * max(x.itemsize, 4)
    use = Use(saved=saved, passing=max(projecting, projected + copies))
    return use if given.get("is_causal") else use.plus(masking)


def _projected(run: Run, key: int) -> Use:
    """Attention works with time first, and copies an input that does not lie so."""
    x = run.inputs[key]
    return memory.or_its_copy(key, x, not strides.is_dense(x.sizes, x.strides, _time_first(run)))


def _attention_memory(run: Run) -> Use:
    use = _attention_use(run, run.args.num_heads)
    use = memory.unless_frozen(run, use.plus(_projected(run, 0)._replace(passing=0)))
    return use._replace(strides=strides.dense(run.output.sizes, _time_first(run)))


def _transformer_memory(run: Run) -> Use:
    """One or two attentions and a feed-forward block, each with a dropout and a norm."""
    x, args, dropout = run.input, run.args, bool(run.train and run.args.dropout)
    rows = x.bytes_without(slice(-1, None))
    inner, blocks = rows * args.dim_feedforward, len(run.inputs) + 1
    attentions = [_attention_use(run, args.nhead, source) for source in range(len(run.inputs))]
    # Each block keeps what it reads and what its norm reads. One of those is the layer's input.
    use = Use((0,)) if args.norm_first else _projected(run, 0)
    use = use.plus(_projected(run, 1)) if run.inputs[1:] else use
    saved = blocks * ((2 + dropout) * x.bytes + 2 * rows) - x.bytes
    saved += inner * (1 + (args.activation == "gelu") + dropout * (1 + (args.activation == "relu")))
    fused = blocks == 2 and _is_fused(run, args.nhead)  # its activation then works in place
    mask = _is_masked(args) * x.sizes[_time_first(run)[0]] ** 2 * (x.itemsize + 1)
    feeding = mask + (inner + x.bytes if fused else (2 + dropout) * inner)
    passing = max(feeding, *(one.passing for one in attentions))
    passing += x.bytes * args.norm_first
    return Use(use.kept, use.saved + saved + sum(one.saved for one in attentions), passing)


def _stacks_memory(run: Run) -> Use:
    """Of a whole Transformer. Each of its layers keeps its own input, as do the two last norms."""
    args, (source, target) = run.args, run.inputs
    plain = Args(**vars(args) | {"window": None, "chunk": None})
    unmasked = Args(**vars(plain) | {"causal": False})
    encoder = _transformer_memory(run._replace(args=unmasked, inputs=[source]))
    decoder = _transformer_memory(run._replace(args=plain, inputs=[target, source]))
    stacks = (encoder, source, args.num_encoder_layers), (decoder, target, args.num_decoder_layers)
    saved = sum(
        count * (use.saved + x.bytes * (0 in use.kept))
        + 2 * x.bytes_without(slice(-1, None))
        + x.bytes * (0 not in use.kept)
        for use, x, count in stacks
    )
    kept = (0,) * (0 in encoder.kept) + (1,) * (0 in decoder.kept)
    passing = max(encoder.passing, decoder.passing + target.bytes) + source.bytes
    return Use(kept, saved + source.bytes * (1 in decoder.kept), passing)


def _hidden(backend: Backend, args: Args, x: Any) -> Any:
    """Queries by keys, and true where the key is masked."""
    torch, length = backend.torch, x.shape[-2 if args.batch_first else 0]
    if not (args.window or args.chunk):
        return torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
    keys = torch.arange(length, device=x.device)
    queries = keys.unsqueeze(1)
    stop = (queries // args.chunk + 1) * args.chunk if args.chunk else queries + (1 + _ahead(args))
    too_late = keys.gt(queries) if args.causal else keys.ge(stop)
    return too_late.logical_or(keys.lt(stop - (args.window or args.chunk)))


def _masked(backend: Backend, args: Args, keyword: str, *inputs: Any, **options: Any) -> Any:
    """Calls the module, which takes its mask as `keyword`."""
    mask = {keyword: _hidden(backend, args, inputs[0])} if _is_masked(args) else {}
    return backend.module(*(param.name for param in _MASK))(*inputs, **options, **mask)


def _attention_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    return _masked(backend, args, "attn_mask", x, x, x, need_weights=False)[0]


def _encoder_layer_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    return _masked(backend, args, "src_mask", x)


def _decoder_layer_in_torch(backend: Backend, args: Args, x: Any, memory: Any) -> Any:
    return _masked(backend, args, "tgt_mask", x, memory)


_BIAS = Param("bias", kinds.TRUTH, True)
_BATCH_FIRST = Param("batch_first", kinds.TRUTH, False)
_MASK = (
    Param("causal", kinds.FLAG, False, aliases=("is_causal",), keyword_only=True),
    Param("window", kinds.optional(kinds.COUNT), None, keyword_only=True),
    Param("chunk", kinds.optional(kinds.COUNT), None, keyword_only=True),
)
_TRANSFORMER = (
    Param("d_model", kinds.COUNT, INFERRED),
    Param("nhead", kinds.COUNT, aliases=("heads",)),
    Param("dim_feedforward", kinds.COUNT, 2048),
    Param("dropout", kinds.PROBABILITY, 0.1),
    Param("activation", kinds.choice("relu", "gelu"), "relu"),
    Param("layer_norm_eps", kinds.NUMBER, 1e-5),
    _BATCH_FIRST,
    Param("norm_first", kinds.TRUTH, False),
    _BIAS,
    *_MASK,
)

TYPES = [
    LayerType(
        "MultiheadAttention",
        "Self-attention; causal, window and chunk mask it.",
        (
            Param("embed_dim", kinds.COUNT, INFERRED),
            Param("num_heads", kinds.COUNT, aliases=("heads",)),
            Param("dropout", kinds.PROBABILITY, 0.0),
            _BIAS,
            Param("add_bias_kv", kinds.TRUTH, False),
            Param("add_zero_attn", kinds.TRUTH, False),
            Param("kdim", kinds.optional(kinds.COUNT), None),
            Param("vdim", kinds.optional(kinds.COUNT), None),
            _BATCH_FIRST,
            *_MASK,
        ),
        _attention,
        _attention_in_torch,
        aliases=("attention", "self_attention", "mha"),
        memory=_attention_memory,
        strict_dtype=True,
    ),
    LayerType(
        "TransformerEncoderLayer",
        "Self-attention and a feed-forward block; causal, window and chunk mask it.",
        _TRANSFORMER,
        _encoder_layer,
        _encoder_layer_in_torch,
        aliases=("transformer_layer",),
        memory=_transformer_memory,
        strict_dtype=True,
    ),
    LayerType(
        "TransformerDecoderLayer",
        "As the encoder layer, and attending to a second input, the memory.",
        _TRANSFORMER,
        _decoder_layer,
        _decoder_layer_in_torch,
        memory=_transformer_memory,
        inputs=(2, 2),
        strict_dtype=True,
    ),
    LayerType(
        "Transformer",
        "An encoder of the first input and a decoder of the second; causal masks the decoder.",
        (
            _TRANSFORMER[0],
            _TRANSFORMER[1]._replace(default=8),
            Param("num_encoder_layers", DEPTH, 6),
            Param("num_decoder_layers", DEPTH, 6),
            *_TRANSFORMER[2:5],
            # In torch, two custom modules come before these.
            *(param._replace(keyword_only=True) for param in _TRANSFORMER[5:10]),
        ),
        _transformer,
        _transformer_in_torch,
        memory=_stacks_memory,
        inputs=(2, 2),
        strict_dtype=True,
    ),
]
