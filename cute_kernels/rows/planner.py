"""Turns a program and the views that it runs on into launches.

A row that fits in registers takes one kernel. Any other takes a pass for each reduction, and then a map.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from cute_kernels.rows import tiling as rules
from cute_kernels.rows.modes import (
    Operands,
    access_of,
    accesses_of,
    fastest_last,
    merged,
    pick_vector,
    repeating_modes,
    views_in,
    widest_item,
    widest_vector,
)
from cute_kernels.rows.spec import STATE_FLOATS, Access, Program, RowSpec, Tiling
from cute_kernels.runtime.hardware import Gpu
from cute_kernels.runtime.steps import Steps
from cute_kernels.runtime.views import VECTOR_BYTES, View, ceil_div, round_up

WIDE = 1 << 30  # elements, from which an index, with a tile that overhangs, needs 64 bits
_LINE_BYTES = 128
_SECTOR_BYTES = 32
_LEAST_JOINED_ROWS = 64  # that remain after joining, so that the second launch has little to add up
_MOST_TRANSPOSED = 2  # inputs, whose tiles fit in static shared memory together
_MOST_SQUEEZED_BYTES = 4  # that an element loads, where a kernel is to make do with fewer registers
_SMALL = 1 << 16  # elements, up to which one launch beats coalesced loads
_LEAST_TRANSPOSED = 16  # rows and columns that are worth a trip through shared memory


def program_of(name: str, *constants: Any, **facts: Any) -> Program:
    """The function of this name in `kernels.programs`, with its first arguments bound."""
    from cute_kernels.rows.kernels import programs

    return Program(functools.partial(getattr(programs, name), *constants), **facts)


def _streams(operands: Operands) -> list[View]:
    """The views that no row or column repeats."""
    return [view for view in views_in(operands) if not repeating_modes(view)]


def _length(view: View, vector: int) -> int:
    """The chunks in a row, without the ends of a ragged one."""
    return view.shape[-1] // vector


def _expanded(operands: Operands, shape: tuple[int, ...]) -> Operands:
    return [x.expand(shape) if isinstance(x, View) else x for x in operands]


def _selected(operands: Operands, *modes: int | None) -> Operands:
    return [x.select(*modes) if isinstance(x, View) else x for x in operands]


def _rows_to_join(inputs: Operands) -> int:
    """A tall, compact matrix of odd width is reduced as one of fewer and longer rows, which are aligned."""
    first = inputs[0]
    rows, columns = first.shape[-2:]
    compact = all(view.base_aligned and view.stride[-2:] == (columns, 1) for view in views_in(inputs))
    count = _SECTOR_BYTES // math.gcd(columns * first.dtype.itemsize, _SECTOR_BYTES)
    odd = columns * first.dtype.itemsize % VECTOR_BYTES > 0
    return count if compact and odd and rows % count == 0 and rows >= _LEAST_JOINED_ROWS * count else 1


def _joined(operands: Operands, count: int) -> Operands:
    """With each `count` rows as one."""

    def join(view: View) -> View:
        (*batch, rows, columns), (*steps, pitch, step) = view.shape, view.stride
        return replace(view, shape=(*batch, rows // count, columns * count), stride=(*steps, pitch * count, step))

    return [join(x) if isinstance(x, View) else x for x in operands]


class Planner(Steps):
    """Inputs are views, `Number`s, ints or None.

    Views broadcast to the first output, and in `reduce` to the first input.
    """

    launchers = "cute_kernels.rows.kernels.launchers"

    def __init__(self, gpu: Gpu, scratch_slot: int) -> None:
        super().__init__(gpu, scratch_slot)
        self.offsets: list[tuple[int, int]] = []  # (slot, bytes): the addresses in the slots after the scratch slot
        self.scratch_bytes = 0  # all buffers share one allocation

    def _slot_at(self, slot: int, offset: int) -> int:
        self.offsets.append((slot, offset))
        return self.first_scratch_slot + len(self.offsets)

    def columns_from(self, view: View, start: int) -> View:
        offset = start * view.stride[-1] * view.dtype.itemsize
        shape, aligned = (*view.shape[:-1], view.shape[-1] - start), view.base_aligned and offset % VECTOR_BYTES == 0
        return replace(view, slot=self._slot_at(view.slot, offset), shape=shape, base_aligned=aligned)

    def floats(self, shape: tuple[int, ...]) -> View:
        view = View.compact(self._slot_at(self.first_scratch_slot, self.scratch_bytes), torch.float32, shape)
        self.scratch_bytes += round_up(view.span, _LINE_BYTES)
        return view

    def _launch(self, kernel: str, parts: int, operands: Operands, *fields: Any, **flags: Any) -> None:
        """`fields` and `flags` are those of the `RowSpec` that do not follow from the operands and the GPU."""
        flags["wide"] = any(math.prod(view.shape) >= WIDE for view in views_in(operands))
        flags["unsigned"] = tuple(i for i, x in enumerate(operands) if isinstance(x, View) and x.dtype == torch.uint8)
        flags |= {"sm": self.gpu.sm, "shared_bytes": self.gpu.shared_bytes}
        self.launch(kernel, RowSpec(*fields, **flags), parts, *operands)

    def _launch_rows(
        self, program: Program, tiling: Tiling, operands: Operands, outputs: int, totals: int, padded: bool = False
    ) -> None:
        leader = operands[-outputs]
        accesses = accesses_of(operands, outputs, tiling.vector, leader if tiling.ragged else None)
        loaded = sum(view.dtype.itemsize for view in views_in(operands[:-outputs]))
        held = {access for i, access in enumerate(accesses) if not (tiling.ragged and i == program.late)}
        if loaded > _MOST_SQUEEZED_BYTES or {Access.SHIFTED, Access.STRIDED} & held:
            tiling = replace(tiling, blocks=0)  # these would spill if their registers were capped
        resident = program.reductions and not totals
        tiles = tiling.cluster if resident else ceil_div(_length(leader, tiling.vector), tiling.span)
        streams = _streams(operands[:-outputs]) if tiling.ahead and len(leader.shape) == 2 else []
        prefetched = tuple(i for i, x in enumerate(operands[:-outputs]) if x in streams and x.stride[-1] == 1)
        fields = program, replace(tiling, ahead=tiling.ahead // max(len(prefetched), 1)), accesses, outputs, totals
        self._launch("rows", tiles, operands, *fields, padded=padded, prefetched=prefetched)

    def map(self, program: Program, inputs: Operands, outputs: Operands, totals: int = 0) -> None:
        """Runs a program that has no reduction left to make."""
        operands = _expanded([*inputs, *outputs], outputs[0].shape)
        operands = merged(operands, fastest_last(operands[len(inputs)]))
        *outer, columns = operands[len(inputs)].shape
        for view in views_in(operands[: len(inputs)]):
            units = [mode for mode, n in enumerate(outer) if view.stride[mode] == 1 and n >= _LEAST_TRANSPOSED]
            if units and view.stride[-1] > 1 and columns >= _LEAST_TRANSPOSED:
                others = [mode for mode in range(len(outer)) if mode != units[0]]
                return self.map_tiles(program, _selected(operands, *others, units[0], len(outer)), len(outputs), totals)
        return self.map_rows(program, operands, len(outputs), totals)

    def map_rows(self, program: Program, operands: Operands, outputs: int, totals: int, padded: bool = False) -> None:
        leader = operands[-outputs]
        vector, ragged = pick_vector(leader, _streams(operands))
        tiling = rules.for_map(_length(leader, vector), vector, widest_item([leader, *_streams(operands)]))
        self._launch_rows(program, replace(tiling, ragged=ragged), operands, outputs, totals, padded)

    def map_tiles(self, program: Program, operands: Operands, outputs: int, totals: int, padded: bool = False) -> None:
        """Inputs that are contiguous down the columns are transposed in shared memory."""
        leader = operands[-outputs]
        *outer, rows, columns = range(len(leader.shape))
        inputs = {i: x for i, x in enumerate(operands[:-outputs]) if isinstance(x, View)}
        turning = [i for i, view in inputs.items() if view.stride[rows] == 1 < view.stride[columns]][:_MOST_TRANSPOSED]
        turned = [inputs.pop(i).select(*outer, columns, rows) for i in turning]
        item_bytes = widest_item([leader, *_streams(operands), *turned])
        most = VECTOR_BYTES // item_bytes
        vector = math.gcd(widest_vector([leader], most), *(view.shape[columns] for view in inputs.values()))
        across = widest_vector(turned, most)
        # What a chunk takes from beyond an odd column's end is harmless if the output has no such rows.
        overhangs = across < most and all(
            view.shape[-1] == leader.shape[rows] and view.dtype.itemsize == item_bytes for view in turned
        )
        across = most if overhangs else across
        operands, accesses = list(operands), list(accesses_of(operands, outputs, vector))
        for i, view in zip(turning, turned, strict=True):
            operands[i], accesses[i] = view, access_of(view, across, aligned=not overhangs)
        tiling = rules.for_transposition(
            leader.shape[rows], leader.shape[columns], vector, across, item_bytes, len(turned)
        )
        fields = program, tiling, tuple(accesses), outputs, totals
        self._launch("tiles", 1, operands, *fields, padded=padded, transposed=tuple(turning))

    def reduce(self, program: Program, inputs: Operands, targets: Operands, totals: int = 0) -> None:
        """Makes the program's first reduction that is not among the totals, over the modes that `targets` lack.

        A launch reduces one mode, the longest. Its results are reduced again until they are the targets.
        """
        operands = _expanded([*inputs, *targets], inputs[0].shape)
        operands = merged(operands, fastest_last(operands[0]))
        *outer, last = range(len(operands[0].shape))
        if not (dims := repeating_modes(operands[-1])):
            operands, dims, last = _selected(operands, *outer, None, last), [last], last + 1
        shape, mode = operands[0].shape, max(dims, key=lambda mode: (operands[0].shape[mode], mode))
        along = mode == last
        batch: list[int | None] = [m for m in range(last) if m != mode]
        order = [*batch, last] if along else [*(batch or [None]), mode, last]
        inputs, targets = _selected(operands[: len(inputs)], *order), operands[len(inputs) :]
        targets = [replace(view, shape=tuple(1 if m in dims else n for m, n in enumerate(shape))) for view in targets]

        joined = _rows_to_join(inputs) if len(shape) == 2 and not along else 1
        inputs = _joined(inputs, joined)
        tiling, parts = self._reduction_tiling(inputs, along, len(targets))
        partial, extents = parts * joined > 1 or len(dims) > 1, (*shape[:mode], parts * joined, *shape[mode + 1 :])
        results = [self.floats(extents) if partial else view for view in targets]
        outputs, leader = _joined(_selected(results, *order), joined), inputs[0] if along and tiling.ragged else None
        accesses = [access_of(x, tiling.vector, leader, aligned=along or not tiling.ragged) for x in inputs]
        in_chunks = not along and tiling.lines == 1 and not tiling.ragged  # all others store single elements
        accesses += accesses_of(outputs, len(outputs), tiling.vector) if in_chunks else [Access.STRIDED] * len(outputs)
        fields = program, tiling, tuple(accesses), len(outputs), totals
        self._launch("reduce_rows" if along else "reduce_columns", parts, inputs + outputs, *fields)
        if partial:
            kind = program.next_reduction(totals)
            self.reduce(program_of("combine", kind, reductions=(kind,)), results, targets)

    def _reduction_tiling(self, inputs: Operands, along: bool, floats: int) -> tuple[Tiling, int]:
        """For a reduction along the rows, or else down the columns."""
        *batch, rows, columns = inputs[0].shape
        vector, ragged = pick_vector(inputs[0], _streams(inputs), along)
        if along:
            tiling, parts = rules.for_row_reduction(self.gpu, math.prod(batch) * rows, columns // vector, vector)
        else:
            length, light = ceil_div(columns, vector), len(views_in(inputs)) == floats == 1
            tiling, parts = rules.for_column_reduction(self.gpu, math.prod(batch), rows, length, vector, light)
        return replace(tiling, ragged=ragged), parts

    def rows(self, program: Program, inputs: Operands, outputs: Operands, dims: Collection[int]) -> None:
        """Runs a program whose reductions are over `dims`."""
        shape = outputs[0].shape
        operands = _expanded([*inputs, *outputs], shape)
        if not self._resident(program, operands, len(outputs), dims):
            totals: Operands = []
            kept = tuple(1 if mode in dims else n for mode, n in enumerate(shape))
            for kind in program.reductions:
                state = [self.floats(kept) for _ in range(STATE_FLOATS[kind])]
                self.reduce(program, [*inputs, *totals], state, len(totals))
                totals += state
            self.map(program, [*inputs, *totals], outputs, len(totals))

    def _resident(self, program: Program, operands: Operands, outputs: int, dims: Collection[int]) -> bool:
        """Plans one kernel that keeps each row in registers, if there is one that does well."""
        order = fastest_last(operands[0])
        inner = [mode for mode in order if mode in dims]
        if math.prod(merged(operands, inner)[0].shape[:-1]) > 1:
            return False
        operands = merged(operands, [mode for mode in order if mode not in dims], inner)
        source, leader = operands[0], operands[-outputs]
        rows, columns = math.prod(source.shape[:-1]), source.shape[-1]
        if fastest_last(source)[-1] != len(source.shape) - 1:  # neighbours in memory lie in different rows
            if columns <= _LEAST_TRANSPOSED:
                self._launch_rows(program, rules.for_short_columns(columns), operands, outputs, 0)
                return True
            if rows * columns > _SMALL:
                return False
        vector, ragged = pick_vector(leader, _streams(operands))
        registers = max(program.held, ceil_div(sum(view.dtype.itemsize for view in _streams(operands[:-outputs])), 4))
        tiling = rules.for_resident(self.gpu, rows, _length(leader, vector), vector, min(registers, 2), ragged)
        if tiling is not None:
            self._launch_rows(program, tiling, operands, outputs, 0)
        return tiling is not None

    def fill(self, target: View, value: float) -> None:
        if target.span:
            self.map(program_of("constant", value), [], [target])
