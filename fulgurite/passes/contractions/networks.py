"""A value as an einsum: a product of factors, summed over the indices that it does not show."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import attrs

from fulgurite.dialects import prim
from fulgurite.ir import sizes
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.operator import Operator
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.value import Value


@attrs.frozen(eq=False)
class Index:
    size: Size


# The indices that make up each dimension, outermost first. One of size 1 has none.
Dims = tuple[tuple[Index, ...], ...]


class Factor(NamedTuple):
    value: Value
    indices: tuple[Index, ...]
    is_divisor: bool = False


@attrs.frozen
class Network:
    factors: tuple[Factor, ...]
    dims: Dims
    # `prim.mul` or `prim.div`, each with a number.
    scalings: tuple[tuple[Operator, Any], ...] = ()
    # Whether it multiplies two sums, whose terms may cancel, and whether it is a sum of squares.
    multiplies_sums: bool = False
    is_square: bool = False

    @classmethod
    def of(cls, x: Value, given: Mapping[int, tuple[Index, ...]], is_divisor: bool = False) -> Self:
        """`given` has the indices of some dimensions. A broadcast needs none for its copies."""
        dims = tuple(
            given.get(dim, () if size == 1 else (Index(size),)) for dim, size in enumerate(x.shape)
        )
        if len(given) == x.ndim and (repeated := made_by(x, prim.broadcast)):
            x = repeated[0]
        own = zip(x.shape, dims[len(dims) - x.ndim :], strict=True)
        return cls((Factor(x, flat([dim for size, dim in own if size != 1]), is_divisor),), dims)

    def reshaped(self, shape: Shape) -> Self | None:
        """None if that would split an index."""
        waiting, dims = list(flat(self.dims)), list[tuple[Index, ...]]()
        for size in shape:
            lengths = range(len(waiting) + 1)
            count = next((n for n in lengths if size_of(waiting[:n]) == size), None)
            if count is None:
                return None
            dims.append(tuple(waiting[:count]))
            del waiting[:count]
        return attrs.evolve(self, dims=tuple(dims))

    def permuted(self, order: Sequence[int]) -> Self:
        return attrs.evolve(self, dims=tuple(self.dims[dim] for dim in order))

    def summed(self, over: Sequence[int]) -> Self:
        dims = tuple(() if position in over else dim for position, dim in enumerate(self.dims))
        return attrs.evolve(self, dims=dims)

    def scaled(self, operator: Operator, number: Any) -> Self:
        return attrs.evolve(self, scalings=(*self.scalings, (operator, number)))

    def aligned(self, given: Mapping[int, tuple[Index, ...]]) -> Self | None:
        """A copy with the `given` indices in some dimensions, and new ones for all the others."""
        new = {index: Index(index.size) for factor in self.factors for index in factor.indices}
        for dim, indices in given.items():
            if [x.size for x in indices] != [x.size for x in self.dims[dim]]:
                return None
            new.update(zip(self.dims[dim], indices, strict=True))
        factors = (x._replace(indices=tuple(new[i] for i in x.indices)) for x in self.factors)
        dims = tuple(tuple(new[index] for index in dim) for dim in self.dims)
        return attrs.evolve(self, factors=tuple(factors), dims=dims)

    def times(self, other: Self, dims: Dims, *, is_square: bool = False) -> "Network":
        both_sum = all(x.hides_an_index for x in (self, other))
        multiplies_sums = both_sum or self.multiplies_sums or other.multiplies_sums
        factors, scalings = self.factors + other.factors, self.scalings + other.scalings
        return Network(factors, dims, scalings, multiplies_sums, is_square)

    @property
    def hides_an_index(self) -> bool:
        return not set(flat([x.indices for x in self.factors])) <= set(flat(self.dims))


def flat(dims: Sequence[Sequence[Index]]) -> tuple[Index, ...]:
    return tuple(index for dim in dims for index in dim)


def size_of(indices: Any) -> Size:
    return sizes.product(index.size for index in indices)
