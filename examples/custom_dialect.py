"""A dialect of one's own: a loop, as an ordinary xDSL op with a region.

python examples/custom_dialect.py
ir-opt model.mlir --load examples/custom_dialect.py -p newton,default --run
"""

from collections.abc import Callable

import torch
from xdsl import irdl
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Dialect
from xdsl.traits import Pure

import fulgurite
from fulgurite import Op, TensorType, Value, aten


@irdl.irdl_op_definition
class RepeatOp(irdl.IRDLOperation):
    name = "iter.repeat"
    x, result = irdl.operand_def(TensorType), irdl.result_def(TensorType)
    times, body = irdl.prop_def(IntegerAttr), irdl.region_def("single_block")
    traits = irdl.traits_def(Pure())


ITER = fulgurite.register_dialect(Dialect("iter", [RepeatOp]))


def unroll(x: Value, times: int, body: Callable[[Value], Value]) -> Value:
    return unroll(body(x), times - 1, body) if times else x


@fulgurite.define_op(RepeatOp, expansion=unroll)
def repeat(x: Value, times: int, body: object) -> TensorType:
    return x.type


@fulgurite.rewrite(aten("sqrt"))
def newton(op: Op, x: Value) -> Value:
    return repeat(x, 8, lambda guess: (guess + x / guess) / 2)


def main() -> None:
    function, x = lambda x: x.sqrt().sin(), (torch.rand(64) + 0.5).requires_grad_()
    program = fulgurite.lower(function, (x,)).run_passes(newton)
    print(program)
    fast = program.run_passes("default")
    got, want = fast(x), function(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    # The loop has fused with the sine, in forward and in backward.
    assert fast.explain().fusions == 2


if __name__ == "__main__":
    main()
