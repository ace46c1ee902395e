"""Regions written in `prim` ops, which reach what captured programs seldom do."""

import itertools
import math

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Region

from fulgurite import targets
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.fusion.outlining import outline_kernels
from fulgurite.dialects.nvfuser import DATA_TYPES
from fulgurite.dialects.prim.base import BITS, COMPUTED, FLOATS, NUMBERS
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.types import SCALAR_DTYPES, scalar_type, tensor_type
from fulgurite.ir.value import Value

s0, s1 = sizes.symbol("s0"), sizes.symbol("s1")
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -1.0, 0.1, 3.0]


@attrs.frozen
class Input:
    """A tensor operand. Without `values` it is random."""

    shape: tuple
    dtype: torch.dtype = torch.float32
    strides: tuple | None = None
    values: list | None = None

    @property
    def layout(self):
        return self.strides or layouts.dense_strides(self.shape)

    def make(self, symbols, device):
        shape, strides = (
            [sizes.evaluate(n, symbols) for n in ns] for ns in (self.shape, self.layout)
        )
        if self.values is not None:
            return torch.tensor(self.values, device=device).to(self.dtype).view(shape)
        length = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        storage = torch.randn(length, device=device) * 3
        storage = storage > 0 if self.dtype == torch.bool else storage.to(self.dtype)
        return storage.as_strided(shape, strides)


@attrs.frozen
class PrimCase:
    """`body` takes a `Value` for each input; a number among them is a symbolic scalar."""

    body: object
    inputs: tuple
    symbols: tuple = ({"s0": 5, "s1": 3}, {"s0": 2, "s1": 7})
    # The order in memory of the dimensions of each result.
    order: tuple | None = None

    def kernel(self, target, device="cpu"):
        """After the passes of the target, in a module whose @main launches it."""

        def type_of(x):
            if isinstance(x, Input):
                return tensor_type(x.shape, x.dtype, torch.device(device))
            return scalar_type(SCALAR_DTYPES[type(x)], static=False)

        module, types = ModuleOp([]), [type_of(x) for x in self.inputs]
        outer, inner = Block(arg_types=types), Block(arg_types=types)
        with Builder(module, inner):
            results = self.body(*map(Value, inner.args))
        results = [results] if isinstance(results, Value) else list(results)
        inner.add_op(fusion.yield_.create([results], ()))
        region = fusion.region.create([list(map(Value, outer.args))], [x.type for x in results])
        region.add_region(Region(inner))
        read = tuple(x.layout if isinstance(x, Input) else None for x in self.inputs)
        written = tuple(layouts.dense_strides(x.shape, self.order) for x in results)
        region.attributes[layouts.STRIDES] = LiteralAttr.of(read)
        region.attributes[layouts.RESULT_STRIDES] = LiteralAttr.of(written)
        region.attributes[fusion.TARGET] = StringAttr(target.name)
        outer.add_ops([region, ReturnOp(*region.results)])
        functions.add_function(module, "main", outer)
        outline_kernels(module)
        (kernel,) = fusion.kernels(module)
        return targets.run_passes(kernel, target.passes)

    def operands(self, symbols, device="cpu"):
        return [x.make(symbols, device) if isinstance(x, Input) else x for x in self.inputs]


def case(body, *inputs, **options):
    return PrimCase(body, inputs, **options)


def _samples(dtype):
    return SPECIAL if dtype.is_floating_point else [0, 1, -1, 2, -7, 7, 100]


def _vector(values, dtype):
    return Input((len(values),), dtype, values=list(values))


def _supported(dtypes):
    return [dtype for dtype in dtypes if dtype in DATA_TYPES]


def _unary(op, dtype):
    return case(op, _vector(_samples(dtype), dtype))


def _binary(op, dtype):
    """Every pair of samples, then constants and a symbolic scalar on either side."""
    divides = op in (prim.div, prim.rem) and not dtype.is_floating_point
    samples = [x for x in _samples(dtype) if x or not divides]
    constants = (
        [0.1, -0.0, 2] if dtype.is_floating_point else [True] if dtype == torch.bool else [-3]
    )

    def body(a, b, k):
        return [op(a, b), *(x for c in (*constants, k) for x in (op(a, c), op(c, b)))]

    left, right = zip(*itertools.product(samples, samples), strict=True)
    return case(body, _vector(left, dtype), _vector(right, dtype), constants[0])


