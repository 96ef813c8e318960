"""Chunks, and how they move between a tensor and a thread's registers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32, Uint64
from cutlass._mlir.dialects import cute as cute_ir

from cute_kernels.device import words
from cute_kernels.rows.spec import Access

Words = list[Int32]


class Chunk(NamedTuple):
    row: tuple[Any, ...]  # a coordinate in all modes but the last
    live: Any  # whether the row exists
    start: Any
    offset: int  # the chunk's first column is `start + offset`, and the offset ends up in an immediate field
    width: int
    valid: Any  # whether the chunk exists


def index_type(wide: bool) -> Any:
    return Int64 if wide else Int32


def shape_of(tensor: cute.Tensor) -> list[Any]:
    """`tensor.shape` would cut each extent to 32 bits."""
    scalars = cute_ir.get_scalars(tensor.layout)[: len(tensor.stride)]
    return [index_type(scalar.type.width == 64)(scalar) for scalar in scalars]


def pieces(extent: Any, size: int) -> Any:
    """`extent / size` rounded up, for a power of two."""
    return ((extent - 1) >> size.bit_length() - 1) + 1


def product(kind: Any, extents: Sequence[Any]) -> Any:
    return functools.reduce(lambda total, extent: total * kind(extent), extents, kind(1))


def coordinate(index: Any, extents: Sequence[Any]) -> tuple[Any, ...]:
    """With the last mode fastest. The first entry may exceed its extent."""
    kind = type(index)
    unsigned = Uint64 if kind is Int64 else Uint32
    coord = []
    for extent in reversed(extents[1:]):
        quotient = kind(unsigned(index) // unsigned(extent))
        coord.append(index - quotient * kind(extent))
        index = quotient
    return (index, *reversed(coord))


def item_bytes(tensor: cute.Tensor) -> int:
    return tensor.element_type.width // 8


def row_address(tensor: cute.Tensor, row: Sequence[Any]) -> Int64:
    elements = sum((Int64(index) * step for index, step in zip(row, tensor.stride[:-1], strict=True)), Int64(0))
    return Int64(tensor.iterator.toint()) + elements * item_bytes(tensor)


def column_addresses(tensor: cute.Tensor, access: Access, chunk: Chunk) -> Callable[[int], Int64]:
    """The address of each column past the chunk's `start`."""
    step = (tensor.stride[-1] if access is Access.STRIDED else 1) * item_bytes(tensor)
    first = row_address(tensor, chunk.row) + Int64(chunk.start) * step
    return lambda column: first + column * step


def end_address(tensor: cute.Tensor) -> Int64:
    """Just past the last element of a tensor with contiguous rows."""
    *rows, columns = shape_of(tensor)
    return row_address(tensor, [extent - 1 for extent in rows]) + Int64(columns) * item_bytes(tensor)


def _read_around(tensor: cute.Tensor, chunk: Chunk, overhangs: bool, roomy: bool) -> tuple[Words, Int32]:
    """The aligned vectors that hold a chunk, and its first byte among theirs."""
    item, first = item_bytes(tensor), column_addresses(tensor, Access.SHIFTED, chunk)(0)
    aligned, shift, size = (first & -16) + chunk.offset * item, Int32(first) & 15, chunk.width * item
    whole = 0 if overhangs else size  # bytes that surely lie inside the tensor
    found = words.load(aligned, whole, chunk.valid) if whole else []
    for at in range(whole, size + 16, 16):
        wanted = chunk.valid & (shift != 0) if at == size else chunk.valid
        if roomy and not overhangs:
            found += words.load(aligned + at, 16, wanted)
        else:
            found += words.load_up_to(aligned + at, end_address(tensor), item, wanted)
    return found, shift


def _read_chunk(tensor: cute.Tensor, access: Access, chunk: Chunk) -> Words:
    size, address = item_bytes(tensor), column_addresses(tensor, access, chunk)
    if access is Access.VECTOR or chunk.width == 1:
        return words.load(address(chunk.offset), chunk.width * size, chunk.valid)
    columns = range(chunk.offset, chunk.offset + chunk.width)
    return words.join([word for column in columns for word in words.load(address(column), size, chunk.valid)], 8 * size)


def read(
    tensor: cute.Tensor, access: Access, chunks: Sequence[Chunk], bounded: bool = False, roomy: bool = False
) -> list[Words]:
    """Zeros for a chunk that is not valid or, if `bounded`, lies outside this tensor.

    The chunks of a uniform row share one list with one element. If `roomy`, 16 bytes follow each whole chunk.
    """
    if bounded:
        rows, columns = shape_of(tensor)[-2:]
        chunks = [c._replace(live=c.live & (c.row[-1] < rows)) for c in chunks]
        chunks = [c._replace(valid=c.valid & c.live & (c.start + c.offset < columns)) for c in chunks]
    if access is Access.SHIFTED:  # all loads first, since each ends in a branch that no later one moves across
        whole = [chunk for chunk in chunks if chunk.width > 1]
        ends = [_read_chunk(tensor, access, chunk) for chunk in chunks[len(whole) :]]
        around = [_read_around(tensor, chunk, bounded, roomy) for chunk in whole]
        return [words.shifted(*found) for found in around] + ends
    if access is not Access.UNIFORM or bounded:
        return [_read_chunk(tensor, Access.STRIDED if access is Access.UNIFORM else access, c) for c in chunks]
    rows = {id(chunk.row): chunk for chunk in chunks}
    found = {key: words.load(row_address(tensor, c.row), item_bytes(tensor), c.live) for key, c in rows.items()}
    return [found[id(chunk.row)] for chunk in chunks]


def write(tensor: cute.Tensor, access: Access, chunk: Chunk, encode: Callable[[slice], Words]) -> None:
    """`encode` gives the words of some of the chunk's elements. A uniform row gets the one in column 0."""
    size = item_bytes(tensor)
    if access is Access.UNIFORM:
        if chunk.offset == 0:
            words.store(row_address(tensor, chunk.row), size, encode(slice(1)), chunk.valid & (chunk.start == 0))
        return
    address, width = column_addresses(tensor, access, chunk), chunk.width if access is Access.VECTOR else 1
    for lane in range(0, chunk.width, width):
        words.store(address(chunk.offset + lane), width * size, encode(slice(lane, lane + width)), chunk.valid)


def write_values(tensor: cute.Tensor, access: Access, chunk: Chunk, values: Sequence[Any], sm: int) -> None:
    write(tensor, access, chunk, lambda lanes: words.encode(values[lanes], tensor.element_type, sm))


def pick(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Keeps the type of `if_true`."""
    kind = type(if_true)
    return kind(cutlass.select_(condition, if_true, kind(if_false)))
