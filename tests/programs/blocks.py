"""The table of blocks that programs are drawn from. Add a row to have it tested.

A block's code turns `x` into a new `x`, for any batch size and without mixing samples.

- `{...}` is evaluated when the block is drawn. It sees the block's own choices, and the sizes of
  `x`: `n`, `c`, `t` (time) and `f` (the other position axis). `length` is the input's time.
- `<<...>>` is built in `__init__`, as are the lines of `init`.
- `spec` says the same in one-line layers, where it can be said.
- `side` adds an input, called `{side}`: its layout, the sizes after the batch, and its dtype.
- `tap` adds an output, called `{tap}`: its layout, or STATE. `{here}` is a name for a spec's `x`.

Reads must not vanish, or the oracle would miss them: hence no ReLU, and no norm over two values.
An axis is never split into a single piece: no shape tells that from collapsing it.
"""

# Traits: what the judge must know about a block.
SIZED = "its pattern depends on the input's size"
WINDOW = "it keeps a fixed window, in which padding may hide reads however long the input is"
SUMMARY = "it reduces time, which is global by definition"
SCRAMBLES = "it leaves positions in an order that no axis describes"
IDLE = "some of its products take only constants, and `macs` leaves those out"
HUGE = "it acts only on a huge input"
REJECTED = "torch rejects it"

# Forms: the order of axes that a block takes. HW is T and F, in the input's order.
FIRST, LAST, IMAGE = "NCT", "NTC", "NCHW"
STATE = "state"


class Block:
    def __init__(
        self,
        name,
        form,
        code,
        spec=None,
        *,
        init="",
        gives=None,
        needs="True",
        traits=(),
        side=None,
        tap=None,
        **choices,
    ):
        self.name, self.form, self.code, self.spec, self.init = name, form, code, spec, init
        self.gives, self.needs, self.traits, self.choices = gives, needs, set(traits), choices
        self.side, self.tap = side, tap


