"""The one table of what we know about ATen's ops besides their schemas."""

import enum
import functools
import itertools

from fulgurite.dialects import prim
from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.operator import Operator
from fulgurite.ir.value import Value

# On an ATen op that a kernel could compute: a pass has chosen to leave it to the library.
LIBRARY_CALL = "torch.library_call"


class Fact(enum.Flag):
    # A tuned library does it better than a generated kernel would.
    LIBRARY = enum.auto()
    # Strides cannot affect its values.
    ANY_LAYOUT = enum.auto()
    # It reads the types of its operands, but not their elements.
    ONLY_SHAPES = enum.auto()
    # On integers it fails at a zero.
    DIVIDES = enum.auto()
    # These three do far more than read their operands once.
    MATMUL = enum.auto()
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()
    # With dropout, its backward looks for the seed on the host, unless a CUDA graph is capturing.
    HOST_SEED = enum.auto()
    # A matmul whose first operand is added to the result.
    ADDS = enum.auto()
    # Even on the CPU, its threads may add to one element in any order.
    ATOMIC = enum.auto()
    # It copies or converts elements, and does no arithmetic on them.
    MOVES = enum.auto()
    # It reads no more of its first operand than it gives.
    LOOKS_UP = enum.auto()
    # On the CPU it has a kernel for images whose channels are last, which keeps them there.
    CHANNELS_LAST = enum.auto()


def _joined(*parts: str) -> list[str]:
    """Each way to pick one of the alternatives, between bars, from each part."""
    return ["".join(picked) for picked in itertools.product(*(part.split("|") for part in parts))]


_MATMUL = Fact.MATMUL | Fact.LIBRARY | Fact.ANY_LAYOUT
_BOTH_WAYS, _RANKS = "|_backward", "1d|2d|3d"
_ROWS: dict[Fact, list[str]] = {
    _MATMUL: _joined("mm|bmm|mv|dot|linear"),
    _MATMUL | Fact.ADDS: _joined("addmm|baddbmm|addbmm|addmv"),
    Fact.CONVOLUTION | Fact.LIBRARY: [
        *_joined("convolution", _BOTH_WAYS, "|_overrideable"),
        *_joined("cudnn|miopen", "_convolution", "|_transpose|_relu|_add_relu"),
        *_joined("|mkldnn|_nnpack_spatial|miopen_depthwise", "_convolution"),
    ],
    Fact.ATTENTION | Fact.LIBRARY: [
        *_joined("_scaled_dot_product_", "flash|cudnn", "_attention", _BOTH_WAYS),
        *_joined("_scaled_dot_product_", "flash_attention_for_cpu", _BOTH_WAYS),
        *_joined("_scaled_dot_product_", "fused_attention_overrideable", _BOTH_WAYS),
        *_joined("_flash|_cudnn", "_attention", "_forward|_backward"),
        "_native_multi_head_attention",
    ],
    Fact.ATTENTION | Fact.LIBRARY | Fact.HOST_SEED: [
        *_joined("_scaled_dot_product_efficient_attention", _BOTH_WAYS),
        *_joined("_efficient_attention", "_forward|_backward"),
    ],
    Fact.LIBRARY: [
        *_joined("embedding_dense_backward|cumsum|sort|topk"),
        *_joined("avg|_adaptive_avg|adaptive_max|fractional_max", "_pool", _RANKS, _BOTH_WAYS),
        *_joined("max_pool", _RANKS, "|_with_indices", _BOTH_WAYS),
        *_joined("upsample_nearest|_upsample_nearest_exact", _RANKS, _BOTH_WAYS),
        *_joined("upsample_", "linear1d|bilinear2d|bicubic2d|trilinear3d", _BOTH_WAYS),
        *_joined("_upsample_", "bilinear2d|bicubic2d|lanczos2d", "_aa", _BOTH_WAYS),
    ],
    Fact.CHANNELS_LAST: [
        *_joined("convolution|avg_pool2d|_adaptive_avg_pool2d|adaptive_max_pool2d", _BOTH_WAYS),
        *_joined("max_pool2d_with_indices|_upsample_nearest_exact2d", _BOTH_WAYS),
        *_joined("upsample_", "nearest2d|bilinear2d|bicubic2d", _BOTH_WAYS),
    ],
    Fact.ANY_LAYOUT: [
        *_joined("_to_copy|clone|copy_|cat|embedding|sum|mean|amax|amin|constant_pad_nd"),
        *_joined("slice|select", "_backward|_scatter"),
    ],
    Fact.ANY_LAYOUT | Fact.ONLY_SHAPES: [
        *_joined("zeros|ones|full|empty", "_like"),
        *_joined("new_", "zeros|ones|full"),
    ],
    Fact.ONLY_SHAPES: _joined("rand_like|randn_like|randint_like|new_empty|new_empty_strided"),
    Fact.ATOMIC: _joined("index_put|_index_put_impl|_unsafe_index_put|put", "|_"),
    Fact.DIVIDES: _joined("div|floor_divide|fmod|remainder"),
    Fact.MOVES: [
        *_joined("_to_copy|clone|copy_|copy|cat|stack|constant_pad_nd|flip|roll|repeat"),
        *_joined("slice|select", "_backward|_scatter"),
    ],
    Fact.MOVES | Fact.LOOKS_UP: _joined("embedding|gather|index|index_select|take"),
}
# The positions of the two factors of each matmul without a batch, and of what it adds to them.
MATMULS: dict[Operator, tuple[int, int, int | None]] = {
    aten("mm"): (0, 1, None),
    aten("addmm"): (1, 2, 0),
    aten("linear"): (0, 1, 2),
}
_RANDINTS = (aten("randint"), aten("randint.low"))


