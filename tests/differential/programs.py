"""Small random programs over the operators that batchrules rewrites or fuses.

A program is Python source, so that a failure can be read. Its state is one tensor `x` of shape
[N, C, T], and every layer keeps that shape, so that it can be a residual.
"""

import torch
import torch.nn.functional as F


def strided(tensor, layout):
    """The same values elsewhere in memory, or for "expanded" the first slice throughout."""
    if layout == "reversed":
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    if layout == "gaps":
        return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]
    return tensor[:1].expand_as(tensor) if layout == "expanded" else tensor


class Program:
    def __init__(self, random, dtype):
        self.random, self.dtype = random, dtype
        self.shape = [self.pick(1, 1, 2, 3), self.pick(2, 3, 4, 8, 18), self.pick(1, 3, 4, 6, 17)]
        self.arguments, self.constants = [self.tensor(*self.shape)], []
        layers = random.choices(LAYERS, k=self.pick(1, 1, 2, 2, 3))
        # Flash attention, PyTorch's too, loses digits to a large mean that the formula keeps.
        offset = 0 if attention in layers else 100
        # x is never the caller's own tensor, which nothing may write.
        self.lines = [self.pick("x = p[0] * 1", "x = p[0].tanh() * 2", f"x = p[0] + {offset}")]
        for layer in layers:
            self.add_view()
            self.add_layer(layer)
        self.source = "\n    ".join(["def program(*p):", *self.lines, "return x"])

    def function(self, **replaced):
        names = {"torch": torch, "F": F, "c": self.constants} | replaced
        exec(self.source, names)
        return names["program"]

    def pick(self, *choices):
        return self.random.choice(choices)

    def tensor(self, *shape, scale=1.0):
        layout = self.pick(*["contiguous"] * 6, "reversed", "reversed", "gaps", "expanded")
        return strided((torch.randn(shape) * scale).to(self.dtype), layout)

    def constant(self, tensor):
        self.constants.append(tensor)
        return f"c[{len(self.constants) - 1}]"

    def parameter(self, *shape, scale=1.0):
        """An argument, which the transforms may batch or differentiate, and which may be tied."""
        alike = [i for i, each in enumerate(self.arguments) if each.shape == shape]
        if alike and self.random.random() < 0.2:
            return f"p[{self.pick(*alike)}]"
        self.arguments.append(self.tensor(*shape, scale=scale))
        return f"p[{len(self.arguments) - 1}]"

    def optional(self, *shape):
        return self.parameter(*shape) if self.random.random() < 0.7 else "None"

    def add_view(self):
        kind = self.pick(None, None, None, "transpose", "channels last", "step")
        if kind == "transpose":
            a, b = self.random.sample(range(3), 2)
            self.shape[a], self.shape[b] = self.shape[b], self.shape[a]
            self.lines.append(f"x = x.transpose({a}, {b})")
        elif kind == "channels last":
            self.lines.append("x = x.mT.contiguous().mT")
        elif kind == "step":
            self.shape[2] = (self.shape[2] + 1) // 2
            self.lines.append("x = x[..., ::2]")

    def add_layer(self, layer):
        self.lines.append(f"y = {layer(self, *self.shape)}")
        uses = "x = y", "x = x + y", "x += y", "x += y", "x = y.add_(x)", "x = y.mul_(2).tanh()"
        self.lines.append(self.pick(*uses))


def linear(p, n, c, t):
    return f"F.linear(x, {p.parameter(t, t, scale=t**-0.5)}, {p.optional(t)})"


def product(p, n, c, t):
    left, right = p.parameter(c, c, scale=c**-0.5), p.parameter(t, t, scale=t**-0.5)
    return p.pick(
        f"{left} @ x",
        f"x @ {right}",
        f"x @ x.mT @ x / {c * t}",
        f"torch.baddbmm(x, x, {right}.expand({n}, -1, -1), beta=0.5, alpha=2)",
        f"torch.addmm({right}[0], x.flatten(0, 1), {right}).view_as(x)",
    )


def sparse_product(p, n, c, t):
    matrix = (torch.randn(c, c) * (torch.rand(c, c) < 0.5)).to(p.dtype)
    matrix = p.constant(p.pick(matrix.to_sparse, matrix.to_sparse_csr)())
    return f"{p.pick('torch.mm', 'torch.sparse.mm')}({matrix}, x[0]) + x"