# fmt: off
CONVOLUTIONS = [
    Block("causal conv", FIRST,
          "x = <<nn.Conv1d({c}, {out}, {k}, dilation={d})>>(F.pad(x, ({d * (k - 1)}, 0)))",
          "conv:{out},k{k},d{d},causal", k=(2, 3, 4), d=(1, 1, 2, 3), out=(1, 2, 4, 4, 8)),
    Block("centred conv", FIRST,
          "x = <<nn.Conv1d({c}, {c}, {k}, padding='same', padding_mode='{mode}')>>(x)",
          "conv:k{k},same,padding_mode={mode}",
          k=(1, 3, 5), mode=("zeros", "zeros", "reflect", "replicate", "circular")),
    Block("unpadded conv", FIRST,
          "x = <<nn.Conv1d({c}, {c}, {k}, {s}, groups={c if depthwise else 1})>>(x)",
          "conv:k{k},s{s},g{c if depthwise else 1}",
          k=(1, 2, 3, 5), s=(1, 1, 2, 3), depthwise=(False, True)),
    Block("strided causal conv", FIRST,
          "x = <<nn.Conv1d({c}, 4, {2 * s}, {s})>>(F.pad(x, ({s + extra}, 0)))",
          "pad(({s + extra},0)) conv:4,k{2 * s},s{s}", s=(2, 3, 4), extra=(0, 0, 1, -1)),
    Block("chomped conv", FIRST,
          "x = <<nn.Conv1d({c}, {c}, 3, padding=2)>>(x)[..., {left}:{left - 2 or ''}]",
          "conv:k3,p2 crop({left},{2 - left})", left=(0, 0, 1, 2)),
    Block("transposed conv", FIRST,
          "x = <<nn.ConvTranspose1d({c}, {c}, {k}, {s}, {p})>>(x)",
          "convt:k{k},s{s},p{p}", k=(2, 3, 4), s=(1, 2, 3), p=(0, 0, 1)),
    Block("codec", FIRST, """
          x = <<nn.Conv1d({c}, 4, {2 * s}, {s})>>(F.pad(x, ({s}, 0)))
          x = <<nn.ConvTranspose1d(4, {c}, {2 * s}, {s})>>(x)[..., :-{s}]""",
          "pad(({s},0)) conv:4,k{2 * s},s{s} convt:{c},k{2 * s},s{s} crop(0,{s})",
          s=(2, 4), needs="t % s == 0"),
    Block("gated conv", FIRST,
          "x = F.glu(<<nn.Conv1d({c}, {2 * c}, 2)>>(F.pad(x, (1, 0))), 1)",
          "conv:{2 * c},k2,causal glu:1"),
    Block("first step repeated", FIRST,
          "x = <<nn.Conv1d({c}, {c}, 3)>>(torch.cat([x[..., :1].repeat(1, 1, 2), x], 2))"),
    Block("masked kernel", FIRST,
          "x = F.conv1d(x, <<nn.Parameter(torch.randn({c}, {c}, 5))>> * self.keep, padding=2)",
          init="self.keep = torch.tensor({keep})",
          keep=([1.0, 1, 1, 0, 0], [1.0, 1, 0, 0, 0], [0.0, 1, 1, 1, 0])),
    Block("kernel masked in place", FIRST, """
          self.conv.weight.data.mul_(self.keep)
          x = self.conv(x)""", init="""
          self.conv = nn.Conv1d({c}, {c}, 3, padding=1)
          self.keep = torch.tensor([1.0, 1, 0])"""),
    Block("normalised kernel", FIRST, """
          kernel = <<nn.Parameter(torch.randn({c}, {c}, 3))>>.softmax(-1)
          x = F.conv1d(F.pad(x, (2, 0)), kernel)"""),
    Block("modulated kernel", FIRST, """
          style = <<nn.Linear({c}, {c})>>(x.mean(2))
          kernel = <<nn.Parameter(torch.randn({c}, {c}, 3))>> * style[:, None, :, None]
          samples = x.reshape(1, -1, x.shape[2]) + 1
          y = F.conv1d(samples, kernel.flatten(0, 1), padding=1, groups=len(x))
          x = y.view(x.shape).tanh()""", traits=[SUMMARY]),
    Block("patched conv", FIRST, "x = self.conv(x)", init="""
          self.conv = nn.Conv1d({c}, {c}, 1)
          self.conv._conv_forward = lambda x, w, b: F.conv1d(F.avg_pool1d(x, 5, 1, 2), w, b)"""),
    Block("patched forward", FIRST, "x = self.act(x)", init="""
          self.act = nn.Tanh()
          self.act.forward = lambda x: F.avg_pool1d(x, 3, 1, 1)"""),
    Block("hooked conv", FIRST, "x = self.conv(x)", init="""
          self.conv = nn.Conv1d({c}, {c}, 1)
          self.conv.register_forward_hook(lambda module, given, y: F.pad(y, (-1, 1)))"""),
    Block("edited conv", FIRST, "x = self.conv(x)", init="""
          self.conv = nn.Conv1d({c}, {c}, 3, padding=1, padding_mode='reflect')
          self.conv.dilation, self.conv.padding = (2,), (2,)"""),
    Block("edited stride", FIRST, "x = self.conv(x)", init="""
          self.conv = nn.Conv1d({c}, {c}, 3, 2, padding=1)
          self.conv.stride = (1,)"""),
    Block("replaced weight", FIRST, "x = self.conv(x)", init="""
          self.conv = nn.Conv1d({c}, {c}, 1)
          self.conv.weight = nn.Parameter(torch.randn({c}, {c}, 3))"""),
    Block("conv used twice", FIRST,
          "x = self.conv(F.pad(self.conv(F.pad(x, (1, 0))).tanh(), (1, 0)))",
          init="self.conv = nn.Conv1d({c}, {c}, 2)"),
    Block("random branch", FIRST, """
          leaks = {coin} < 0.5
          x = <<nn.Conv1d({c}, {c}, 3)>>(F.pad(x, (1, 1) if leaks else (2, 0)))""",
          coin=("torch.rand(1).item()", "torch.rand(())")),
    Block("branch on Python's random", FIRST,
          "x = <<nn.Conv1d({c}, {c}, 3)>>(F.pad(x, (1, 1) if random.random() < 0.5 else (2, 0)))"),
]

POOLS_AND_RESIZES = [
    Block("pool", FIRST, "x = <<nn.{kind}Pool1d({k}, {s}, {p}, ceil_mode={ceil})>>(x)",
          "{kind}pool:{k},s{s},p{p},ceil_mode={ceil}",
          kind=("Avg", "Avg", "Max"), k=(2, 3), s=(1, 2), p=(0, 1), ceil=(False, True)),
    Block("adaptive pool", FIRST, "x = F.adaptive_avg_pool1d(x, {size})",
          "adaptiveavgpool:{size}", size=(3, 4, 8), traits=[SIZED, WINDOW]),
    Block("upsample", FIRST, "x = F.interpolate(x, scale_factor={scale}, mode='{mode}')",
          "Upsample(scale_factor={scale},mode='{mode}')",
          scale=(2, 2, 3, 0.5, 1.5), mode=("nearest", "linear")),
    Block("resize to the input's length", FIRST, """
          x = <<nn.Conv1d({c}, 4, {2 * s}, {s})>>(F.pad(x, ({2 * s - 1}, 0)))
          x = <<nn.Upsample(size={length})>>(x)""",
          "conv:4,k{2 * s},s{s},causal Upsample(size={length})",
          s=(4, 8), needs="t % s == 1 and t > s", traits=[SIZED, WINDOW]),
    Block("resize back", FIRST,
          "x = F.interpolate(F.avg_pool1d(x, {s}), size=x.shape[2], mode='{mode}')",
          s=(2, 3), mode=("nearest", "linear", "nearest-exact"), traits=[SIZED]),
    Block("resize with aligned corners", FIRST,
          "x = F.interpolate(x, scale_factor=2, mode='linear', align_corners=True)",
          "Upsample(scale_factor=2,mode='linear',align_corners=True)", traits=[SIZED]),
    Block("resize that floats round", FIRST, "x = <<nn.Upsample(size={82 if t == 2 else 44})>>(x)",
          "Upsample(size={82 if t == 2 else 44})", needs="t in (2, 26)", traits=[SIZED, WINDOW]),
    Block("repeated steps", FIRST, "x = x.repeat_interleave(2, dim=2)"),
    Block("steps into channels", FIRST, "x = x.unflatten(2, (-1, 2)).transpose(2, 3).flatten(1, 2)",
          "unflatten(2,(-1,2)) transpose(2,3) flatten(1,2)", needs="c <= 4 and t > 2"),
    Block("channels into steps", FIRST, "x = x.unflatten(1, (-1, 2)).transpose(2, 3).flatten(2)",
          "unflatten(1,(-1,2)) transpose(2,3) flatten(2)"),
    Block("frames", FIRST, "x = x.unfold(2, {k}, {s}).mean(3)",
          "frames(2,{k},{s}) mean(3)", k=(2, 4), s=(1, 2), needs="t >= k + s"),
]

