"""What the host passes to a kernel."""

from xdsl.ir import SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.lowering.loops.form import Buffer, ScalarOperand, Scope, interface_of


def signature(kernel: Kernel) -> dict[SSAValue, Buffer | ScalarOperand]:
    """The operands, the results, and each temporary whose length the host can compute."""
    body = low.implementation(kernel, loop.kernel).body
    operands, results = interface_of(kernel)
    passed = dict[SSAValue, Buffer | ScalarOperand](
        zip(body.args, (*operands, *results), strict=True)
    )
    for buffer in (op.results[0] for op in low.ops_in(body) if op.operator is loop.alloc):
        if (length := loop.length_of(buffer)) is not None:
            name, dtype = f"tmp{len(passed) - len(body.args)}", loop.dtype_of(buffer)
            passed[buffer] = Buffer(name, dtype, (length,), (1,), Scope.KERNEL, length)
    return passed