@functools.cache
def facts_of(operator: Operator) -> Fact:
    """The overloads of an op share its rows."""
    if not isinstance(operator, Aten) or operator.overload.namespace != "aten":
        return Fact(0)
    name = operator.overload.overloadpacket.__name__
    return Fact(sum({fact.value for row, names in _ROWS.items() if name in names for fact in row}))


def is_custom(op: Op) -> bool:
    return isinstance(op.operator, Aten) and op.operator.overload.namespace != "aten"


def is_costly(operator: Operator) -> bool:
    return bool(facts_of(operator) & (Fact.MATMUL | Fact.CONVOLUTION | Fact.ATTENTION))


def is_library_call(op: Op) -> bool:
    samples_seed = op.operator in _RANDINTS and op.values[0].shape == ()
    is_chosen = op.operator is prim.dot_general or LIBRARY_CALL in op.attributes
    return Fact.LIBRARY in facts_of(op.operator) or samples_seed or is_chosen


def takes_any_layout(operator: Aten) -> bool:
    """Many of ATen's inner ops trust their caller to have made an operand contiguous, and custom
    ops may do so too. So any op not known to be safe gets its operands in eager's layout."""
    pointwise = operator.is_pointwise and operator.effect is Effect.NONE
    if operator.name.endswith(".wait_tensor.default"):
        return True  # A copy into another layout would read what has yet to arrive.
    return pointwise or operator.is_view or Fact.ANY_LAYOUT in facts_of(operator)


@may_fail.of(Aten)
def _(op: Op) -> bool:
    assert isinstance(op.operator, Aten)
    operands = list(map(Value, op.operands))
    if op.operator.is_view or not op.results or not any(x.is_tensor for x in operands):
        return False
    if Fact.DIVIDES in facts_of(op.operator):
        return not op.values[0].dtype.is_floating_point
    if op.operator.is_pointwise:
        return False
    takes_indices = any(x.is_tensor and not x.dtype.is_floating_point for x in operands[1:])
    return takes_indices or not (op.name in DECOMPOSITIONS or is_library_call(op))