MOVES = [
    Block("pad", FIRST, "x = F.pad(x, ({left}, {right}), mode='{mode}')",
          "pad(({left},{right}),mode='{mode}')", left=(0, 1, 3), right=(0, 0, 2),
          mode=("constant", "constant", "reflect", "replicate", "circular")),
    Block("shift", FIRST, "x = F.pad(x, ({by}, {-by}))", "pad(({by},{-by}))", by=(1, 2, -1)),
    Block("crop", FIRST, "x = x[..., {left}:{-right or ''}]", "crop({left},{right})",
          left=(0, 1, 2), right=(0, 1, 3)),
    Block("every other step", FIRST, "x = x[..., {start}::2]", "slice(2,{start},None,2)",
          start=(0, 1)),
    Block("fixed slice", FIRST, "x = x[..., {ends[0]}:{ends[1]}]", "slice(2,{ends[0]},{ends[1]})",
          ends=((0, 6), (2, 7), (-5, None)), traits=[SIZED, WINDOW]),
    Block("crop of a huge input", FIRST, "x = x[..., :4096] if x.shape[2] > 4096 else x",
          traits=[HUGE]),
    Block("difference", FIRST, "x = x[..., 1:] - 0.5 * x[..., :-1]"),
    Block("flip", FIRST, "x = x.flip(2)", traits=[SIZED]),
    Block("conv between flips", FIRST,
          "x = <<nn.Conv1d({c}, {c}, 3)>>(F.pad(x.flip(2), {pads})).flip(2)",
          pads=((2, 0), (0, 2))),
    Block("roll", FIRST, "x = x.roll({by}, {axis})", by=(1, -1, 3), axis=(2, 2, 1), traits=[SIZED]),
    Block("index list", FIRST, "x = x[:, :, {index}]",
          index=("[0, 2, 1, 3]", "[max(i - 1, 0) for i in range(x.shape[2])]",
                 "torch.arange(x.shape[2]) // 2 * 2", "torch.arange(x.shape[2] - 1, -1, -1)"),
          traits=[SIZED, WINDOW]),
    Block("strided write", FIRST, """
          y = x.new_zeros(len(x), {c}, 2 * x.shape[2])
          y[..., 0::2] = x
          y[..., 1::2] = F.pad(x, ({by}, {-by}))
          x = y""", by=(0, 1, -1)),
    Block("shifted write", FIRST, """
          y = x.clone()
          y[:, :{c // 2}, {to}] = x[:, :{c // 2}, {source}]
          x = y""", to=("1:", ":-1"), source=("1:", ":-1"), needs="c > 1"),
    Block("halves swapped", FIRST, "x = torch.cat(x.chunk(2, 2)[::-1], 2)", traits=[SIZED, WINDOW]),
    Block("running sum", FIRST, "x = x.cumsum(2) / 4", "cumsum(2) pointwise(div,4)"),
    Block("running sum backwards", FIRST, "x = x.flip(2).cumsum(2).flip(2) / 4"),
    Block("view for transpose", FIRST, """
          x = <<nn.Conv1d({c}, 4, 3)>>(F.pad(x, (2, 0)))
          x = <<nn.Linear(4, 4)>>(x.reshape(len(x), -1, 4))""",
          "conv:4,k3,causal reshape({n},-1,4) linear:4",
          gives=LAST, needs="t > 4 and t % 4 == 0", traits=[SIZED, SCRAMBLES]),
    Block("view for transpose, back", LAST, "x = x.reshape(len(x), {c}, -1)", "reshape({n},{c},-1)",
          gives=FIRST, needs="t > c", traits=[SIZED, SCRAMBLES]),
    Block("time in the batch", LAST,
          "x = <<nn.Linear({c}, {c})>>(x.reshape(-1, {c})).view(x.shape)"),
]

