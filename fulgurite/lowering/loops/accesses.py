"""What passes ask about the loads and stores of `loop` ops."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import Atom, Index, Quotient, Remainder, Variable
from fulgurite.dialects import loop, low
from fulgurite.dialects.loop import Affine
from fulgurite.dialects.low import LowOp, LowOperator
from fulgurite.ir import sizes

WRITES = (loop.store, loop.matmul, loop.accumulate, loop.scatter)


class _Unknown(Atom):
    def __init__(self, key: str) -> None:
        self.key, self.high = key, None


def variable(value: SSAValue) -> Atom:
    """A `Variable` if the value is that of a loop."""
    key, extent = f"v{id(value)}", loop.extent_of(value)
    return _Unknown(key) if extent is None else Variable(key, extent)


def checked_variable(value: SSAValue) -> Atom:
    """Like `variable`, but it also knows the range that a gather has checked its index against."""

    def made_by(x: SSAValue, name: str) -> Sequence[Any]:
        return x.owner.args if isinstance(x.owner, LowOp) and x.owner.name == name else ()

    check = made_by(value, "loop.check")
    both = check and made_by(check[1], "loop.and")
    above, below = map(made_by, both, ("loop.ge", "loop.lt")) if both else ((), ())
    if above and below and above[0] is below[0] is check[0]:
        limit = made_by(below[1], "loop.constant") or made_by(below[1], "loop.size")
        if limit and list(made_by(above[1], "loop.constant")) == [0]:
            return Variable(variable(value).key, limit[0])
    return variable(value)


def decoded(index: Affine, atom_of: Callable[[SSAValue], Atom] = variable) -> Index:
    total = Index({}, index[0])
    for atom, factor in index[1:]:
        if type(atom) is tuple:
            atom = (Quotient if atom[0] == "div" else Remainder)(decoded(atom[1], atom_of), atom[2])
        else:
            atom = atom_of(atom)
        # The algebra of indices takes no factor to be negative.
        if not factor.could_extract_minus_sign() if sizes.is_symbolic(factor) else factor > 0:
            total += Index({atom: factor})
        else:
            total += Index({_Unknown(f"{atom.key}*{sizes.format_size(factor)}"): 1})
    return total


def encoded(index: Index, value_of: Callable[[Atom], SSAValue]) -> Affine:
    def encode(atom: Atom) -> object:
        if isinstance(atom, Quotient | Remainder):
            name = "div" if isinstance(atom, Quotient) else "rem"
            return name, encoded(atom.of, value_of), atom.by
        return value_of(atom)

    return index.constant, *((encode(atom), factor) for atom, factor in index.terms.items())


def offset_of(access: LowOp) -> Index:
    return decoded(access.args[1])


def find(op: LowOp, *operators: LowOperator) -> list[LowOp]:
    """The ops of these kinds in an op, itself included."""
    return [inner for inner in (op, *low.walk(op)) if inner.operator in operators]


def buffers_of(accesses: Iterable[LowOp]) -> set[SSAValue]:
    return {access.operands[0] for access in accesses}


def accesses_to(buffer: SSAValue, *operators: LowOperator) -> list[LowOp]:
    users = (use.operation for use in buffer.uses)
    return [op for op in users if isinstance(op, LowOp) and op.operator in operators]


def loops_in(op: LowOp) -> list[LowOp]:
    """Those directly in its block."""
    return list(filter(loop.is_loop, low.ops_in(op.body)))


def separates(offset: Index, atom: Atom) -> bool:
    """Whether two values of `atom` never give the same offset, whatever the other atoms are."""
    if atom.high == 0:
        return True
    if (factor := offset.terms.get(atom)) is not None and atom.high is not None:
        digit = offset.divide(factor)[0].divide(sizes.normalize(atom.high + 1))[1]
        return digit == indexing.of(atom)
    quotients = (x for x in offset.terms if isinstance(x, Quotient) and x.of.sole_atom == atom)
    return any(separates(offset, x) and separates(offset, Remainder(x.of, x.by)) for x in quotients)


def privatize(buffer: SSAValue, shared: SSAValue, copy: SSAValue, stride: sizes.Size) -> None:
    """Replace a buffer by the part of `shared` that starts at `copy * stride`."""
    for access in accesses_to(buffer, loop.load, loop.prefetch, *WRITES):
        access.update(buffer=shared, index=(*access.args[1], (copy, stride)))
    assert isinstance(buffer.owner, LowOp) and buffer.owner.parent is not None
    buffer.owner.parent.erase_op(buffer.owner)


def known_length(buffer: SSAValue, user: LowOp) -> sizes.Size:
    if (length := loop.length_of(buffer)) is None:
        raise low.unsupported(user, "a buffer whose length is known only in the kernel")
    return length
