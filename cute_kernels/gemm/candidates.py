"""The configs worth considering for a kind of product, whatever its N and K."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from cute_kernels.gemm.config import MOST_INT32_TERMS, GemmConfig, Problem, make_spec, objection, oriented
from cute_kernels.gemm.defaults import fill
from cute_kernels.gemm.spec import LIMB_CHUNK, SCALE_BLOCK, KernelSpec
from cute_kernels.runtime.views import ceil_div, round_up

Sketch = tuple[GemmConfig, int]  # with the blocks that should share a multiprocessor
LARGE_M = 1 << 20

# (outputs, warps along them, warps along K, blocks on a multiprocessor), for up to 16 tokens.
# Each warp takes 128 of K at a time. Small blocks leave room for the next kernel's early reads.
_FEW_TOKEN_BLOCKS = [
    (32, 1, 4, 3),
    (32, 1, 4, 4),
    (48, 3, 4, 2),
    (64, 2, 2, 3),
    (64, 2, 2, 4),
    (64, 2, 4, 2),
    (64, 2, 4, 3),
    (80, 5, 2, 2),
    (96, 3, 4, 2),
    (112, 7, 2, 2),
    (128, 4, 2, 2),
    (160, 5, 2, 2),
]
# (outputs, warps along them, warps along K, K), for tiles of up to 64 tokens and for wider ones
_NARROW_BLOCKS = [
    (64, 4, 1, 128),
    (64, 4, 2, 128),
    (64, 4, 2, 256),
    (64, 4, 4, 512),
    (128, 8, 1, 128),
    (128, 8, 1, 256),
    (128, 8, 2, 256),
    (192, 12, 1, 128),
    (192, 12, 1, 256),
    (256, 16, 1, 128),
]
_WIDE_BLOCKS = [(64, 4, 1, 64), (64, 4, 2, 128), (128, 8, 1, 64), (128, 8, 1, 128), (192, 12, 1, 128), (256, 8, 1, 128)]


def _dense_tiles() -> list[tuple[int, int]]:
    """A block's (rows, columns). Widths come in small steps, so that some tile fills the last wave."""
    widths = {64: range(64, 193, 32), 128: range(64, 257, 8), 192: range(64, 209, 16), 256: range(112, 169, 8)}
    return [(rows, columns) for rows in widths for columns in widths[rows]]


def _clusters(tile: tuple[int, int, int], problem: Problem) -> Iterator[tuple[int, int]]:
    """A pair shares its larger operand. Small tiles and medium products, which wait for L2, may share either."""
    yield 1, 1
    either = tile[0] * tile[1] <= 128 * 128 or problem.medium
    if problem.m > tile[0] and (either or tile[0] <= tile[1]):
        yield 2, 1
    if either or tile[0] > tile[1] or problem.m <= tile[0]:
        yield 1, 2


def _dense_wgmma(problem: Problem) -> Iterator[Sketch]:
    k = LIMB_CHUNK if problem.full_fp32 else 128 // problem.item_bytes
    if problem.m <= 64 and not problem.full_fp32:
        depths = (k, 2 * k) if problem.scaling else (k, 2 * k, 4 * k)
        for rows, depth, blocks in itertools.product((64, 128), depths, (1, 2, 3)):
            yield GemmConfig("wgmma", (max(problem.m, 16), rows, depth), swap=True), blocks
        if problem.m < 64:
            return
    for (rows, columns), swap in itertools.product(_dense_tiles(), (False, True)):
        tile = oriented((rows, columns, k), swap)
        copied = columns % 16 and problem.transposed[not swap]
        # At a medium M, a swapped tile that shares M evenly is worth having in every form, since it can narrow.
        even = swap and problem.medium and columns in _token_tiles(problem.m)
        if tile[0] >= 2 * max(problem.m, 64) or (swap and rows == columns and not even) or copied:
            continue
        for cluster in _clusters(tile, problem):
            config = GemmConfig("wgmma", tile, cluster=cluster, swap=swap)
            if even or (not swap and columns % 16 == 0):
                yield config, 1
                if rows == columns:
                    yield config, 2
            if columns % 16 == 0 and rows * columns <= 128 * 128 and not problem.full_fp32:
                yield replace(config, tile=(tile[0], tile[1], 2 * k), persistent=swap), 1
            yield replace(config, persistent=True), 1
            if rows == columns == 128 and problem.activation:
                yield replace(config, persistent=True, teams=2), 1
            if rows == 128:
                yield replace(config, persistent=True, teams=2, warps=oriented((4, 1, 1), swap)), 1