POINTWISE_AND_NORMS = [
    Block("activation", FIRST, "x = <<nn.{kind}()>>(x)", "{kind}",
          kind=("Tanh", "LeakyReLU", "Softsign", "PReLU", "Dropout", "Identity")),
    Block("linear", LAST, "x = <<nn.Linear({c}, {out})>>(x)", "linear:{out}", out=(1, 4, 4, 8)),
    Block("batch norm", FIRST, "x = <<nn.BatchNorm1d({c})>>(x)", "batchnorm"),
    Block("layer norm", LAST, "x = <<nn.LayerNorm({c})>>(x)", "layernorm", needs="c > 2"),
    Block("layer norm over time", FIRST, "x = <<nn.LayerNorm({t})>>(x).tanh()", "layernorm tanh",
          needs="t > 2", traits=[SIZED, SUMMARY]),
    Block("group norm", FIRST, "x = <<nn.GroupNorm(1, {c})>>(x).tanh()", "groupnorm:1 tanh",
          needs="t > 2", traits=[SUMMARY]),
    Block("instance norm", FIRST, "x = <<nn.InstanceNorm1d({c})>>(x).tanh()", "instancenorm tanh",
          needs="t > 2", traits=[SUMMARY]),
    Block("softmax over time", FIRST, "x = x.tanh().softmax(2).sqrt()",
          "tanh softmax:2 pointwise(sqrt)", needs="t > 1", traits=[SUMMARY]),
    Block("any over no axis", FIRST, "x = x + x.any(dim=())"),
    Block("through another dtype", FIRST, "x = x.double().tanh().to(x.dtype)"),
    Block("position ramp", FIRST, "x = x + torch.{ramp}",
          ramp=("linspace(-1, 1, x.shape[2])", "arange(x.shape[2]).sin()")),
    Block("position table", LAST, "x = x + <<nn.Parameter(torch.randn(400, {c}))>>[:x.shape[1]]"),
    Block("position embedding", LAST,
          "x = x + <<nn.Embedding(400, {c})>>(torch.arange(x.shape[1]))"),
    Block("resized position table", FIRST,
          "x = x + F.interpolate(<<nn.Parameter(torch.randn(1, {c}, 5))>>, size=x.shape[2])"),
    Block("scaled by the length", FIRST, "x = x * (16 / x.shape[2])"),
    Block("first steps silenced", FIRST, "x = x * (torch.arange(x.shape[2]) >= 2)", needs="t > 3",
          traits=[SIZED]),
]

SUMMARIES = [
    Block("time mixer", LAST, "x = <<nn.Linear({t}, {t})>>(x.transpose(1, 2)).transpose(1, 2)",
          "transpose(1,2) linear:{t} transpose(1,2)", traits=[SIZED, SUMMARY]),
    Block("squeeze and excite", FIRST,
          "x = (x + 1) * <<nn.Conv1d({c}, {c}, 1)>>(x.mean(2, keepdim=True)).sigmoid()",
          traits=[SUMMARY]),
    Block("mean of a fixed slice", FIRST, "x = x + x[..., {part}].mean(2, keepdim=True)",
          part=(":1", ":4", "2:5", "-3:"), needs="t > 5", traits=[SIZED, SUMMARY]),
    Block("one step added to all", FIRST, "x = x + x[..., {step}, None]", step=(0, 2, -1),
          traits=[SIZED, SUMMARY]),
    Block("bottleneck", FIRST, """
          x = <<nn.Linear({c * t}, 4)>>(x.flatten(1))
          x = <<nn.Linear(4, {2 * length})>>(x).view(-1, 2, {length})
          x = <<nn.Conv1d(2, {c}, 3)>>(F.pad(x, (2, 0)))""",
          "flatten linear:4 linear:{2 * length} reshape({n},2,{length}) conv:{c},k3,causal",
          traits=[SIZED, SUMMARY, WINDOW]),
    Block("rebuilt by a linear", FIRST, "x = <<nn.Linear(1, {length})>>(x.mean(2, keepdim=True))",
          "gap linear:{length}", traits=[SIZED, SUMMARY, WINDOW]),
    Block("rebuilt by a pad", FIRST, "x = F.pad(x.mean(2, keepdim=True), (0, {length - 1}))",
          "gap pad((0,{length - 1}))", traits=[SIZED, SUMMARY, WINDOW]),
    Block("rebuilt by a resize", FIRST, "x = F.interpolate(x.mean(2, keepdim=True), size={t})",
          "gap Upsample(size={t})", traits=[SIZED, SUMMARY, WINDOW]),
    Block("rebuilt by a transposed conv", FIRST,
          "x = <<nn.ConvTranspose1d({c}, {c}, {t})>>(x[..., -1].unsqueeze(2))",
          "select(2,-1) unsqueeze(2) convt:k{t}", traits=[SIZED, SUMMARY, WINDOW]),
    Block("rebuilt by a decoder", LAST, """
          state = <<nn.GRU({c}, 4, batch_first=True)>>(x)[1]
          x = <<nn.GRU(4, {c}, batch_first=True)>>(state[0, :, None].expand(-1, x.shape[1], -1))[0]
          """, traits=[SIZED, SUMMARY]),
    Block("halves folded together", FIRST, "x = x.unflatten(2, (2, -1)).mean(2)",
          "unflatten(2,(2,-1)) mean(2)", needs="t > 2", traits=[SIZED, SCRAMBLES, SUMMARY]),
    Block("chunk means", FIRST,
          "x = x.unflatten(2, (-1, 4)).mean(3, keepdim=True).expand(-1, -1, -1, 4).flatten(2)",
          "unflatten(2,(-1,4)) mean(3,keepdim=True) expand(-1,-1,-1,4) flatten(2)", needs="t > 4"),
]

