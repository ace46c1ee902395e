"""The error for ops that cannot be exported."""

from collections.abc import Sequence

from xdsl.ir import Operation

from fulgurite.ir.errors import Diagnostic
from fulgurite.ir.op import location_of


def refuse(problems: Sequence[tuple[Operation, str]]) -> Diagnostic:
    """One line for each op and reason, of which the first is the error itself."""
    errors = (
        Diagnostic(f"cannot export {op.name}: {reason}", location_of(op)) for op, reason in problems
    )
    first, *others = {str(error): error for error in errors}.values()
    return Diagnostic("\n".join((first.message, *map(str, others))), first.place)
