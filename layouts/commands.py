"""What each command of `python -m layouts` does. A command yields texts and pictures to print."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, TypeAlias

import layouts as L
from layouts import gallery as shipped
from layouts.access import Access
from layouts.drawing import MOST_CELLS
from layouts.layout import MOST_LISTED, LayoutError, notation, sizes
from layouts.parsing import parse_layout, parse_tiler
from layouts.picture import Picture
from layouts.swizzle import AnyLayout

Output: TypeAlias = Iterator[object]

_SHOWN_CELLS = 4096  # a larger layout is drawn only on request


def _layout(text: str) -> AnyLayout:
    found = L.parse(text)
    if isinstance(found, L.Swizzle):
        raise LayoutError(f"{found} is a swizzle alone; add its layout, as in '{found} o (8,64):(64,1)'")
    return found


def _shape(text: str) -> tuple[int, ...]:
    return sizes(parse_layout(text))


def _optional(text: str | None) -> Any:
    return None if text is None else parse_layout(text)


def _in_memory(options: Namespace) -> AnyLayout:
    """With its swizzle on elements."""
    layout = _layout(options.layout)
    pointer = re.search(r"smem_ptr\[([0-9]+)b\]", options.layout)
    if pointer and int(pointer[1]) != options.bits:
        raise LayoutError(f"the layout says that its elements have {pointer[1]} bits, not {options.bits}")
    if options.swizzle_on == "bytes" and isinstance(layout, L.SwizzledLayout) and not pointer:
        return L.SwizzledLayout(layout.swizzle.to_elements(options.bits), layout.layout, layout.offset)
    return layout


def _access(text: str, bits: int) -> Access:
    if match := re.fullmatch(r"(\S+) +([ABC]) +of +(\S+)", text.strip()):
        return L.operand_access(match[3], match[2], match[1], bits)
    if match := re.fullmatch(r"(\S+) +tv=(.*?)(?: tile=(.*))?", text.strip()):
        return Access(match[1], tv=parse_layout(match[2]), tile=_shape(match[3]) if match[3] else None)
    return Access.named(text)


def show(options: Namespace) -> Output:
    """Draw a layout or a swizzle."""
    found = L.parse(options.layout)
    if isinstance(found, L.Swizzle):
        yield L.draw(found)
        return
    yield f"size {L.size(found)}, cosize {L.cosize(found)}, rank {L.rank(found)}, depth {L.depth(found)}"
    if L.size(found) <= _SHOWN_CELLS or options.svg:
        yield L.draw(found)
    else:
        yield f"{found} is too large for a terminal; --svg draws up to {MOST_CELLS} elements"


def at(options: Namespace) -> Output:
    """Evaluate a layout at a coordinate, or slice it where the coordinate has _."""
    coord = parse_tiler(options.coord)
    rest, offset = _layout(options.layout).slice(coord)
    yield f"{offset} + {rest}" if rest.shape != () else offset + rest(0)


def algebra(options: Namespace) -> Output:
    function = options.operation
    first = L.parse(options.layout) if function is L.composition else _layout(options.layout)
    read = parse_layout if isinstance(first, L.Swizzle) else parse_tiler
    result = function(first, *([] if options.second is None else [read(options.second)]))
    yield L.draw(result) if options.draw or options.svg else result


def _table(text: str) -> list[Any]:
    """Lines and closing brackets end rows. One row or one column is a flat table."""
    if re.search(r"[\[(]\s*[\[(]\s*[\[(]", text):
        raise LayoutError("the table has more than two axes; pass such a table to `layouts.fit` in Python")
    rows = [row for line in re.split(r"[\r\n\])]", text) if (row := re.findall(r"[^\s,;\[(]+", line))]
    for number, row in enumerate(rows, 1):
        if wrong := next((word for word in row if not re.fullmatch(r"-?[0-9]{1,300}", word)), None):
            raise LayoutError(f"row {number} of the table has {wrong!r:.40}, which is not an integer")
    wrapped = text.count("[") == 1 or len(rows) == 1 or all(len(row) == 1 for row in rows)
    return [int(word) for row in rows for word in row] if wrapped else [list(map(int, row)) for row in rows]


def fit(options: Namespace) -> Output:
    """Find the layout, swizzled if need be, behind a table of offsets."""
    if options.offsets:
        text = " ".join(options.offsets)
    else:
        text = (options.file.read_bytes() if options.file else sys.stdin.buffer.read()).decode("utf-8-sig")
    yield L.fit(_table(text), swizzle=True)


def tv(options: Namespace) -> Output:
    """Draw a thread-value layout over its tile."""
    yield L.draw_tv(parse_layout(options.layout), _shape(options.shape))


def tile(options: Namespace) -> Output:
    """Draw the offsets in one tile of a tensor, or in one thread's part of that tile."""
    import numpy as np

    layout = _layout(options.layout)
    least, greatest = layout.bounds()
    if greatest - least >= 64 * MOST_LISTED:
        raise LayoutError(f"{layout} spans more than {64 * MOST_LISTED} offsets; use zipped_divide and `at`")
    whole = L.Tensor(np.arange(least, greatest + 1), layout, -least)
    part = L.local_tile(whole, parse_tiler(options.tiler), parse_tiler(options.coord))
    yield L.draw(L.local_partition(part, parse_layout(options.threads), options.thread) if options.threads else part)