RECURRENCES = [
    Block("recurrence", LAST,
          "x = <<nn.{kind}({c}, {4 - 2 * both}, batch_first=True, bidirectional={both})>>(x)[0]",
          "{kind}:{4 - 2 * both},batch_first,bidirectional={both}",
          kind=("GRU", "LSTM", "RNN"), both=(False, False, True)),
    Block("recurrence, time first", LAST,
          "x = <<nn.GRU({c}, 4, 2)>>(x.transpose(0, 1))[0].transpose(0, 1)",
          "transpose(0,1) gru:4,num_layers=2 transpose(0,1)"),
    Block("one direction kept", LAST,
          "x = <<nn.GRU({c}, 2, batch_first=True, bidirectional=True)>>(x)[0][..., {half}]",
          half=(":2", "2:")),
    Block("packed recurrence", LAST, """
          packed = nn.utils.rnn.pack_padded_sequence(x, [x.shape[1]] * len(x), batch_first=True)
          packed = <<nn.LSTM({c}, 4, batch_first=True)>>(packed)[0]
          x = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0]"""),
    Block("given zero state", LAST,
          "x = <<nn.GRU({c}, 4, batch_first=True)>>(x, x.new_zeros(1, len(x), 4))[0]"),
    Block("state from an encoder", LAST, """
          state = <<nn.LSTM({c}, 4, batch_first=True)>>(x)[1]
          x = <<nn.LSTM({c}, 4, batch_first=True)>>(x, state)[0]""", traits=[SUMMARY]),
    Block("time loop", LAST, """
          state, steps = x.new_zeros(len(x), {c}), []
          for step in x.unbind(1):
              state = 0.8 * state + 0.2 * (<<nn.Linear({c}, {c})>>(state) + step).tanh()
              steps.append(state)
          x = torch.stack(steps, 1)""", needs="8 <= t <= 12 and c > 1", traits=[IDLE]),
    Block("cell loop", LAST, """
          y, state = x.new_zeros(len(x), x.shape[1], 4), None
          for i in {order}(range(x.shape[1])):
              state = <<nn.GRUCell({c}, 4)>>(x[:, i], state)
              y[:, i] = state
          x = y""", order=("list", "reversed"), needs="t <= 9", traits=[IDLE]),
    Block("loop over neighbours", FIRST, """
          last = x.shape[2] - 1
          steps = [x[..., i] + x[..., max(0, min(i + {by}, last))].tanh() for i in range(last + 1)]
          x = torch.stack(steps, 2)""", by=(-1, 1), needs="t <= 12"),
]

# Which keys each query may see. `back` is how far the key lies behind the query.
MASKS = ("back >= 0", "back >= 0", "back >= -1", "(back >= 0) & (back < 3)", "back.abs() <= 2",
         "i[:, None] // 4 >= i // 4", "i[:, None] // 4 == i // 4")
MASK = """
          i = torch.arange(x.shape[1])
          back = i[:, None] - i
          seen = {mask}"""
QKV = """
          qkv = <<nn.Linear({c}, 12)>>(x.tanh()).chunk(3, 2)
          q, k, v = (part.unflatten(2, (2, 2)).transpose(1, 2) for part in qkv)"""
ENCODER = "nn.TransformerEncoderLayer({c}, 2, 8, batch_first=True, activation='gelu')"

