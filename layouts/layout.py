"""A layout: a nested shape and a stride that together map coordinates to offsets."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from layouts.value import Value

IntTuple: TypeAlias = "int | tuple[IntTuple, ...]"
Leaf: TypeAlias = tuple[int, int]  # an extent and its stride

MOST_DEPTH = 32
MOST_LEAVES = 1024
MOST_BITS = 1024  # of a size or a stride
MOST_LISTED = 1 << 20  # offsets that anything will go through one by one


class LayoutError(ValueError):
    """A layout or a coordinate fails the condition that the message names."""


def integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} has {value!r:.60}, a {type(value).__name__}, where an integer belongs")
    return operator.index(value)


def int_tuple(value: Any, name: str, level: int = 0) -> IntTuple:
    """Plain ints in tuples, from any integers in tuples or lists."""
    if not isinstance(value, tuple | list):
        return integer(value, name)
    if level == MOST_DEPTH:
        raise LayoutError(f"{name} is nested more than {MOST_DEPTH} deep")
    return tuple(item if type(item) is int else int_tuple(item, name, level + 1) for item in value)


def flatten(value: IntTuple) -> tuple[int, ...]:
    """The integers of a nested tuple, from left to right."""
    return tuple(leaf for item in value for leaf in flatten(item)) if isinstance(value, tuple) else (value,)


def nest_like(profile: IntTuple, leaves: Iterator[Any]) -> Any:
    """The inverse of `flatten`."""
    return tuple(nest_like(item, leaves) for item in profile) if isinstance(profile, tuple) else next(leaves)


def notation(value: Any) -> str:
    """A shape, a coordinate or a tiler as CuTe prints it."""
    if isinstance(value, tuple):
        return f"({','.join(map(notation, value))})"
    return "_" if value is None else str(value)


def places(extents: Iterable[int]) -> list[int]:
    """What a step along each extent adds to an integer coordinate."""
    return list(itertools.accumulate(extents, operator.mul, initial=1))[:-1]


def _congruent(shape: IntTuple, stride: IntTuple) -> bool:
    if isinstance(shape, tuple) and isinstance(stride, tuple):
        return len(shape) == len(stride) and all(map(_congruent, shape, stride))
    return isinstance(shape, int) and isinstance(stride, int)


def _digits(index: Any, shape: IntTuple) -> list[int]:
    index, digits = integer(index, "the coordinate"), []
    rest = index
    for extent in flatten(shape):
        rest, digit = divmod(rest, extent)
        digits.append(digit)
    if rest:
        raise LayoutError(f"coordinate {index} lies outside shape {notation(shape)}")
    return digits


def _locate(coord: Any, shape: Any, stride: Any, kept: list[Layout] | None) -> int:
    """The offset. Modes where the coordinate is None go to `kept`."""
    if coord is None and kept is not None:
        kept.append(Layout(shape, stride))
        return 0
    if not isinstance(coord, tuple | list):
        return sum(map(operator.mul, _digits(coord, shape), flatten(stride)))
    if not isinstance(shape, tuple) and len(coord) == 1 and not isinstance(coord[0], tuple | list):
        shape, stride = (shape,), (stride,)  # an integer is also a shape of one mode
    if not isinstance(shape, tuple) or len(coord) != len(shape):
        raise LayoutError(
            f"a coordinate of {len(coord)} entries needs as many modes, and the shape is {notation(shape)}"
        )
    return sum(_locate(*mode, kept) for mode in zip(coord, shape, stride, strict=True))


class Drawn:
    """Notebooks show a picture, or just the text where the picture would be too large."""

    def _repr_svg_(self) -> str | None:
        from layouts.drawing import for_notebook

        return for_notebook(self)


class Layout(Value, Drawn):
    """`shape:stride`, compact without a stride. An integer coordinate runs through the leftmost mode first."""

    __match_args__ = ("shape", "stride")
    shape: IntTuple
    stride: IntTuple

    def __init__(self, shape: IntTuple, stride: IntTuple | None = None) -> None:
        shape = int_tuple(shape, "shape")
        extents = flatten(shape)
        if len(extents) > MOST_LEAVES:
            raise LayoutError(f"shape has {len(extents)} extents, and the limit is {MOST_LEAVES}")
        if any(n.bit_length() > MOST_BITS for n in extents) or math.prod(extents).bit_length() > MOST_BITS:
            raise LayoutError(f"the size of a layout must be below 2**{MOST_BITS}")
        if any(n < 1 for n in extents):
            raise LayoutError(f"every extent of shape {notation(shape)} must be positive")
        if stride is None:
            stride = nest_like(shape, (step * (n > 1) for n, step in zip(extents, places(extents), strict=True)))
        stride = int_tuple(stride, "stride")
        if any(step.bit_length() > MOST_BITS for step in flatten(stride)):
            raise LayoutError(f"every stride must be below 2**{MOST_BITS}")
        if not _congruent(shape, stride):
            raise LayoutError(f"shape {notation(shape)} and stride {notation(stride)} must be nested alike")
        super().__init__(shape, stride)

    @staticmethod
    def of_leaves(leaves: Iterable[Leaf]) -> Layout:
        """Flat, with no brackets around a lone mode."""
        shape, stride = zip(*(list(leaves) or [(1, 0)]), strict=True)
        return Layout(shape, stride) if len(shape) > 1 else Layout(shape[0], stride[0])

    @property
    def leaves(self) -> list[Leaf]:
        return list(zip(flatten(self.shape), flatten(self.stride), strict=True))

    @property
    def modes(self) -> tuple[Layout, ...]:
        if isinstance(self.shape, tuple) and isinstance(self.stride, tuple):
            return tuple(map(Layout, self.shape, self.stride))
        return (self,)

    def mode(self, index: int) -> Layout:
        if not 0 <= index < rank(self):
            raise LayoutError(f"layout {self} has no mode {index}")
        return self.modes[index]

    def __call__(self, *coord: IntTuple) -> int:
        return _locate(coord[0] if len(coord) == 1 else coord, self.shape, self.stride, None)

    def extended(self, index: Any) -> Any:
        """The value at any integer, or at a NumPy array of them: past the size, the last extent goes on, as in CuTe."""
        return evaluate(self.leaves or [(1, 0)], index)

    def slice(self, *coord: Any) -> tuple[Layout, int]:
        """The modes where the coordinate is None, and the offset that the rest of it selects."""
        kept: list[Layout] = []
        whole = coord[0] if len(coord) == 1 else coord
        offset = _locate(whole, self.shape, self.stride, kept)
        return (self if whole is None else make_layout(*kept)), offset

    def offsets(self) -> list[int]:
        """All values, in the order of the integer coordinates."""
        if size(self) > MOST_LISTED:
            raise LayoutError(f"{self} has {size(self)} elements, and at most {MOST_LISTED} are listed; pass a tile")
        values = [0]
        for extent, step in self.leaves:
            values = [value + digit * step for digit in range(extent) for value in values]
        return values

    def bounds(self) -> tuple[int, int]:
        """The least offset and the greatest."""
        reaches = [(extent - 1) * step for extent, step in self.leaves]
        return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)

    def __str__(self) -> str:
        return f"{notation(self.shape)}:{notation(self.stride)}"

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.stride})"


def evaluate(leaves: list[Leaf], index: Any) -> Any:
    """With no bound on the last extent. Division rounds towards zero, as in C++."""
    rest, offset = abs(index), 0
    for extent, step in leaves[:-1]:
        rest, digit = divmod(rest, extent)
        offset = offset + digit * step
    return (offset + rest * leaves[-1][1]) * (1 - 2 * (index < 0))


def make_layout(*modes: Layout) -> Layout:
    """The layout with these modes."""
    for mode in modes:
        if not isinstance(mode, Layout):
            raise TypeError(f"a mode is {mode!r:.60}; pass Layouts, or call Layout(shape, stride)")
    return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))


def _shape_of(value: Any) -> IntTuple:
    return int_tuple(getattr(value, "shape", value), "the shape")


def size(layout: Any) -> int:
    """The number of coordinates of a layout, a tensor or a shape."""
    return math.prod(flatten(_shape_of(layout)))


def sizes(layout: Any) -> tuple[int, ...]:
    """The size of each mode."""
    shape = _shape_of(layout)
    return tuple(map(size, shape)) if isinstance(shape, tuple) else (shape,)


def rank(layout: Any) -> int:
    return len(sizes(layout))


def depth(layout: Any) -> int:
    shape = _shape_of(layout)
    return 1 + max(map(depth, shape), default=0) if isinstance(shape, tuple) else 0


def cosize(layout: Any) -> int:
    """The length of the span that holds 0 and every offset."""
    if not hasattr(layout, "bounds"):
        raise TypeError(f"layout is {layout!r:.60}; pass a Layout")
    least, greatest = layout.bounds()
    return max(greatest, 0) - min(least, 0) + 1


def idx2crd(index: int, shape: IntTuple) -> IntTuple:
    """An integer coordinate, nested as the shape is."""
    shape = Layout(shape).shape
    return nest_like(shape, iter(_digits(index, shape)))
