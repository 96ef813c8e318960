"""All that a GEMM kernel is specialised on, and the threads, registers and shared memory that follow from it.

A kernel computes out[row, column] = sum over k of a[row, k] * b[column, k], with `a` as the MMA's A operand.
Its rows are the product's M, or N if the config swaps the operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cute_kernels.quant.format import TILE_COLUMNS, TILE_ROWS, Format

_MOST_CLUSTER_BLOCKS = 8
_BARRIERS_AND_PADDING = 1536  # bytes
_REGISTERS_PER_LANE = 512  # of one of a multiprocessor's four schedulers
SCALE_BLOCK = 128  # the K that one fp8 or int8 block scale covers, and the N of a weight's
WIDTH_STEP = 8  # of a wgmma's columns
LIMBS, LIMB_CHUNK = 3, 32  # an fp32 operand is stored as three bf16 limbs, which take turns every 32 of K


def most_cluster_parts(tma: bool, multicast: tuple[int, ...]) -> int:
    """The most parts of K whose blocks fit in one cluster, which then sums them without scratch."""
    return _MOST_CLUSTER_BLOCKS // math.prod(multicast) if tma else 1


def gate_run(weights: Format | None) -> int:
    """The neighbouring rows of a [gate; up] weight that a tile takes from one half: a FragC's, or a packed tile's."""
    return 8 if weights is None else TILE_ROWS


@dataclass(frozen=True)
class Functor:
    """What an epilogue makes of s = sum + bias. By `mode`:

    "add": function(s) + residual. "times": function(s) * residual. "slope": function'(s) * residual.
    "gated": function(s) * the sum for the matching row in the weight's second half.
    """

    function: str | Callable[[Any], Any] | None = None
    mode: str = "add"


@dataclass(frozen=True)
class Scaling:
    """Of 8-bit operands."""

    integer: bool  # int8, not e4m3
    blocks: bool  # scales change along K

    def __str__(self) -> str:
        return f"{'int8' if self.integer else 'e4m3'}, {'block' if self.blocks else 'row and column'} scales"


@dataclass(frozen=True)
class KernelSpec:
    kernel: str
    tile: tuple[int, int, int]  # rows, columns, k
    warps: tuple[int, int, int]  # that do arithmetic, along the same modes
    stages: int
    multicast: tuple[int, int]  # blocks of a cluster along rows and columns
    item_bytes: int
    weights: Format | None
    tma: bool
    cluster_parts: int  # of K, that a cluster's blocks sum among themselves; 1 if none
    store_rounds: int  # a persistent block stores a tile by TMA in this many parts; 0: one tile a block, plain stores
    swap: bool  # the rows are the product's N
    scaling: Scaling | None = None
    limbs: bool = False  # the tile's k counts limbs
    promotes: bool = False  # the tensor cores sum a short run of K at a time, and ordinary fp32 adders the runs
    gated: bool = False  # a tile takes runs of `gate_run` from the weight's two halves in turn
    teams: int = 1  # of `warps` each, which take tiles in turn
    stream_k: bool = False  # idle blocks multiply the ends of the last wave's K
    spare_columns: int = 0  # the most that a tile may give up at run time, so that the tiles share M evenly
    blocks: int = 1  # meant to share a multiprocessor
    vector: int = 1  # elements in a plain store
    whole_runs: bool = False  # K is a multiple of 128 bytes, so one TMA box can hold several runs
    read_once: bool = False  # one tile spans M, so the weight need not stay in L2
    dependent_launch: bool = False
    swizzle_bits: int | None = None  # of dense operand tiles, where not the widest that fits

    def __str__(self) -> str:
        return f"{self.kernel}, tile {self.tile}, warps {self.warps}, {self.stages} stages"

    @property
    def team_warps(self) -> int:
        return math.prod(self.warps)

    @property
    def math_warps(self) -> int:
        return self.teams * self.team_warps

    @property
    def padded_columns(self) -> int:
        return max(self.tile[1], 8)

    @property
    def widths(self) -> range:
        """The numbers of columns that the main loop can multiply, from the tile's down."""
        return range(self.tile[1], self.tile[1] - self.spare_columns - 1, -WIDTH_STEP)

    def width_for(self, columns: Any, tiles: Any, larger: Callable[[Any, Any], Any] = max) -> Any:
        """The narrowest at which so many tiles cover the columns."""
        return larger(((columns - 1) // (tiles * WIDTH_STEP) + 1) * WIDTH_STEP, self.widths[-1])

    @property
    def trims(self) -> bool:
        """Whether tiles are loaded without their padding, which lengthens the producer's loop.

        That costs a few per cent where the tokens are few and a stage has scales to load as well.
        """
        scaled = self.weights is not None or (self.scaling is not None and self.scaling.blocks)
        return not scaled or self.spare_columns > 0 or self.tile[1 - self.weight_side] > 64

    @property
    def weight_side(self) -> int:
        return 0 if self.swap else 1

    @property
    def gate_run(self) -> int:
        return gate_run(self.weights)

    @property
    def out_tile(self) -> tuple[int, int]:
        rows, columns = (self.tile[side] // (2 if self.gated and side == self.weight_side else 1) for side in (0, 1))
        return rows, columns

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.tile[0] * self.padded_columns // (32 * self.warps[0] * self.warps[1])

    @property
    def sums_bytes(self) -> int:
        """Of all of a team's accumulators."""
        return 4 * 32 * self.team_warps * self.accumulators

    @property
    def stage_instructions(self) -> float:
        """A stage's products, counted in wgmmas: 64 rows by 32 bytes of K."""
        return self.tile[0] * self.tile[2] * self.item_bytes / 2048 * (1 + self.limbs)

    @property
    def row_tiles(self) -> int:
        """Of 16 rows, in one warp."""
        return self.tile[0] // (16 * self.warps[0])

    @property
    def decode_steps(self) -> int:
        """The wgmmas along K whose weights are decoded together.

        A stage has at least two such batches, since the one in flight and the next need their own registers.
        """
        return min(4 if self.row_tiles == 1 and self.tile[1] > 32 else 2, self.tile[2] // self.warps[2] // 32)

    @property
    def registers_wanted(self) -> int:
        """An estimate of what a thread that does arithmetic needs to keep from spilling."""
        row_tiles = self.row_tiles
        if self.kernel == "wgmma" and self.weights:
            decoded = 8 * self.decode_steps if row_tiles == 1 else 40 * row_tiles
            return self.accumulators * (1 + (self.tile[1] <= 32)) + 32 + decoded
        if self.kernel == "wgmma":
            run_sums = self.accumulators // row_tiles + 8 if self.promotes else 0
            if self.scaling is not None and self.scaling.blocks:  # a lane's scales along the columns
                run_sums += 2 * min(self.tile[1] // self.scale_granule(1), self.tile[1] // 4)
            return self.accumulators + 32 + run_sums
        if self.weights:
            groups = (self.weights.groups_in(128) > 1) * 24 // row_tiles + 12 * self.weights.zero_points
            return 2 * self.accumulators + 32 + 8 * row_tiles + groups + (0 if self.tma else 24)
        return self.accumulators * (1 + self.promotes) + (112 if self.kernel == "simt" else 88)

    def registers_granted(self, warps: int, blocks: int = 1) -> int:
        return min(_REGISTERS_PER_LANE // math.ceil(warps * blocks / 4) // 8 * 8, 255)

    @property
    def _copy_warps(self) -> int:
        return self.tma + (self.store_rounds > 0 or self.stream_k)

    @property
    def trades_registers(self) -> bool:
        """Whether a whole warpgroup does the copying and gives up its registers to the others."""
        short = self.registers_granted(self.math_warps + self._copy_warps) < self.registers_wanted + (
            24 if self.weights else 16
        )
        return self.kernel == "wgmma" and short and self.math_warps > 4  # a lone warpgroup has all it can use

    @property
    def total_warps(self) -> int:
        return self.math_warps + (4 if self.trades_registers else self._copy_warps)

    @property
    def traded_registers(self) -> tuple[int, int]:
        """For a copying thread and for one that does arithmetic."""
        groups = self.math_warps // 4
        pool = self.registers_granted(self.total_warps) * (groups + 1)
        math_share = (pool - 32) // groups // 8 * 8
        return min(pool - groups * math_share, 56), math_share

    @property
    def math_registers(self) -> int:
        """What a thread that does arithmetic has, after any trade."""
        return self.traded_registers[1] if self.trades_registers else self.registers_granted(self.total_warps)

    @property
    def may_spill(self) -> bool:
        slack = 8 * (self.promotes and not (self.scaling and self.scaling.blocks))
        return self.registers_wanted > self.math_registers + slack

    @property
    def loop_for_each_width(self) -> bool:
        """Otherwise one loop picks the width at each batch of wgmmas, which is slower.

        Where a block has several jobs, the compiler keeps a batch's registers of decoded weights for every loop.
        """
        if self.weights is None or not (self.store_rounds or self.stream_k):
            return True
        kept = (len(self.widths) - 1) * 4 * self.decode_steps * self.row_tiles
        return self.registers_wanted + kept <= self.math_registers

    def scale_granule(self, side: int) -> int:
        """How many neighbouring rows or columns of any warp's tile share a block scale."""
        if side != self.weight_side:
            return 1
        return math.gcd(self.tile[1] // self.warps[1], SCALE_BLOCK) if side else 16

    @property
    def stage_bytes(self) -> int:
        rows, columns, k = self.tile
        if self.weights is None:
            scales = 0
            if self.scaling is not None and self.scaling.blocks:
                entries = (self.tile[side] // self.scale_granule(side) for side in (0, 1))
                scales = sum(math.ceil(4 * count * (k // SCALE_BLOCK) / 128) * 128 for count in entries)
            return (rows + columns) * k * self.item_bytes + scales
        records = rows // TILE_ROWS * self.weights.groups_in(k) * self.weights.record_bytes
        codes = rows // TILE_ROWS * k // TILE_COLUMNS * self.weights.tile_bytes
        return codes + math.ceil(records / 128) * 128 + columns * k * self.item_bytes

    @property
    def deposit_bytes(self) -> int:
        """The padded fp32 tiles that plain stores go through."""
        rows, columns = self.tile[0], self.padded_columns
        return 4 * self.warps[2] * max(rows * (columns + 8), (rows + 4) * columns)

    @property
    def partial_bytes(self) -> int:
        """Those, and the sums that the cluster's other blocks send. They take the stages' place."""
        share = math.ceil(self.tile[0] * self.tile[1] / (8 * self.cluster_parts)) * 32
        return 0 if self.store_rounds else self.deposit_bytes + (self.cluster_parts - 1) * share

    @property
    def shared_bytes(self) -> int:
        rows, columns = self.out_tile
        staging = 2 * rows * columns // self.store_rounds + 4 * max(rows, columns) if self.store_rounds else 0
        return max(self.stages * self.stage_bytes, self.partial_bytes) + staging + _BARRIERS_AND_PADDING
