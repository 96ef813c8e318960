"""From a problem to a complete config: a pure function."""

from __future__ import annotations

import itertools
from dataclasses import replace

from cute_kernels.gemm.config import GemmConfig, Problem, make_spec, objection, tile_counts
from cute_kernels.gemm.defaults import fill
from cute_kernels.gemm.rules import candidates, default_kernel
from cute_kernels.gemm.tails import share_tails


def choose(problem: Problem, wish: GemmConfig | None = None) -> GemmConfig:
    """The config to run: `wish` where it speaks, and the rules' choice elsewhere."""
    given = wish.given() if wish else {}
    kernel = given.get("kernel") or default_kernel(problem)
    if kernel == "naive":
        config = GemmConfig("naive")
    elif "tile" in given:
        config = fill(replace(GemmConfig(kernel), **given), problem)
    else:
        options = (replace(option, **given) for option in candidates(problem, kernel))
        first = next(options)
        config = next((o for o in itertools.chain([first], options) if objection(o, problem) is None), first)
    if reason := objection(config, problem):
        raise ValueError(f"config is {wish!r}, which cannot run this product: {reason}")
    if kernel == "naive":
        return config
    # A call that cannot use these settings runs without them, so one config serves all of a layer's calls.
    parts = min(config.split_k or 1, max(1, tile_counts(config, problem)[1]))
    config = replace(config, split_k=parts)
    config = config if problem.tma_store else replace(config, persistent=False, teams=1)
    if config.stream_k:
        tails = share_tails(make_spec(config, problem), *tile_counts(config, problem), problem.gpu.processors)
        config = replace(config, stream_k=tails is not None)
    return config
