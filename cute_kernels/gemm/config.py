"""`GemmConfig`, the problem it is chosen for, and the rules that make the two a kernel's specialisation."""

from __future__ import annotations

import ast
import functools
import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from cute_kernels.gemm.spec import LIMB_CHUNK, LIMBS, SCALE_BLOCK, WIDTH_STEP, KernelSpec, Scaling, most_cluster_parts
from cute_kernels.quant.format import TILE_COLUMNS, Format
from cute_kernels.runtime.hardware import Gpu
from cute_kernels.runtime.views import ceil_div, round_up
from layouts import Swizzle

KERNELS = ("wgmma", "mma", "simt", "naive")
MOST_STAGES = 32
MOST_PARTS = 1024
MOST_INT32_TERMS = (1 << 17) - 1  # products of int8 codes whose sum cannot overflow
COARSE_M, COARSE_STEP = range(129, 513), 64  # where arithmetic counts, and so many M share a config
_SWIZZLES = [Swizzle(bits, 4, 3) for bits in range(4)]
_TUPLE_LENGTHS = {"tile": 3, "warps": 3, "cluster": 2}


@dataclass(frozen=True)
class GemmConfig:
    """How a product runs. Whatever is left None is chosen by the library's rules."""

    kernel: str | None = None  # one of KERNELS
    tile: tuple[int, int, int] | None = None  # a block's (M, N, K)
    stages: int | None = None  # of the shared-memory pipeline
    swizzle: Swizzle | None = None  # of dense tiles that cp.async fills, on byte addresses; None: free of conflicts
    cluster: tuple[int, int] | None = None  # blocks along (M, N) that share operand tiles by multicast
    split_k: int | None = None  # blocks that share one tile's K
    warps: tuple[int, int, int] | None = None  # math warps along (M, N, K)
    swap: bool | None = None  # compute the transpose, so that N is the MMA's M
    tma: bool | None = None  # load by TMA from a producer warp, not by cp.async
    persistent: bool | None = None  # a block walks over many tiles and stores them by TMA
    teams: int | None = None  # 2: two sets of `warps` take a persistent block's tiles in turn
    stream_k: bool | None = None  # blocks that the last wave leaves idle multiply the ends of the others' K
    band: int | None = None  # tiles are visited in bands this many clusters high
    text: ClassVar[str]  # each config's own fields, in a form that a torch op can take

    def __post_init__(self) -> None:
        if self.kernel is not None and self.kernel not in KERNELS:
            raise ValueError(f"kernel is {self.kernel!r}; use one of {', '.join(KERNELS)}")
        for name in ("stages", "band", "teams", "split_k", *_TUPLE_LENGTHS):
            value, length = getattr(self, name), _TUPLE_LENGTHS.get(name)
            if value is None:
                continue
            numbers = tuple(value) if length and isinstance(value, tuple | list) else (value,)
            wanted = f"a tuple of {length} positive ints" if length else "a positive int"
            if len(numbers) != (length or 1) or any(type(number) is not int for number in numbers):
                raise TypeError(f"{name} is {value!r}; pass {wanted}")
            if min(numbers) < 1:
                raise ValueError(f"{name} is {value!r}; pass {wanted}")
            if isinstance(value, list):
                object.__setattr__(self, name, numbers)
        if not isinstance(self.swizzle, Swizzle | None):
            raise TypeError(f"swizzle is a {type(self.swizzle).__name__}; pass a layouts.Swizzle")
        if self.swizzle is not None and self.swizzle not in _SWIZZLES:
            raise ValueError(f"swizzle is {self.swizzle}; use Swizzle(bits, 4, 3) on byte addresses, with 0 to 3 bits")
        for name in ("swap", "tma", "persistent", "stream_k"):
            if not isinstance(getattr(self, name), bool | None):
                raise TypeError(f"{name} is {getattr(self, name)!r}; pass True, False or None")
        values = {**self.given(), "swizzle": None if self.swizzle is None else self.swizzle.bits}
        object.__setattr__(self, "text", repr(values))

    def given(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    def __repr__(self) -> str:
        return f"GemmConfig({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


@functools.lru_cache(maxsize=256)
def config_from_text(text: str) -> GemmConfig:
    values = ast.literal_eval(text)
    return GemmConfig(**values | {"swizzle": None if values["swizzle"] is None else _SWIZZLES[values["swizzle"]]})


@dataclass(frozen=True)
class Problem:
    """All that the choice of a config depends on."""

    m: int
    n: int
    k: int
    batches: int
    item_bytes: int
    gpu: Gpu
    weights: Format | None = None
    tf32: bool = False
    tma_store: bool = True  # the output, bias and residual suit a persistent kernel
    residual: bool = False
    activation: bool = False  # one that takes time
    scaling: Scaling | None = None
    gated: bool = False  # n counts both halves of the weight
    transposed: tuple[bool, bool] = (False, False)  # whether a 16-bit a, or b, is contiguous along M, or N

    @property
    def full_fp32(self) -> bool:
        return self.item_bytes == 4 and not self.tf32

    @property
    def medium(self) -> bool:
        """Dense 16-bit, with an M at which memory, L2 and arithmetic all count."""
        return self.m in COARSE_M and self.item_bytes == 2 and self.weights is None


def oriented(values: Any, swap: bool | None) -> Any:
    """(M, N, ...) as a kernel's (rows, columns, ...), and back."""
    return (values[1], values[0], *values[2:]) if swap else tuple(values)


def _spare_columns(config: GemmConfig, problem: Problem) -> int:
    assert config.tile
    if config.kernel != "wgmma" or not config.swap or problem.m not in COARSE_M or problem.transposed[0]:
        return 0
    if problem.item_bytes == 4 or (problem.scaling and problem.scaling.integer):  # their wgmmas come in fewer widths
        return 0
    tiles = ceil_div(round_up(problem.m, COARSE_STEP), config.tile[0])
    return round_up(ceil_div(COARSE_STEP, tiles), WIDTH_STEP) - WIDTH_STEP


def make_spec(config: GemmConfig, problem: Problem) -> KernelSpec:
    """For a complete config. Nothing is checked here: see `objection`."""
    assert config.kernel and config.tile and config.stages and config.split_k and config.cluster
    rows, columns, k = oriented(config.tile, config.swap)
    limbs, scaling = problem.full_fp32 and config.kernel == "wgmma", problem.scaling
    whole_sums = scaling is None or (scaling.integer and not scaling.blocks and problem.k <= MOST_INT32_TERMS)
    in_cluster = config.split_k <= most_cluster_parts(bool(config.tma), config.cluster)
    streams = problem.weights is not None or (bool(config.tma) and k * problem.item_bytes > 128)
    spec = KernelSpec(
        kernel=config.kernel,
        tile=(rows, columns, LIMBS * k if limbs else k),
        warps=oriented(config.warps, config.swap),
        stages=config.stages,
        multicast=oriented(config.cluster, config.swap),
        item_bytes=2 if limbs else problem.item_bytes,
        weights=problem.weights,
        tma=bool(config.tma),
        cluster_parts=config.split_k if in_cluster else 1,
        store_rounds=int(bool(config.persistent)),
        swap=bool(config.swap),
        teams=config.teams or 1,
        stream_k=bool(config.stream_k),
        spare_columns=_spare_columns(config, problem),
        scaling=scaling,
        limbs=limbs,
        promotes=limbs or not whole_sums,
        gated=problem.gated and in_cluster,
        whole_runs=limbs or (streams and problem.k * problem.item_bytes % 128 == 0),
        read_once=bool(config.tma) and not problem.weights and problem.m <= config.tile[0] <= 128,
        dependent_launch=problem.gpu.sm >= 90,
        swizzle_bits=None if config.swizzle is None else config.swizzle.bits,
    )
    if spec.partial_bytes > problem.gpu.shared_per_block() - 2048:  # no room for the others' sums
        spec = replace(spec, cluster_parts=1, gated=spec.gated and config.split_k == 1)
    while spec.store_rounds and spec.shared_bytes > problem.gpu.shared_per_block():
        rounds = next((r for r in range(spec.store_rounds + 1, 9) if spec.out_tile[1] % (8 * r) == 0), None)
        if rounds is None:
            break
        spec = replace(spec, store_rounds=rounds)
    fitting = (
        blocks
        for blocks in (4, 3, 2)
        if spec.shared_bytes <= problem.gpu.shared_per_block(blocks)
        and spec.registers_wanted <= spec.registers_granted(spec.total_warps, blocks)
    )
    return replace(spec, blocks=next(fitting, 1))


def _warp_tile_objection(spec: KernelSpec) -> str | None:
    extents = spec.tile[0], spec.padded_columns, spec.tile[2]
    if any(size % count for size, count in zip(extents, spec.warps, strict=True)):
        return "warps must divide tile"
    rows, columns, k = (size // count for size, count in zip(extents, spec.warps, strict=True))
    if spec.weights is not None:
        if rows % 16 or columns % 8 or k & (k - 1) or k < TILE_COLUMNS or 1 < spec.tile[1] < 8 or spec.tile[0] > 384:
            return "a warp needs 16 x i outputs (384 a block at most), 8 x j tokens or just 1, and 64, 128, 256... of K"
    elif spec.kernel == "wgmma":
        if rows % 16 or columns % 8 or k * spec.item_bytes % 32 or (k & (k - 1) and not spec.limbs):
            return "tile needs multiples of 16 for each warp (8 along the MMA's N), and a power of two for K"
    elif any(size & (size - 1) for size in (*spec.tile, rows, columns, k)) or min(rows, columns) < 16 or k < 16:
        return "each extent of a warp's tile must be a power of two, 16 or more"
    if spec.kernel == "simt" and columns < 32:
        return "a simt warp needs 32 or more columns"
    if spec.kernel == "wgmma" and (spec.warps[0] % 4 or spec.warps[1] > 1 or not 8 <= spec.tile[1] <= 256):
        return "wgmma needs whole warpgroups along the MMA's M, and one warp and 8 to 256 elements along its N"
    return None


def _arithmetic_objection(spec: KernelSpec, config: GemmConfig, problem: Problem) -> str | None:
    if spec.kernel == "mma" and problem.full_fp32:
        return "mma takes fp32 only where torch allows tf32; use kernel='simt' or 'wgmma'"
    if spec.limbs and (spec.tile[2] != LIMBS * LIMB_CHUNK or spec.warps[2] > 1 or config.split_k != spec.cluster_parts):
        return f"fp32 on wgmma needs a tile's K of {LIMB_CHUNK} in one warp, and no split of K beyond a cluster"
    if spec.scaling is not None:
        if not spec.scaling.integer and problem.gpu.sm < 89:
            return f"e4m3 needs tensor cores from sm_89 on, and this GPU is sm_{problem.gpu.sm}"
        if spec.tile[2] % (SCALE_BLOCK * spec.warps[2]):
            return f"8-bit operands need a multiple of {SCALE_BLOCK} of K for each warp"
    if spec.gated:
        pairs = spec.tile[spec.weight_side] % (2 * spec.gate_run) == 0
        in_one_warp = (
            spec.tile[0] % (32 * spec.warps[0]) == 0 if spec.weights else not spec.swap and spec.tile[1] % 32 == 0
        )
        if not pairs or (spec.store_rounds and not in_one_warp):
            return "a gated tile needs a multiple of 32 along N, and if it is persistent, so does each warp"
    return None


def objection(config: GemmConfig, problem: Problem) -> str | None:
    """Why a complete config cannot run this problem, or None if it can."""
    if config.kernel in ("simt", "naive") and (problem.weights or problem.scaling):
        return "a QuantizedWeight or an 8-bit operand runs on the mma and wgmma kernels only"
    if config.kernel == "naive":
        return None
    spec, gpu = make_spec(config, problem), problem.gpu
    peers = math.prod(spec.multicast)
    if (spec.kernel == "wgmma" or spec.tma) and gpu.sm != 90:
        return f"wgmma and TMA kernels need sm_90, and this GPU is sm_{gpu.sm}"
    if spec.kernel == "wgmma" and not spec.tma:
        return "wgmma needs tma=True"
    if config.swizzle is not None and (spec.tma or spec.weights is not None):
        return "only dense tiles that cp.async fills take a swizzle; use kernel='mma' or 'simt'"
    if spec.weights is not None and not config.swap:
        return "a QuantizedWeight is the MMA's A operand, so it needs swap=True"
    if peers > 1 and (spec.kernel != "wgmma" or max(spec.multicast) > 2 or spec.tile[1] % (8 * spec.multicast[0])):
        return "multicast needs wgmma, shared tiles that are multiples of 16, and at most 2 blocks each way"
    if spec.tile[1] % 16 and not spec.weights and (spec.item_bytes == 1 or spec.limbs):
        return "8-bit and fp32 operands need tiles that are multiples of 16"
    if spec.weights is not None and spec.multicast[1] > 1:
        return "packed weights are not multicast; use a cluster of (1, 2) to share the activations"
    if spec.store_rounds and (spec.kernel != "wgmma" or config.split_k != 1 or spec.warps[2] > 1):
        return "a persistent kernel needs wgmma and no split of K"
    if spec.teams > 1 and (spec.teams > 2 or not spec.store_rounds or spec.promotes):
        return "a block has one team, or two if it is persistent and its operands are neither e4m3 nor block-scaled"
    if spec.stream_k and (spec.kernel != "wgmma" or peers > 2 or spec.teams > 1 or config.split_k != 1):
        return "stream_k needs wgmma, one team, at most two blocks in a cluster and no other split of K"
    if not 2 <= spec.stages <= MOST_STAGES or (config.split_k or 1) > MOST_PARTS or spec.total_warps > 32:
        return f"the limits are 2 to {MOST_STAGES} stages, {MOST_PARTS} parts of K and 32 warps"
    if reason := _warp_tile_objection(spec) or _arithmetic_objection(spec, config, problem):
        return reason
    if spec.shared_bytes > gpu.shared_per_block():
        return f"it needs {spec.shared_bytes} bytes of shared memory, and a block has {gpu.shared_per_block()}"
    granted = spec.math_registers
    sums = spec.accumulators + (spec.tile[1] // 2 if spec.promotes else 0)
    one_wgmma = spec.tile[1] // 2 if spec.kernel == "wgmma" else 0  # must fit before registers are traded
    if sums + 32 > granted or one_wgmma + 32 > spec.registers_granted(spec.total_warps):
        return f"{sums} accumulators do not fit in a thread's {granted} registers; use more warps"
    return None


def tile_counts(config: GemmConfig, problem: Problem) -> tuple[int, int]:
    """(clusters' worth of output tiles, tiles along K)"""
    assert config.tile and config.cluster
    m, n = (ceil_div(size, config.tile[i] * config.cluster[i]) for i, size in enumerate((problem.m, problem.n)))
    return m * n * problem.batches, ceil_div(problem.k, config.tile[2])