def _pointwise_cases():
    floats = "floor ceil trunc round sqrt rsqrt erf exp exp2 expm1 log log2 log10 log1p"
    floats += " sin cos tan asin acos atan sinh cosh tanh"
    for make, names, dtypes in (
        (_unary, floats, FLOATS),
        (_unary, "neg abs sign", NUMBERS),
        (_unary, "not_", BITS),
        (_binary, "add sub mul div rem", NUMBERS),
        (_binary, "pow atan2 copysign", FLOATS),
        (_binary, "maximum minimum eq ne lt le gt ge", COMPUTED),
        (_binary, "and_ or_ xor", BITS),
    ):
        for name, dtype in itertools.product(names.split(), _supported(dtypes)):
            yield f"{name}-{DATA_TYPES[dtype]}", make(getattr(prim, name), dtype)


def _moves(x, y):
    one = x.dtype == torch.bool or 1
    return (
        prim.cat([x, y, prim.broadcast(prim.slice(y, 1, 1, 2), (s0, 3))], 1),
        prim.pad(x, 0, 1, s1, one),
        prim.slice(x, 0, 1, s0),
        prim.slice(x, 1, 1, 6, 2),
        prim.permute(x, [1, 0]),
        prim.reshape(x, (2 * s0, 3)),
        prim.full(one, (s1, 2), x.dtype, x.device),
    )


def _cases_by_dtype():
    for dtype, name in DATA_TYPES.items():
        x = Input((s0, 6), dtype)
        yield f"cast-{name}", case(lambda x: [prim.cast(x, to) for to in DATA_TYPES], x)
        yield f"moves-{name}", case(_moves, x, Input((s0, 2), dtype))
        chains = lambda x: [x.to(a).to(b) for a, b in itertools.permutations(DATA_TYPES, 2)]
        values = [0, 1, -3, 257, 2049] + [0.3, -2.7, 1e-9] * dtype.is_floating_point
        yield f"casts-{name}", case(chains, _vector(values, dtype))
        if dtype in COMPUTED:
            extrema = lambda x: (prim.amax(x, [1]), prim.amin(x, [0]), prim.amax(x, [0, 1]))
            choices = lambda c, a, b: (prim.where(c, a, b), prim.where(c, True, b))
            yield f"extrema-{name}", case(extrema, x)
            yield f"where-{name}", case(choices, Input((s0, 6), torch.bool), x, x)


def _repeated(x):
    """Every op that does not broadcast by itself, along a dimension that only repeats."""
    wide = prim.broadcast(x, (s1, s0, 4))
    return (
        *(prim.sum(wide, dims) for dims in ([0], [0, 1], [2], [0, 1, 2])),
        prim.amax(wide, [0, 2]),
        prim.reshape(wide, (s0 * s1, 2, 2)),
        prim.reshape(wide, (s1, 4 * s0)),
        prim.slice(wide, 2, 1, 3),
        prim.pad(wide, 2, 1, 0, 7.0),
        prim.cat([wide, prim.exp(wide)], 0),
        prim.permute(wide, [2, 0, 1]),
    )


def _gathers(x, rows, columns):
    row = prim.slice(x, 0, 0, 1)
    return (
        prim.gather(x, 0, prim.broadcast(rows, (3, 4))),
        prim.gather(x, 1, columns),
        prim.gather(prim.exp(x - prim.amax(x, [1]) + row).to(torch.float16), 1, columns),
        prim.gather(x, 1, prim.broadcast(prim.slice(columns, 1, 0, 1), (3, 5))),
        prim.gather(prim.broadcast(row, (3, 4)), 1, columns),
        prim.gather(prim.broadcast(row, (3, 4)), 0, prim.broadcast(rows, (3, 4))),
        prim.gather(x, 0, prim.full(2, (2, 4), torch.int64, x.device)),
    )


def _shrinking(x):
    """Sizes that are 0 or 1 for some values of the symbols."""
    rest = prim.slice(x, 0, 2, s0)
    return (
        prim.exp(rest),
        prim.sum(rest, [0]),
        prim.reshape(rest, (s0 * s1 - 2 * s1,)),
        prim.cat([rest, x], 0),
        prim.pad(rest, 0, 1, 0, 2.0),
        prim.iota(sizes.call("floordiv", s0, 2), x.device),
    )


