"""A load is a strided view, or else a lookup in one by an index that the kernel computes."""

import functools
from collections.abc import Mapping

import attrs
import torch

from fulgurite.analysis.indexing import ZERO, Atom, Computed, Index, Quotient, Remainder, Variable
from fulgurite.ir import layouts, sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.form import Buffer, Scalar, Scope
from fulgurite.lowering.nvfuser.builder import Builder, Operand, Tensor
from fulgurite.lowering.nvfuser.groups import is_linear
from fulgurite.lowering.nvfuser.views import View


class Loads:
    """`values` holds what has been written for the scalars that a load depends on."""

    def __init__(self, fd: Builder, values: Mapping[Scalar, Operand], shape_env: ShapeEnv) -> None:
        self._fd, self._values, self._shape_env = fd, values, shape_env

    def load(self, scalar: Scalar) -> Tensor:
        x = self._load(scalar)
        if x.dtype == torch.bool and scalar.detail[0].scope is Scope.OPERAND:
            # Any byte but 0 is true, and nvFuser would use the byte as it is.
            return self._fd.pointwise("ne", self._fd.cast(x, torch.int32), 0, dtype=torch.bool)
        return x

    def _load(self, scalar: Scalar) -> Tensor:
        buffer, offset = scalar.detail
        if is_linear(offset) and not scalar.operands:
            return self._view(buffer, offset)
        fd = self._fd
        # The axes on which neither the mask nor any division depends stay those of a view.
        irregular = [self._atom(atom) for atom in offset.terms if not isinstance(atom, Variable)]
        masks = [fd.tensor(self._values[test], torch.bool) for test in scalar.operands]
        chosen = {axis for x in (*irregular, *masks) for axis in x.axes}
        linear = Index({a: n for a, n in offset.terms.items() if a in fd.axes and a not in chosen})
        rest = offset.without(*linear.terms)
        if rest == ZERO:  # The mask's axes only repeat the elements, so all of them are in bounds.
            return self._view(buffer, offset)
        unit, count = _in_largest_unit(rest)
        index = self.index(count)
        for mask in masks:
            index = fd.where(mask, index, 0, torch.int64)
        return self._look_up(buffer, linear, unit, fd.tensor(index, torch.int64))

    def index(self, index: Index) -> Operand:
        fd = self._fd
        terms: list[Operand] = [
            self._atom(atom) if n == 1 else fd.pointwise("mul", self._atom(atom), fd.size(n))
            for atom, n in index.terms.items()
        ]
        if index.constant != 0 or not terms:
            terms.append(fd.size(index.constant))
        return functools.reduce(functools.partial(fd.pointwise, "add"), terms)

    def _atom(self, atom: Atom) -> Tensor:
        fd = self._fd
        if isinstance(atom, Variable):
            return fd.positions(atom)
        if isinstance(atom, Computed):
            return fd.tensor(self._values[atom.scalar], torch.int64)
        assert isinstance(atom, Quotient | Remainder)
        dividend = fd.tensor(self.index(atom.of), torch.int64)
        name = "div" if isinstance(atom, Quotient) else "fmod"
        return fd.pointwise(name, dividend, fd.size(atom.by))

    def _view(self, buffer: Buffer, offset: Index) -> Tensor:
        axes = tuple(axis for axis in self._fd.axes if offset.terms.get(axis, 0) != 0)
        dims = [(axis.extent, offset.terms[axis]) for axis in axes]
        return self._fd.tensor_input(View.of(buffer, dims, offset.constant, self._shape_env), axes)

    def _look_up(self, buffer: Buffer, linear: Index, unit: Size, index: Tensor) -> Tensor:
        """The element at `linear + unit * index`. The two vary along different axes."""
        fd = self._fd
        dims = {a: (a.extent, n) for a in fd.axes if (n := linear.terms.get(a, 0)) != 0}
        last = layouts.last_offset(buffer.shape, buffer.strides)
        reach = last - sum((n - 1) * s for n, s in dims.values())
        length = sizes.normalize(sizes.call("floordiv", sizes.normalize(reach), unit) + 1)
        if length == 1:
            return self._view(buffer, linear)
        # In the table, the index's first axis stands for all that it can choose from.
        axes = fd.in_order({*dims, *index.axes})
        along = index.axes[0] if index.axes else Variable("table", 1)
        named = axes if index.axes else (along, *axes)
        dims[along] = length, unit
        view = View.of(buffer, [dims.get(axis, (1, 0)) for axis in named], 0, self._shape_env)
        table, dim = fd.tensor_input(attrs.evolve(view, is_table=True), named), named.index(along)
        # Not `index_select`, whose loops nvFuser fails to order if its index has other uses.
        spread, dtype = fd.broadcast(index, named), buffer.dtype
        found = fd.op("take_along_axis", table, spread, dim, dtype=dtype, axes=named)
        return found if index.axes else fd.op("squeeze", found, [0], dtype=dtype, axes=axes)


def _in_largest_unit(index: Index) -> tuple[Size, Index]:
    """`index` as `unit * count`, so that a table keeps its rows."""
    for unit in index.terms.values():
        *factors, constant = (
            sizes.quotient(n, unit) for n in (*index.terms.values(), index.constant)
        )
        if None not in (*factors, constant):
            return unit, Index(dict(zip(index.terms, factors, strict=True)), constant)
    return 1, index