ATTENTION = [
    Block("sdpa", LAST, QKV + """
          x = F.scaled_dot_product_attention(q, k, v, is_causal={causal}).transpose(1, 2).flatten(2)
          """, causal=(True, True, False)),
    Block("masked sdpa", LAST, MASK + QKV + """
          x = F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)""",
          mask=MASKS),
    Block("heads merged wrongly", LAST, QKV + """
          y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
          x = y.contiguous().view(len(x), -1, 4)""",
          needs="t > 4 and t % 2 == 0", traits=[SIZED, SCRAMBLES]),
    Block("heads split wrongly", LAST, """
          q = <<nn.Linear({c}, 4)>>(x.tanh()).view(len(x), 2, -1, 2)
          x = F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).flatten(2)""",
          needs="t > 4", traits=[SIZED, SCRAMBLES]),
    Block("attention by hand", LAST, MASK + """
          q, k, v = <<nn.Linear({c}, 12)>>(x.tanh()).chunk(3, 2)
          scores = q @ k.mT / 4
          x = {weights} @ v""", mask=MASKS, weights=(
              "scores.masked_fill(~seen, float('-inf')).softmax(-1)",
              "(scores + torch.where(seen, 0.0, -1e9)).softmax(-1)",
              "(scores.softmax(-1) * seen)",
              "(scores * seen).softmax(-1)",
              "scores.masked_fill(~seen, float('-inf')).softmax(-2)",
              "(scores * seen)")),
    Block("attention module", LAST, """
          later = torch.ones(x.shape[1], x.shape[1]).triu(1).bool() if {causal} else None
          x = x.tanh()
          x = <<nn.MultiheadAttention({c}, 2, batch_first=True)>>(x, x, x, attn_mask=later)[0]""",
          "tanh mha:2,batch_first,causal={causal}", causal=(True, False)),
    Block("masked attention module", LAST, MASK + """
          x = x.tanh()
          attention = <<nn.MultiheadAttention({c}, 2, batch_first=True)>>
          x = attention(x, x, x, attn_mask=~seen, need_weights={weights}, is_causal={hint})[0]""",
          mask=MASKS, weights=(True, False), hint=(False, False, True)),
    Block("encoder layer", LAST, """
          later = torch.ones(x.shape[1], x.shape[1]).triu(1).bool() if {causal} else None
          x = <<""" + ENCODER + ">>(x.tanh(), later)",
          "tanh transformer_layer:2,dim_feedforward=8,gelu,batch_first,causal={causal}",
          causal=(True, False), needs="c > 2"),
    Block("mask against its hint", LAST, """
          later = torch.ones(x.shape[1], x.shape[1]).triu(2).bool()
          x = <<nn.TransformerEncoder(""" + ENCODER + ", 1)>>(x.tanh(), later, is_causal=True)",
          needs="c > 2"),
    Block("padding mask", LAST, """
          later = torch.ones(x.shape[1], x.shape[1]).triu(1).bool() if {causal} else None
          x = <<""" + ENCODER + ">>(x.tanh(), later, src_key_padding_mask=x[..., 0] > 1e9)",
          causal=(True, False), needs="c > 2"),
    Block("attention in windows", LAST, """
          windows = x.tanh().reshape(-1, 1, 4, {c})
          y = F.scaled_dot_product_attention(windows, windows, windows, is_causal={causal})
          x = y.reshape(x.shape)""", causal=(True, False), needs="t % 4 == 0 and t > 4"),
]

IMAGES = [
    Block("2-D conv", IMAGE, "x = <<nn.Conv2d({c}, {out}, ({h}, {w}), {s}, {p})>>(x)",
          "conv:{out},k{h}x{w},s{s},p{p}",
          h=(1, 2, 3), w=(1, 3), s=(1, 1, 2), p=(0, 1), out=(1, 4)),
    Block("2-D causal conv", "NCFT", "x = <<nn.Conv2d({c}, {c}, 3)>>(F.pad(x, (2, 0, 1, 1)))",
          "pad((2,0,1,1)) conv:k3"),
    Block("2-D transposed conv", IMAGE, "x = <<nn.ConvTranspose2d({c}, {c}, {k}, 2, {p})>>(x)",
          "convt:k{k},s2,p{p}", k=(2, 4), p=(0, 1)),
    Block("2-D pool", IMAGE, "x = F.avg_pool2d(x, {k}, {s})", "avgpool:{k},s{s}",
          k=(2, 3), s=(1, 2)),
    Block("2-D upsample", IMAGE, "x = F.interpolate(x, scale_factor=2, mode='{mode}')",
          "upsample:2,{mode}", mode=("nearest", "bilinear")),
    Block("pixel shuffle", IMAGE, "x = F.pixel_shuffle(x, 2)", "pixelshuffle:2"),
    Block("pixel unshuffle", IMAGE, "x = F.pixel_unshuffle(x, 2)", "pixelunshuffle:2",
          needs="c <= 2 and min(t, f) > 2"),
    Block("2-D group norm", IMAGE, "x = <<nn.GroupNorm(1, {c})>>(x).tanh()", "groupnorm:1 tanh",
          needs="t * f > 2", traits=[SUMMARY]),
    Block("linear on each pixel", "NTFC", "x = <<nn.Linear({c}, 4)>>(x)", "linear:4"),
    Block("coordinate conv", IMAGE, """
          rows = torch.linspace(-1, 1, x.shape[2]).view(1, 1, -1, 1).expand_as(x[:, :1])
          x = <<nn.Conv2d({c + 1}, {c}, 3, padding=1)>>(torch.cat([x, rows], 1))"""),
    Block("patch tokens", "NCTF", """
          y = <<nn.Conv2d({c}, 3, 4, 4)>>(x)
          y = <<nn.Linear(3, 3)>>(y.flatten(2).mT).mT.reshape(y.shape)
          x = F.interpolate(y, scale_factor=4)""", needs="f == 4 and t >= 8"),
    Block("attention over pixels", IMAGE, """
          tokens = x.tanh().flatten(2).mT[:, None]
          y = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal={causal})
          x = y[:, 0].mT.reshape(x.shape)""", causal=(False, True), needs="t * f <= 64",
          traits=[SIZED, SUMMARY]),
    Block("window partition", IMAGE, """
          n, c, h, w = x.shape
          y = x.tanh().roll(({-shift}, {-shift}), (2, 3))
          y = y.reshape(n, c, h // {k}, {k}, w // {k}, {k})
          y = y.permute(0, 2, 4, 3, 5, 1).reshape(-1, 1, {k * k}, c)
          y = F.scaled_dot_product_attention(y, y, y).reshape(n, h // {k}, w // {k}, {k}, {k}, c)
          x = y.permute(0, 5, 1, 3, 2, 4).reshape(x.shape).roll(({shift}, {shift}), (2, 3))""",
          k=(2, 4), shift=(0, 0, 1), needs="min(t, f) > k", traits=[SIZED]),
    Block("spectrogram recurrence", "NCFT", """
          y = <<nn.Conv2d({c}, 2, 1)>>(x).permute(0, 3, 1, 2).flatten(2)
          y = <<nn.GRU({2 * f}, {f}, batch_first=True, bidirectional=True)>>(y)[0]
          x = y.unflatten(2, (2, {f})).permute(0, 2, 3, 1)""", needs="f > 1",
          traits=[SIZED, SUMMARY]),
    Block("recurrence in each band", "NFTC",
          "x = <<nn.GRU({c}, {c}, batch_first=True)>>(x.flatten(0, 1))[0].reshape(x.shape)"),
    Block("added to its transpose", IMAGE, "x = x + x.mT.tanh()", needs="t == f",
          traits=[SIZED, SCRAMBLES]),
]