def _draws(seed):
    return [prim.uniform(seed, shape) for shape in ((), (1,), (s0, 1, 4, s1))]


def _aliases(x, single):
    y = prim.exp(x)
    return x, prim.cast(x, x.dtype), y, y, prim.reshape(y, (4 * s0,)), single, single


def _scalars(x, h, count, factor, flag):
    return (
        x * count * factor * flag * (s0 + s1),
        x / sizes.call("sqrt", s0),
        prim.full(factor, (2,), torch.bfloat16, x.device),
        prim.pad(h, 0, 1, 1, factor),
        prim.full(count, (), torch.int32, x.device),
    )


def _squares(x, row):
    """Of columns that are too long to stay on chip, also where they only repeat."""
    deviations = (y - prim.sum(y, [0]) / 1100 for y in (x, prim.broadcast(row, x.shape)))
    return [prim.sum(each * each, [0]) for each in deviations]


def _equal_results(x):
    """Each pair is written as the same calls."""
    flat, a, b = prim.reshape(x, (120,)), prim.gt(x, 0), prim.lt(x, 2)
    return -x, 0 - flat, prim.sum(x, [0, 1]), prim.sum(flat, [0]), a | b, prim.maximum(a, b)


_twice = lambda x: x * 2
PRIM_CASES = {
    **dict(_pointwise_cases()),
    **dict(_cases_by_dtype()),
    "sum": case(
        lambda *xs: [prim.sum(x, [0, 2]) for x in xs],
        Input((s0, 3, 4)),
        Input((2, 1, 1), torch.int64),
    ),
    "extrema-of-nan": case(
        lambda x: (prim.amax(x, [1]), prim.amin(x, [1])), Input((4, 3), values=SPECIAL)
    ),
    "cat-of-special-values": case(lambda x: prim.cat([x, -x], 0), _vector(SPECIAL, torch.float32)),
    "rounding-cast": case(lambda x: x.to(torch.bfloat16).to(torch.float32), Input((s0, 4))),
    "unit-reshapes": case(
        lambda x: [prim.reshape(x, shape) for shape in ((s0, 4), (1, s0, 4, 1), (s0, 4, 1))],
        Input((s0, 1, 4)),
    ),
    "one-row": case(lambda x: x - prim.slice(x, 0, s0 - 1, s0), Input((s0, s1))),
    "repeated": case(_repeated, Input((s0, 1))),
    "gathers": case(
        _gathers,
        Input((3, 4)),
        Input((3, 1), torch.int64, values=[2, 0, 2]),
        Input((3, 2), torch.int64, values=[3, 0, 1, 1, 2, 0]),
    ),
    "shrinking": case(
        _shrinking, Input((s0, s1)), symbols=tuple({"s0": n, "s1": 3} for n in (6, 3, 2, 4))
    ),
    "empty": case(lambda x: (prim.exp(x), prim.sum(x, [0])), Input((0, 3))),
    "only-empty": case(prim.exp, Input((0, 3))),
    "iota": case(lambda x: [prim.iota(n, x.device) for n in (1, 4, s0 * s1)], Input((s0,))),
    "uniform": case(_draws, Input((), torch.int64, values=[-(2**63) + 12345])),
    "aliases": case(_aliases, Input((s0, 4)), Input(())),
    "scalars": case(_scalars, Input((s0,)), Input((3,), torch.bfloat16), 3, 0.1, True),
    "deviations": case(_squares, Input((1100, s0)), Input((s0,))),
    "equal-results": case(_equal_results, Input((6, 20), torch.int64)),
    "view-of-totals": case(lambda x: prim.permute(prim.sum(x, [0]), [2, 0, 1]), Input((16, 7, 9))),
    "transposed": case(_twice, Input((s0, s1), strides=(1, s0))),
    "with-gaps": case(_twice, Input((s0, 1, 4), strides=(24, 5, 2))),
    "overlapping": case(_twice, Input((s0, 4), strides=(1, 1))),
    "stride-0": case(lambda x: (x * 2, prim.sum(x, [0])), Input((s0, 3, 4), strides=(0, 1, 0))),
    "channels-last": case(
        lambda x, y: (x + y, prim.sum(x, [0, 2, 3])),
        Input((2, 3, s0, 4), strides=(12 * s0, 1, 12, 3)),
        Input((2, 3, s0, 4)),
        order=(0, 2, 3, 1),
    ),
}
