"""CuTe's layout algebra. Each operation meets the law in its docstring or raises a `LayoutError`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, overload

from layouts.compose import compose, merged
from layouts.layout import (
    MOST_DEPTH,
    IntTuple,
    Layout,
    LayoutError,
    Leaf,
    cosize,
    idx2crd,
    integer,
    make_layout,
    nest_like,
    notation,
    places,
    rank,
    size,
    sizes,
)
from layouts.swizzle import Swizzle, SwizzledLayout, any_layout

Tiler: TypeAlias = "Layout | int | tuple[Tiler, ...] | None"  # None leaves a mode as it is
L = TypeVar("L", bound=Layout | SwizzledLayout)

_MOST_COMPARED = 1 << 14  # offsets, where modes overlap and only their values can tell


def _plain(layout: Any, operation: str) -> Layout:
    if isinstance(any_layout(layout), SwizzledLayout):
        raise LayoutError(f"{operation} needs a layout without a swizzle, and got {layout}; pass its `.layout`")
    return layout


def _inside(layout: L, function: Callable[[Layout], Layout]) -> L:
    """Applies an operation under the swizzle, if there is one."""
    found: Any = any_layout(layout)
    if isinstance(found, SwizzledLayout):
        return SwizzledLayout(found.swizzle, function(found.layout), found.offset)  # type: ignore[return-value]
    return function(found)  # type: ignore[return-value]


def as_tiler(tiler: Any, level: int = 0) -> Any:
    """With Layouts for integers and tuples for lists."""
    if isinstance(tiler, tuple | list):
        if level == MOST_DEPTH:
            raise LayoutError(f"tiler is nested more than {MOST_DEPTH} deep")
        return tuple(as_tiler(item, level + 1) for item in tiler)
    if isinstance(tiler, Layout | SwizzledLayout):
        return _plain(tiler, "a tiler")
    return None if tiler is None else Layout(integer(tiler, "tiler"), 1)


def _by_mode(function: Callable[[Layout, Layout], Layout], layout: Layout, tiler: Any, keep: bool = True) -> Layout:
    """`keep`: whether modes past the tiler's end stay."""
    if not isinstance(tiler, tuple):
        return layout if tiler is None else function(layout, tiler)
    modes = layout.modes
    if len(tiler) > len(modes):
        raise LayoutError(f"tiler {notation(tiler)} has {len(tiler)} modes, and {layout} has only {len(modes)}")
    done = [_by_mode(function, mode, part, keep) for mode, part in zip(modes, tiler, strict=False)]
    return make_layout(*done, *(modes[len(tiler) :] if keep else ()))


def coalesce(layout: L, profile: IntTuple | None = None) -> L:
    """The flat layout of fewest modes with the same value at every integer. A tuple `profile` keeps its modes apart."""

    def flat(mode: Layout, _: Layout) -> Layout:
        return Layout.of_leaves(merged(mode.leaves))

    return _inside(layout, lambda plain: _by_mode(flat, plain, as_tiler(1 if profile is None else profile)))


def _compose(a: Layout, b: Layout) -> Layout:
    try:
        return compose(a, b)
    except LayoutError as error:
        raise LayoutError(f"cannot compose A = {a} with B = {b}: {error}") from None


@overload
def composition(a: Swizzle, b: Layout) -> SwizzledLayout: ...
@overload
def composition(a: L, b: Tiler) -> L: ...
def composition(a: Any, b: Any) -> Any:
    """R(c) = a(b(c)) for every coordinate c of b. Where b reaches past a's size, a is `extended`.

    A tuple composes mode by mode, and drops the modes past its end.
    """
    if isinstance(a, Swizzle):
        return SwizzledLayout(a, _plain(b, "a swizzle"))
    return _inside(a, lambda plain: _by_mode(_compose, plain, as_tiler(b), keep=False))