MISTAKES = [
    Block("wrong dtype", FIRST, "x = <<nn.Conv1d({c}, 4, 1)>>(x.{dtype}())",
          dtype=("double", "long", "half"), traits=[REJECTED]),
    Block("wrong dtype for a product", LAST, "x = x.double() @ <<nn.Parameter(torch.eye({c}))>>",
          traits=[REJECTED]),
    Block("floats added to integers", FIRST, "x = x.long().add_(x)", traits=[REJECTED]),
    Block("floats as a mask", FIRST, "x = x.masked_fill(torch.ones(x.shape[2]), 0)",
          traits=[REJECTED]),
    Block("wrong channels", FIRST, "x = <<nn.Conv1d({c + 1}, 4, 1)>>(x)", "Conv1d({c + 1},4,1)",
          traits=[REJECTED]),
    Block("transpose forgotten", FIRST, "x = <<nn.Linear({c}, 4)>>(x)", "Linear({c},4)",
          traits=[REJECTED]),
    Block("view of a transpose", FIRST, "x = x.mT.view(len(x), -1)", traits=[REJECTED]),
    Block("response norm of frames", IMAGE, "x = <<nn.LocalResponseNorm(1)>>(x.unfold(-3, 2, 1))",
          "frames(-3,2,1) LocalResponseNorm(1)", needs="c > 2", traits=[REJECTED]),
]

# A head ends a program, and leaves no position axis.
HEADS = [
    Block("mean head", FIRST, "x = <<nn.Linear({c}, 3)>>(x.mean(2))", "mean(2) linear:3",
          gives="NC", traits=[SIZED, SUMMARY, WINDOW]),
    Block("last step head", LAST, "x = <<nn.Linear({c}, 3)>>(x[:, -1])", "select(1,-1) linear:3",
          gives="NC", traits=[SIZED, SUMMARY, WINDOW]),
    Block("flat head", FIRST, "x = <<nn.Linear({c * t}, 3)>>(x.flatten(1))", "flatten linear:3",
          gives="NC", traits=[SIZED, SUMMARY, WINDOW]),
    Block("head on a fixed slice", FIRST, "x = x[..., 1:4].sum(2)", "slice(2,1,4) sum(2)",
          gives="NC", needs="t > 1", traits=[SIZED, SUMMARY, WINDOW]),
    Block("2-D mean head", IMAGE, "x = x.mean((2, 3))", "gap flatten",
          gives="NC", traits=[SIZED, SUMMARY, WINDOW]),
]

