"""Packed weights in a stage of shared memory: how they get there, and how a lane finds its share."""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from cute_kernels.device import ptx
from cute_kernels.device.convert import DTYPES
from cute_kernels.device.fragments import FragA
from cute_kernels.device.handle import Handle
from cute_kernels.device.quantized import FragS, FragZP, decode
from cute_kernels.device.shared import SharedTile
from cute_kernels.gemm.kernels.feed import Feed
from cute_kernels.gemm.spec import KernelSpec
from cute_kernels.quant.format import PACKING, PER_CHANNEL, RECORD_ORDER, TILE_COLUMNS, TILE_ROWS, WORD_BYTES, Format
from layouts import Layout


def weights_of(spec: KernelSpec) -> Format:
    assert spec.weights is not None
    return spec.weights


def packed_feeds(spec: KernelSpec, x: cute.Tensor) -> list[Feed]:
    """For the activations, the codes and the group records."""
    weights = weights_of(spec)
    rows, tokens, k = spec.tile
    tile_words, record_words = weights.tile_bytes // WORD_BYTES, weights.record_bytes // WORD_BYTES
    codes = SharedTile(Int64, (rows // TILE_ROWS * tile_words, k // TILE_COLUMNS), 0, tile_words, False, spec.stages)
    records = rows // TILE_ROWS * record_words
    groups = SharedTile(Int64, (records, weights.groups_in(k)), 0, records, False, spec.stages)
    k_tiles_per_group = 0 if weights.group == PER_CHANNEL else max(1, weights.group // k)
    read_once = tokens <= 64
    activations = SharedTile.for_mma(x.element_type, (tokens, k), 1, spec.stages)
    return [
        Feed(activations, 1, whole_runs=spec.whole_runs, trims=spec.trims),
        Feed(codes, 0, whole_runs=True, sealed=True, read_once=read_once, gate_run=tile_words * spec.gated),
        Feed(groups, 0, k_tiles_per_group, sealed=True, read_once=read_once, gate_run=record_words * spec.gated),
    ]


def _as_cute(layout: Layout) -> cute.Layout:
    return cute.make_layout(layout.shape, stride=layout.stride)


def lane_code_offset(weights: Format, dtype: Any) -> Int32:
    """Bytes from the start of a packed tile to this lane's first 16."""
    lanes = cute.composition(_as_cute(PACKING[weights.bits]), cute.get(FragA.layout_for(dtype), mode=[0]))
    return cute.crd2idx(cute.arch.lane_idx(), lanes) * weights.bits // 8


def lane_record_index() -> Int32:
    """Of this lane's first row among a record's scales or zero points."""
    return cute.crd2idx(FragS.row(0), _as_cute(RECORD_ORDER))


class PackedStage(Handle):
    """One warp's view. Rows and columns count from its `origin`, (row, k), and are known at compile time."""

    def __init__(self, spec: KernelSpec, codes: SharedTile, groups: SharedTile, origin: tuple, dtype: Any) -> None:
        self.weights, self.codes, self.groups, self.dtype = weights_of(spec), codes, groups, dtype
        self.row_tile, self.k = origin[0] // TILE_ROWS, origin[1]
        self.lane_bytes, self.lane_index = lane_code_offset(self.weights, dtype), lane_record_index()
        depth = spec.tile[2] // spec.warps[2]
        self.span = depth if self.weights.group == PER_CHANNEL else min(depth, self.weights.group)  # of one FragS

    def words(self, stage: Int32, row: int, k: int) -> list[Int32]:
        """This lane's codes of the packed tile that holds (row, k)."""
        run = self.codes.run
        origin, offset = (self.row_tile * run, self.k // TILE_COLUMNS), (row // TILE_ROWS * run, k // TILE_COLUMNS)
        address = self.codes.address(stage, origin, offset) + self.lane_bytes
        return [word for at in range(0, self.weights.tile_bytes, 512) for word in ptx.load_shared(address + at, 4)]

    def group(self, stage: Int32, row: int, k: int) -> tuple[FragS, FragZP]:
        weights = self.weights
        first, later = (0, 0) if weights.group == PER_CHANNEL else (self.k // weights.group, k // weights.group)
        record = self.groups.address(stage, (0, first), (0, later))
        record += (self.row_tile + row // TILE_ROWS) * weights.record_bytes
        scales = FragS.load_shared(record + self.lane_index * weights.scale_bytes, DTYPES[weights.scale_dtype])
        if weights.zero_points:
            return scales, FragZP.load_shared(record + TILE_ROWS * weights.scale_bytes + self.lane_index)
        return scales, FragZP.symmetric(weights.bits)

    def decode(self, words: list[Int32], k: int, zeros: FragZP) -> FragA:
        bits = self.weights.bits
        return decode(words, PACKING[bits], bits, k % TILE_COLUMNS // 16, zeros, self.dtype)