def owners(options: Namespace) -> Output:
    """Draw which block, thread and value touches each element."""
    threads, values, by_tv = map(_optional, (options.threads, options.values, options.tv))
    yield L.draw(L.ownership(_shape(options.shape), _shape(options.tile), threads, values, tv=by_tv))


def _mma(options: Namespace) -> Any:
    if not (options.atoms or options.tile):
        return L.mma_atom(options.name)
    return L.tiled_mma(options.name, parse_layout(options.atoms or "(1,1,1)"), parse_tiler(options.tile or "_"))


def atom(options: Namespace) -> Output:
    """Draw the thread-value layouts of an MMA, a tiled MMA, ldmatrix or stmatrix."""
    copies = "matrix" in options.name.lower()
    if copies and (options.atoms or options.tile):
        raise LayoutError("--atoms and --tile apply to MMAs only")
    found = L.copy_atom(options.name) if copies else _mma(options)
    yield from (found, L.draw(found))


def run(options: Namespace) -> Output:
    """Multiply random integers lane by lane, and show one thread's registers."""
    import numpy as np

    mma, random = _mma(options), np.random.default_rng(0)
    if not 0 <= options.thread < mma.threads:
        raise LayoutError(f"thread is {options.thread}, and {mma.name} has threads 0..{mma.threads - 1}")
    a, b = (random.integers(0, 8, mma.operand(name)[1]) for name in "AB")
    fragments = [L.to_fragments(mma.a, a), L.to_fragments(mma.b, b)]
    fragments.append(L.run_mma(mma, *fragments))
    for name, label, values in zip("ABC", "ABD", fragments, strict=True):
        layout, shape = mma.operand(name)
        places = (notation(L.idx2crd(layout(options.thread, i), shape)) for i in range(values.shape[1]))
        yield " ".join(f"{label}{place}={value:g}" for place, value in zip(places, values[options.thread], strict=True))
    error = np.abs(L.from_fragments(mma.c, fragments[2], mma.shape[:2], add=True) - a @ b.T).max()
    yield f"over all {mma.threads} threads, D differs from A @ B.T by at most {error:g}"


def banks(options: Namespace) -> Output:
    """Count shared-memory bank conflicts. With no access, draw each element's bank."""
    layout = _in_memory(options)
    if not options.accesses:
        yield L.draw_banks(layout, element_bits=options.bits, vector=options.vector)
    for text in options.accesses:
        access = _access(text, options.bits)
        report = L.bank_conflicts(layout, access, element_bits=options.bits, base_bytes=options.base_bytes)
        yield from (report, L.draw(report))


def sectors(options: Namespace) -> Output:
    """Count the global-memory sectors of each warp access."""
    for text in options.accesses:
        access = _access(text, options.bits)
        yield L.sectors(_in_memory(options), access, element_bits=options.bits, base_bytes=options.base_bytes)


def search(options: Namespace) -> Output:
    """Find the swizzle and the padding that suit all of a tile's writers and readers."""
    layout, accesses = _layout(options.layout), [_access(text, options.bits) for text in options.accesses]
    yield from (find(layout, *accesses, element_bits=options.bits) for find in (L.find_swizzle, L.find_padding))


def gallery(options: Namespace) -> Output:
    """Draw the layouts of the kernels that cute_kernels ships."""
    for name in options.names or shipped.CALLS:
        exhibit = shipped.exhibit(name)
        yield f"== {exhibit.title}"
        if options.out is None:
            yield from exhibit.pictures.values()
            continue
        options.out.mkdir(parents=True, exist_ok=True)
        Picture.of(exhibit.pictures.values()).save(path := options.out / f"{name}.svg")
        yield f"wrote {path}"
