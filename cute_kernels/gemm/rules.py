"""Which kernel runs a product by default, and its candidate configs from the cheapest on."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from cute_kernels.gemm.candidates import LARGE_M, kind_of, unsplit_candidates
from cute_kernels.gemm.config import (
    COARSE_M,
    COARSE_STEP,
    MOST_PARTS,
    GemmConfig,
    Problem,
    make_spec,
    objection,
    tile_counts,
)
from cute_kernels.gemm.cost import cost, family
from cute_kernels.gemm.rates import RATES
from cute_kernels.gemm.spec import WIDTH_STEP, KernelSpec, most_cluster_parts
from cute_kernels.gemm.tails import share_tails
from cute_kernels.runtime.views import round_up

# All M up to a step get that step's config, so that a layer needs few kernels.
COARSE_STEPS = COARSE_M[COARSE_STEP - 1 :: COARSE_STEP]
PACKED_STEPS = (1, 8, 16, 24, 32, 48, 64, 80, 104, 128, 160, *COARSE_STEPS)
_DENSE_STEPS = (16, 32, 48, 64, 128, *COARSE_STEPS)
LARGE_STEP = 16
_LEAST_LIMBS_K, _LEAST_LIMBS_SIDE, _LEAST_LIMBS_WORK = 512, 96, 1 << 28  # below these, splitting does not pay


def planned_m(problem: Problem) -> int:
    steps = _DENSE_STEPS if problem.weights is None else PACKED_STEPS
    return next((step for step in steps if step >= problem.m), round_up(problem.m, LARGE_STEP))


def default_kernel(problem: Problem) -> str:
    m, n, k, hopper = problem.m, problem.n, problem.k, problem.gpu.sm == 90
    if problem.full_fp32:
        pays = (
            k >= _LEAST_LIMBS_K and min(m, n) >= _LEAST_LIMBS_SIDE and problem.batches * m * n * k >= _LEAST_LIMBS_WORK
        )
        return "wgmma" if hopper and pays else "simt"
    return "wgmma" if hopper and not (problem.weights and m <= 16) else "mma"


@functools.lru_cache(maxsize=1 << 14)
def _split(config: GemmConfig, kind: Problem, parts: int, stream_k: bool) -> tuple[GemmConfig, KernelSpec] | None:
    config = replace(config, split_k=parts, stream_k=stream_k)
    return None if objection(config, kind) else (config, make_spec(config, kind))


def _splits(config: GemmConfig, spec: KernelSpec, problem: Problem) -> Iterator[tuple[int, bool]]:
    """Numbers of parts that still fit on the GPU at once, and whether to use stream-K."""
    units, k_tiles = tile_counts(config, problem)
    peers = math.prod(spec.multicast)
    rooms = [
        min(problem.gpu.processors * blocks // (units * peers), k_tiles // 2, MOST_PARTS) for blocks in (1, spec.blocks)
    ]
    in_cluster = most_cluster_parts(spec.tma, spec.multicast)
    if not spec.store_rounds:
        yield from ((parts, False) for parts in range(2, min(rooms[1], in_cluster) + 1))
        yield from ((parts, False) for parts in set(rooms) if parts > in_cluster)
    priced = "tail sums" in RATES[family(spec, problem)]  # or stream-K would seem to be free
    if priced and share_tails(spec, units, k_tiles, problem.gpu.processors):
        yield 1, True


@functools.lru_cache(maxsize=256)
def _ranked(problem: Problem, kernel: str) -> list[GemmConfig]:
    kind = kind_of(problem if problem.m <= _DENSE_STEPS[-1] else replace(problem, m=LARGE_M))
    options = []
    for config, spec in unsplit_candidates(kind, kernel):
        options += [(config, spec), *(_split(config, kind, *split) for split in _splits(config, spec, problem))]
    ends = [problem, replace(problem, m=problem.m - COARSE_STEP + WIDTH_STEP)] if problem.medium else [problem]
    costs = {
        config: sum(cost(spec, config.split_k or 1, end) for end in ends) for config, spec in filter(None, options)
    }
    return sorted(costs, key=costs.__getitem__)


def candidates(problem: Problem, kernel: str) -> Iterator[GemmConfig]:
    return iter(_ranked(replace(problem, m=planned_m(problem), k=max(problem.k, 1)), kernel))
