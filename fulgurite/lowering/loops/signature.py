"""What the host passes to a kernel."""

from xdsl.ir import SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.lowering.loops.form import Buffer, ScalarOperand, Scope, interface_of


def signature(kernel: Kernel, own_bytes: int = 0) -> dict[SSAValue, Buffer | ScalarOperand]:
    """The operands, the results, and each temporary whose length the host can compute.

    The kernel itself allocates those that have fewer than `own_bytes`.
    """
    body = low.implementation(kernel, loop.kernel).body
    operands, results = interface_of(kernel)
    passed = dict[SSAValue, Buffer | ScalarOperand](
        zip(body.args, (*operands, *results), strict=True)
    )
    for buffer in (op.results[0] for op in low.ops_in(body) if op.operator is loop.alloc):
        length, dtype = loop.length_of(buffer), loop.dtype_of(buffer)
        is_own = isinstance(length, int) and length * dtype.itemsize < own_bytes
        if length is not None and not is_own:
            name = f"tmp{len(passed) - len(body.args)}"
            passed[buffer] = Buffer(name, dtype, (length,), (1,), Scope.KERNEL, length)
    return passed