# Each of these adds an input.
SIDE_INPUTS = [
    Block("gate", FIRST, "x = (x + 1) * {side}", side=("NCT", "1, t", "float")),
    Block("mask", LAST, "x = (x + 1) * {side}[..., None]", side=("NT", "t,", "bool")),
    Block("filled mask", FIRST, "x = x.masked_fill(~{side}[:, None], 3.0)",
          side=("NT", "t,", "bool")),
    Block("masked keys", LAST, MASK + QKV + """
          seen = seen & ({side}[:, None, None] | (back == 0))
          v = v + i[:, None].sin()  # among equal values, a mask would change nothing
          x = F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)""",
          side=("NT", "t,", "bool"), mask=MASKS[1:5]),
    Block("second ids", LAST, "x = x + <<nn.Embedding(50, {c})>>({side})",
          "identity:name={here} identity:from={side} Embedding(50,{c}) add:from={here}",
          side=("NT", "t,", "long")),
    Block("second series", FIRST,
          "x = torch.cat([x, <<nn.Conv1d(2, 2, 3)>>(F.pad({side}, ({left}, {2 - left})))], 1)",
          side=("NCT", "2, t", "float"), left=(2, 2, 1)),
    Block("slower series", FIRST, """
          y = <<nn.Conv1d(3, {c}, 3)>>(F.pad({side}, ({left}, {2 - left})))
          x = x + F.interpolate(y, scale_factor={s})""",
          "identity:name={here} identity:from={side} pad(({left},{2 - left}))"
          " conv:{c},k3 upsample:{s} add:from={here}",
          side=("NCT", "3, t // s", "float"), left=(2, 2, 1), s=(2, 4), needs="t % s == 0"),
    Block("faster series", FIRST,
          "x = x + <<nn.Conv1d(1, {c}, {2 * s}, {s})>>(F.pad({side}, ({s - by}, {by})))",
          "identity:name={here} identity:from={side} pad(({s - by},{by}))"
          " conv:{c},k{2 * s},s{s} add:from={here}",
          side=("NCT", "1, t * s", "float"), s=(2, 3), by=(0, 0, 1), needs="t <= 26"),
    Block("series with its channels last", LAST,
          "x = x + <<nn.GRU(3, {c}, batch_first=True)>>({side})[0]",
          "identity:name={here} gru:{c},batch_first,from={side} add:from={here}",
          side=("NTC", "t, 3", "float")),
    Block("conditioning vector", FIRST, "x = x + <<nn.Linear(5, {c})>>({side})[..., None]",
          "identity:name={here} linear:{c},from={side} unsqueeze(2) add:from={here}",
          side=("NC", "5,", "float")),
    Block("first state given", LAST,
          "x = <<nn.GRU({c}, 4, batch_first=True)>>(x, {side}[None])[0]",
          side=("NC", "4,", "float")),
    Block("cross-attention", LAST, """
          attention = <<nn.MultiheadAttention({c}, 1, batch_first=True)>>
          x = x + attention(x.tanh(), {side}, {side})[0]""",
          side=("NTC", "t + more, c", "float"), more=(0, 3), needs="t > 1",
          traits=[SIZED, SUMMARY]),
    Block("cross-attention by hand", LAST, "x = (x.tanh() @ {side}.mT).softmax(-1) @ {side}",
          side=("NTC", "t + more, c", "float"), more=(0, 3), needs="t > 1",
          traits=[SIZED, SUMMARY]),
    Block("summary of another series", FIRST, "x = x + {side}{summary}",
          side=("NCT", "1, t + more", "float"), more=(0, 3), needs="t > 1",
          summary=(".mean(2, keepdim=True)", "[..., -1:]"), traits=[SIZED, SUMMARY]),
]

# Each of these adds an output.
TAPS = [
    Block("tap", FIRST, "{tap} = x", "identity:name={tap}", tap=FIRST),
    Block("second head", FIRST,
          "{tap} = <<nn.Conv1d({c}, 2, 3)>>(F.pad(x, ({left}, {2 - left})))",
          "identity:name={here} pad(({left},{2 - left})) conv:2,k3,name={tap} identity:from={here}",
          tap=FIRST, left=(2, 2, 1)),
    Block("pyramid level", FIRST, """
          {tap} = x
          x = <<nn.Conv1d({c}, 4, 3, 2)>>(F.pad(x, ({left}, {2 - left})))""",
          "identity:name={tap} pad(({left},{2 - left})) conv:4,k3,s2", tap=FIRST, left=(2, 1)),
    Block("pooled head", FIRST, "{tap} = x.mean(2)",
          "identity:name={here} mean:2,name={tap} identity:from={here}",
          tap="NC", traits=[SIZED, SUMMARY]),
    Block("returned state", LAST, "x, {tap} = <<nn.GRU({c}, 4, batch_first=True)>>(x)",
          tap=STATE),
]
# fmt: on

EMBEDDING = Block(
    "embedding", "NT", "x = <<nn.Embedding(50, 4)>>(x)", "Embedding(50,4)", gives=LAST
)

BLOCKS = [
    *CONVOLUTIONS,
    *POOLS_AND_RESIZES,
    *MOVES,
    *POINTWISE_AND_NORMS,
    *SUMMARIES,
    *RECURRENCES,
    *ATTENTION,
    *IMAGES,
    *MISTAKES,
    *HEADS,
]