def _token_tiles(m: int) -> list[int]:
    """The narrowest that cover M in one piece, or in two to eight."""
    if m == LARGE_M:
        return list(range(96, 257, 8))
    whole, *pieces = (round_up(ceil_div(m, count), 8) for count in range(1, 9))
    return sorted(tokens for tokens in {whole, *pieces} if min(whole, max(24, m // 4 - 16)) <= tokens <= 256)


def _packed_wgmma(problem: Problem) -> Iterator[Sketch]:
    for persistent in (False, True):
        for tokens in _token_tiles(problem.m):
            for rows, along_rows, along_k, k in _NARROW_BLOCKS if tokens <= 64 else _WIDE_BLOCKS:
                config = GemmConfig("wgmma", (tokens, rows, k), warps=(1, along_rows, along_k), persistent=persistent)
                if not persistent:
                    yield from ((config, blocks) for blocks in (1, 2))
                elif rows > 64:
                    yield config, 1


def _packed_mma(problem: Problem) -> Iterator[Sketch]:
    if problem.m <= 16:
        for rows, along_rows, along_k, blocks in _FEW_TOKEN_BLOCKS:
            yield GemmConfig("mma", (problem.m, rows, 128 * along_k), warps=(1, along_rows, along_k)), blocks
        if problem.weights is not None and problem.weights.bits == 8:  # whose stages are twice the size
            yield GemmConfig("mma", (problem.m, 64, 256), warps=(1, 2, 2)), 2
        if problem.gpu.sm != 90:
            yield GemmConfig("mma", (problem.m, 64, 128), warps=(1, 2, 2)), 1
    else:
        yield GemmConfig("mma", (32, 64, 128), warps=(1, 2, 2)), 1
        yield GemmConfig("mma", (64, 128, 64), warps=(2, 4, 1)), 1


def _dense_async(problem: Problem, kernel: str) -> Iterator[Sketch]:
    """By (M, N, K in runs of 32 bytes), and warps."""
    if kernel == "simt":
        shapes = [
            ((128, 128, 4), (4, 2, 1)),
            ((64, 64, 8), (2, 1, 4)),
            ((32, 64, 8), (1, 2, 4)),
            ((16, 64, 8), (1, 2, 4)),
        ]
    elif problem.scaling is not None:
        run = SCALE_BLOCK // 32
        shapes = [((64, 128, run), (2, 4, 1)), ((16, 64, 2 * run), (1, 2, 2))]
    else:
        shapes = [((128, 128, 2), (2, 2, 1)), ((64, 64, 4), (2, 2, 1)), ((16, 64, 8), (1, 2, 2))]
    item_bytes = 4 if kernel == "simt" else problem.item_bytes
    for (m, n, runs), warps in shapes:
        yield (
            GemmConfig(kernel, (m, n, 32 * runs // item_bytes), warps=warps, stages=3 if kernel == "simt" else None),
            1,
        )


def kind_of(problem: Problem) -> Problem:
    """What the candidates depend on. `problem.m` is a step of `rules.planned_m`, or LARGE_M for all above them."""
    return replace(problem, n=0, k=2 * MOST_INT32_TERMS if problem.k > MOST_INT32_TERMS else 64, batches=1)


@functools.lru_cache(maxsize=512)
def unsplit_candidates(kind: Problem, kernel: str) -> list[tuple[GemmConfig, KernelSpec]]:
    if kind.weights is not None and kernel != "simt":
        sketches = _packed_wgmma(kind) if kernel == "wgmma" else _packed_mma(kind)
    else:
        sketches = _dense_wgmma(kind) if kernel == "wgmma" else _dense_async(kind, kernel)
    found, first = {}, None
    for sketch, blocks in sketches:
        if sketch.persistent and not kind.tma_store:
            continue
        config = fill(sketch, kind, blocks)
        first = first or config
        if objection(config, kind) is None:
            spec = make_spec(config, kind)
            if spec.blocks >= blocks and not spec.may_spill and (spec.stages > 2 or blocks == 1):
                found[config] = spec
    assert first is not None
    return list(found.items()) or [(first, make_spec(first, kind))]  # then `choose` reports why none can run