def convolution(p, n, c, t):
    groups, size, dilation = p.pick(1, 1, c), p.pick(1, 3, 3), p.pick(1, 1, 2, 9)
    kind, rank = p.pick("conv", "conv", "conv_transpose"), p.pick(1, 2)
    weight = p.parameter(c, c // groups, *[size] * rank, scale=(c // groups * size) ** -0.5)
    options = f"padding={dilation * (size // 2)}, dilation={dilation}, groups={groups}"
    image, back = ("x", "") if rank == 1 else ("x.unsqueeze(2)", ".squeeze(2)")
    return f"F.{kind}{rank}d({image}, {weight}, {p.optional(c)}, {options}){back}"


def row_norm(p, n, c, t):
    row = p.pick((t,), (c, t))
    if p.pick(True, False):
        return f"F.rms_norm(x, {row}, {p.optional(*row)}, 0.1)"
    return f"F.layer_norm(x, {row}, {p.optional(*row)}, {p.optional(*row)}, 0.1)"


def channel_norm(p, n, c, t):
    affine = f"{p.optional(c)}, {p.optional(c)}"
    mean, variance = (p.constant((torch.rand(c) + 0.5).to(p.dtype)) for _ in range(2))
    return p.pick(
        f"F.group_norm(x, {p.pick(1, c, 2 - c % 2)}, {affine}, 0.1)",
        f"F.batch_norm(x, None, None, {affine}, True, eps=0.1)",
        f"F.batch_norm(x, {mean}, {variance}, {affine})",
        f"F.instance_norm(x, None, None, {affine}, eps=0.1)",
    )


def activation(p, n, c, t):
    scaled = p.pick("x", "x", "x * 200")
    return p.pick(
        f"F.prelu(x, {p.parameter(p.pick(1, c))})",
        f"F.{p.pick('silu', 'mish')}({scaled})",
        f"F.{p.pick('silu', 'mish')}(x * 1, inplace=True)",
        f"F.{p.pick('softmax', 'log_softmax')}({scaled}, {p.pick(1, 2)})",
        "F.max_pool2d(x, 3, 1, 1)",
        "F.gelu(x)",
    )


def attention(p, n, c, t):
    query = p.pick("x", "x[None]", "x[:, None]")
    key = p.pick(query, f"{query} * {p.parameter(t)}")
    hidden = torch.rand(c, c) < 0.3
    hidden[-1] = p.pick(True, False)
    lowest = p.pick(max(-1e9, torch.finfo(p.dtype).min), torch.finfo(p.dtype).min, -torch.inf)
    added = torch.zeros(c, c, dtype=p.dtype).masked_fill(hidden, lowest)
    mask = p.pick(p.constant(~hidden), p.constant(added), p.parameter(c, c)) + p.pick("", "[None]")
    option = p.pick("scale=0.3", "is_causal=True", mask, mask, mask)
    return f"F.scaled_dot_product_attention({query}, {key}, {query}, {option}).view_as(x)"


def recurrence(p, n, c, t):
    kind, gates = p.pick(("lstm", 4), ("gru", 3), ("rnn_tanh", 1))
    scale = p.pick(1, 1, 1, 300) * t**-0.5  # The last shuts most gates, or opens them fully.
    weights = [p.parameter(gates * t, t, scale=scale), p.parameter(gates * t, t, scale=t**-0.5)]
    weights += [p.parameter(gates * t) for _ in range(p.pick(0, 2))]
    listed, state = ", ".join(weights), p.pick("x[:, 0]", p.parameter(n, t))
    if p.pick(True, False, False):
        states, first = (f"({state}, {state})", "[0]") if kind == "lstm" else (state, "")
        return f"torch.{kind}_cell(x[:, -1], {states}, {listed}){first}[:, None] + x"
    states = f"({state}[None], {state}[None])" if kind == "lstm" else f"{state}[None]"
    options = f"{len(weights) == 4}, 1, 0.0, True, False, True"
    return f"torch.{kind}(x, {states}, [{listed}], {options})[0]"


def indexing(p, n, c, t):
    index = p.constant(torch.randperm(t)[: p.pick(1, t)])
    rows = p.constant(torch.randint(5, (n, c)))
    return p.pick(
        f"(x * 1).index_fill_(2, {index}, {p.pick('0.5', 'x.mean()')})",
        f"(x * 1).put_({index}, x.take({index} - 1), {p.pick(True, False)})",
        f"(x * 1).index_add_(2, {index}, x[..., {index}])",
        f"F.embedding({rows}, {p.parameter(5, t)}) + x",
    )


def reduction(p, n, c, t):
    labels = p.constant(torch.randint(c, (n, t)))
    return "x + " + p.pick(
        f"F.cross_entropy(x, {labels}, label_smoothing={p.pick(0.0, 0.2)})",
        f"torch.pdist(x[0], {p.pick(1, 2, 3)}).sum() / {c * c}",
        f"torch.det(x[0] @ x[0].mT / {100 * c * t} + torch.eye({c}, dtype=x.dtype))",
    )


LAYERS = (
    *[linear, convolution, row_norm, channel_norm, activation, attention] * 2,
    *[product, sparse_product, recurrence, indexing, reduction],
)