def _by_stride(layout: Layout) -> list[tuple[int, int, int]]:
    """(stride, extent, place in an integer coordinate) of the coalesced leaves, by rising stride."""
    leaves = merged(layout.leaves)
    return sorted(
        ((step, n, place) for (n, step), place in zip(leaves, places(n for n, _ in leaves), strict=True)),
        key=lambda leaf: leaf[0],
    )


def _collision(layout: Layout) -> str | None:
    """Names two coordinates with one offset. It looks at every pair of modes, then at the first coordinates."""
    leaves = _by_stride(layout)
    pairs = [(0, place) for step, _, place in leaves if step == 0]
    for (step, n, place), (other, m, other_place) in itertools.combinations([x for x in leaves if x[0]], 2):
        i, j = (abs(stride) // math.gcd(step, other) for stride in (other, step))
        if i < n and j < m:
            pairs.append((i * place, j * other_place) if step * other > 0 else (0, i * place + j * other_place))
            break
    seen: dict[int, int] = {}
    repeats = (
        (seen.setdefault(layout.extended(i), i), i) for i in range(min(size(layout), _MOST_COMPARED // len(leaves)))
    )
    for pair in itertools.chain(pairs, repeats):
        if pair[0] != pair[1]:
            first, second = (notation(idx2crd(index, layout.shape)) for index in sorted(pair))
            return f"it is not injective: coordinates {first} and {second} both give {layout(pair[0])}"
    return None


def _gaps(layout: Layout) -> tuple[list[Leaf], int, int | None]:
    """The leaves that fill the gaps between a layout's own, the stride at which both repeat, and the first hole."""
    gaps, filled, hole = [], 1, None
    for step, extent, _ in _by_stride(layout):
        if step < 0:
            raise LayoutError(f"{layout} has no complement: its stride {step} is negative")
        if 0 < step < filled:
            moving = Layout(nest_like(layout.shape, (n if d else 1 for n, d in layout.leaves)), layout.stride)
            interleaved = f"its modes interleave: stride {step} falls inside the {filled} that the smaller ones span"
            raise LayoutError(f"{layout} has no complement: {_collision(moving) or interleaved}")
        if step:
            gaps.append((step // filled, filled))
            hole = step // filled * filled if hole is None and step % filled else hole
            filled = step * extent
    return gaps, filled, hole


def _hole_error(layout: Layout, target: int, hole: int) -> LayoutError:
    return LayoutError(
        f"copies of {layout} cannot fill 0..{target - 1}: stride divisibility fails, since a stride is no multiple of "
        f"the span of the modes below it, and offset {hole} is left out"
    )


def complement(layout: Layout, cotarget: IntTuple | None = None) -> Layout:
    """Where copies of the layout start so that none overlap and together they reach `cotarget`, by default its cosize.

    R rises, (layout, R) is injective but for strides of 0 and has a cosize of at least `cotarget`, and R has at least
    `cotarget // (distinct offsets of layout)` elements. If each stride is a multiple of the span of the modes below
    it, (layout, R) leaves no offset out.
    """
    gaps, period, hole = _gaps(_plain(layout, "complement"))
    target = cosize(layout) if cotarget is None else size(Layout(cotarget))
    result = Layout.of_leaves(merged([*gaps, (-(-target // period), period)]))
    distinct = math.prod(extent for extent, step in layout.leaves if step)
    if hole is not None and (cosize(layout) + cosize(result) <= target or size(result) < target // distinct):
        raise _hole_error(layout, target, hole)
    return result


def right_inverse(layout: Layout) -> Layout:
    """layout(R(i)) = i for every i < size(R). R follows the modes that continue the run of offsets from 0."""
    leaves, reached = [], 1
    for step, extent, place in _by_stride(_plain(layout, "right_inverse")):
        if step == reached:
            leaves.append((extent, place))
            reached *= extent
    return Layout.of_leaves(merged(leaves))


def left_inverse(layout: Layout) -> Layout:
    """R(layout(i)) = i for every i < size(layout)."""
    leaves = _by_stride(_plain(layout, "left_inverse"))
    reason = "it has a negative stride, and no coordinate is negative"
    if not leaves or leaves[0][0] > 0:
        digits, period, last_place = [], 1, 0
        for step, _, place in leaves:
            digits.append((step // period, last_place))
            period, last_place = step // period * period, place
        result = Layout.of_leaves(merged([*digits, (-(-cosize(layout) // period), last_place)]))
        flat = coalesce(layout)
        try:
            if coalesce(compose(result, flat)) == Layout(size(layout)):
                return result
        except LayoutError:
            pass
        steps = [step for step, _, _ in leaves]
        pairs = (f"{high} is no multiple of {low}" for low, high in itertools.pairwise(steps) if high % low)
        reason = f"stride divisibility fails: {next(pairs, 'its modes overlap')}"
    raise LayoutError(f"cannot invert {layout} from the left: {_collision(layout) or reason}")


def _divide(layout: Layout, tile: Layout) -> Layout:
    hole = _gaps(tile)[2]
    if hole is not None and hole < size(layout):
        raise _hole_error(tile, size(layout), hole)
    return _compose(layout, make_layout(tile, complement(tile, size(layout))))


def _squeezed(block: Layout, pattern: Layout) -> Layout | None:
    """With no complement, CuTe puts the copies in the gaps below the block's overlapping modes. They may fit."""
    leaves = [(extent, step) for step, extent, _ in _by_stride(block)]
    apart = next((i + 1 for i, (low, high) in enumerate(itertools.pairwise(leaves)) if high[1] < math.prod(low)), 0)
    if not apart or leaves[0][1] < 0 or size(block) * size(pattern) > _MOST_COMPARED:
        return None
    starts = _compose(Layout.of_leaves(merged(_gaps(Layout.of_leaves(leaves[:apart]))[0]) or [(1, 1)]), pattern)
    result = make_layout(block, starts)
    distinct = [len(set(layout.offsets())) for layout in (result, block, pattern)]
    return result if distinct[0] == distinct[1] * distinct[2] else None


def _repeat(block: Layout, pattern: Layout) -> Layout:
    try:
        gaps, period, _ = _gaps(block)
    except LayoutError:
        if result := _squeezed(block, pattern):
            return result
        raise
    copies = -(-cosize(pattern) // math.prod(extent for extent, _ in gaps))
    return make_layout(block, _compose(Layout.of_leaves(merged([*gaps, (copies, period)])), pattern))


def _unzip(layout: Layout, tiler: Any) -> tuple[Layout, Layout]:
    """The first halves of the modes that the tiler split, and the second halves followed by the other modes."""
    if tiler is None and rank(layout) != 2:
        raise LayoutError(f"to zip, a mode that the tiler skips must be split in two already, and {layout} is not")
    if not isinstance(tiler, tuple):
        return layout.mode(0), layout.mode(1)
    halves = list(map(_unzip, layout.modes, tiler))
    return make_layout(*(a for a, _ in halves)), make_layout(*(b for _, b in halves), *layout.modes[len(tiler) :])


def _grouped(function: Callable[[Layout, Layout], Layout], layout: L, tiler: Tiler, unpacked: int | None) -> L:
    """Applies a divide or a product, zips the halves, and brings the modes of the last `unpacked` halves to the top."""

    def apply(plain: Layout) -> Layout:
        result = _by_mode(function, plain, as_tiler(tiler))
        if unpacked is None:
            return result
        halves = _unzip(result, as_tiler(tiler))
        return make_layout(*halves[: 2 - unpacked], *(mode for half in halves[2 - unpacked :] for mode in half.modes))

    return _inside(layout, apply)


def logical_divide(layout: L, tiler: Tiler) -> L:
    """layout composed with (tiler, its complement): (element of a tile, which tile), for each mode of a tuple.

    Every element lies in exactly one tile. The last tiles may hang over the end, where the layout is `extended`.
    """
    return _grouped(_divide, layout, tiler, None)


def zipped_divide(layout: L, tiler: Tiler) -> L:
    """`logical_divide` as ((tile modes), (rest modes))."""
    return _grouped(_divide, layout, tiler, 0)


def tiled_divide(layout: L, tiler: Tiler) -> L:
    """`logical_divide` as ((tile modes), rest modes...)."""
    return _grouped(_divide, layout, tiler, 1)


def flat_divide(layout: L, tiler: Tiler) -> L:
    """`logical_divide` as (tile modes..., rest modes...)."""
    return _grouped(_divide, layout, tiler, 2)


def logical_product(block: L, tiler: Tiler) -> L:
    """(block, its complement composed with tiler): a separate copy of the block for each of the tiler's values."""
    return _grouped(_repeat, block, tiler, None)


def zipped_product(block: L, tiler: Tiler) -> L:
    """`logical_product` as ((block modes), (tiler modes))."""
    return _grouped(_repeat, block, tiler, 0)


def tiled_product(block: L, tiler: Tiler) -> L:
    """`logical_product` as ((block modes), tiler modes...)."""
    return _grouped(_repeat, block, tiler, 1)


def _padded(layout: Layout, modes: int) -> Layout:
    return make_layout(*layout.modes, *[Layout(1)] * (modes - rank(layout)))


def _pattern(tiler: Any) -> Layout:
    """A tuple of tilers as one layout, each mode starting where those before it end."""
    if not isinstance(tiler, tuple):
        return Layout(1) if tiler is None else tiler
    modes = list(map(_pattern, tiler))
    return make_layout(*(compose(Layout(1, at), m) for m, at in zip(modes, places(map(cosize, modes)), strict=True)))


def _interleaved(block: L, tiler: Tiler, order: int) -> L:
    def apply(plain: Layout) -> Layout:
        pattern = _pattern(as_tiler(tiler))
        count = max(rank(plain), rank(pattern))
        halves = _repeat(_padded(plain, count), _padded(pattern, count)).modes[::order]
        return make_layout(*map(make_layout, *(half.modes for half in halves)))

    return _inside(block, apply)


def blocked_product(block: L, tiler: Tiler) -> L:
    """`logical_product` with mode i as (block's mode i, tiler's mode i): whole blocks side by side."""
    return _interleaved(block, tiler, 1)


def raked_product(block: L, tiler: Tiler) -> L:
    """`logical_product` with mode i as (tiler's mode i, block's mode i), coalesced: the copies interleaved."""
    result = _interleaved(block, tiler, -1)
    return coalesce(result, (1,) * rank(result))


def tile_to_shape(block: L, shape: IntTuple) -> L:
    """The `blocked_product` that has this shape, repeating the block along the first mode first."""
    wanted = sizes(Layout(shape))
    have = sizes(any_layout(block)) + (1,) * (len(wanted) - rank(block))
    if len(have) > len(wanted) or any(total % part for total, part in zip(wanted, have, strict=True)):
        raise LayoutError(f"the modes of {block} must divide those of shape {notation(wanted)}")
    return blocked_product(block, Layout(tuple(total // part for total, part in zip(wanted, have, strict=True))))


def make_layout_tv(threads: Layout, values: Layout) -> tuple[tuple[int, ...], Layout]:
    """The shape of the tile in which each thread has a block of values, and (thread, value) -> index into it.

    `threads` maps a block's place to its thread, and `values` maps a place within a block to the value's number.
    """
    for name, layout in (("threads", threads), ("values", values)):
        require_bijective(layout, name)
    tile = raked_product(threads, values)
    return sizes(tile), _compose(right_inverse(tile), Layout((size(threads), size(values))))


def require_bijective(layout: Layout, name: str) -> None:
    if size(right_inverse(layout)) != size(layout):
        raise LayoutError(f"{name} is {layout}, which must take each of the values 0..{size(layout) - 1} once")
