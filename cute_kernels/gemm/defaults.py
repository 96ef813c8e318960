"""The settings that follow from a kernel and its tile."""

from __future__ import annotations

from dataclasses import replace

from cute_kernels.gemm.config import GemmConfig, Problem, make_spec, oriented

_MOST_DEFAULT_STAGES = 12


def _default_warps(config: GemmConfig, problem: Problem) -> tuple[int, int, int]:
    rows, columns, k = oriented(config.tile, config.swap)
    if config.kernel == "wgmma":
        groups = 3 if rows == 192 else min(2, max(1, rows // 64))
        return oriented((4 * groups, 1, 1), config.swap)
    if problem.weights is not None:
        along_rows = rows // 32 if rows % 32 == 0 else 1
        return oriented((along_rows, 1, max(1, min(8 // along_rows, k // 64))), config.swap)
    along_rows = max(1, rows // (32 if config.kernel == "simt" else 64))
    return oriented((along_rows, max(1, columns // (64 if config.kernel == "simt" else 32)), 1), config.swap)


def fill(config: GemmConfig, problem: Problem, blocks: int = 1) -> GemmConfig:
    """Completes a config that names its kernel and tile, with the stages that fit `blocks` on a multiprocessor."""
    tma = problem.gpu.sm == 90 and (config.kernel == "wgmma" or problem.weights is not None)
    defaults = GemmConfig(band=8, teams=1, cluster=(1, 1), split_k=1, swap=problem.weights is not None, tma=tma)
    config = replace(defaults, **config.given())
    config = replace(
        config,
        warps=config.warps or _default_warps(config, problem),
        persistent=bool(config.persistent),
        stream_k=bool(config.stream_k),
    )
    if config.stages is None:
        budget = problem.gpu.shared_per_block(blocks)
        most = _MOST_DEFAULT_STAGES if config.tma else 4

        def fits(stages: int) -> bool:
            spec = make_spec(replace(config, stages=stages), problem)
            return spec.shared_bytes <= budget and spec.store_rounds <= (1 if stages > 4 or problem.residual else 2)

        config = replace(config, stages=next((stages for stages in range(most, 2, -1) if fits(stages)), 2))
    return config
