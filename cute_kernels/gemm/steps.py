"""The launches of one product: copies of operands that need one, the GEMM, and a sum of its parts."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from cute_kernels.gemm.choose import choose
from cute_kernels.gemm.config import GemmConfig, Problem, make_spec, oriented, tile_counts
from cute_kernels.gemm.spec import LIMB_CHUNK, LIMBS, Functor, KernelSpec
from cute_kernels.gemm.tails import share_tails
from cute_kernels.runtime.launch import Launch
from cute_kernels.runtime.steps import Steps
from cute_kernels.runtime.views import View, round_up

BATCH, M, N = range(3)  # modes of the output; operands are (batch, M or N, K)
K = 2
_FEW_ROWS, _MANY_ROWS, _STAGED_BYTES = 16, 513, 64 << 10  # when activations are reordered
_PATIENCE = 2  # looks for a helper's tail, for each stage that doing without it would cost
_RUN = 4  # outputs in a wide store
_BUSY_THREADS = 64  # on each multiprocessor, below which a sum of parts needs more threads and not wider loads
_FALLBACK = GemmConfig("simt", (128, 128, 32), stages=3)  # few blocks, since they nearly always leave at once


class Operands(NamedTuple):
    a: View
    b: View  # dense, or packed codes in the kernel's own order
    groups: View | None = None
    scales: tuple[View | None, View | None] = (None, None)  # along M and along N


class Outputs(NamedTuple):
    out: View
    bias: View | None = None
    residual: View | None = None

    def in_runs(self) -> Outputs | None:
        """For a kernel whose threads each finish `_RUN` neighbours along N. None if the tensors do not allow it."""
        out, bias, residual = self
        if out.shape[N] % _RUN or not all(view.vectorises(N) for view in (out, residual) if view):
            return None
        return Outputs(out.specialised(N), bias, residual and residual.specialised(N))


def _by_rows(*views: View | None) -> list[View | None]:
    return [view and view.select(1, 2, 0) for view in views]


class ProductSteps(Steps):
    launchers = "cute_kernels.gemm.kernels.launchers"

    def copy(self, source: View, target: View) -> View:
        self.launch("copy", self.gpu.sm >= 90, source.specialised(None), target)
        return target

    def flatten(self, view: View, count: int, dirty: bool = False) -> View:
        """(batch, rows, columns) with the first `count` modes as one, through a copy if need be or if `dirty`."""
        merged = view.merge(count)
        if merged is None or dirty:
            # One copy serves all batches that repeat it.
            repeats = merged is not None and len(merged.shape) == 3 and merged.stride[0] == 0
            source = replace(view, shape=(1,) * count + view.shape[count:]) if repeats else view
            merged = self.copy(source, self.buffer(view.dtype, source.shape)).expand(view.shape).merge(count)
        assert merged is not None
        return merged if len(merged.shape) == 3 else merged.select(None, 0, 1)

    def operand(self, view: View, count: int, k_major: bool) -> View:
        """Flattened, and fit for 16-byte loads."""
        if view.merge(count) is not None:
            flat = self.flatten(view, count)
            for mode in (K,) if k_major else (K, M):
                if flat.vectorises(mode):
                    return flat.specialised(mode)
            if not k_major and flat.stride[M] == 1:  # keep the transposition, so that the copy is coalesced
                return self.flatten(flat.select(0, 2, 1), 1, dirty=True).select(0, 2, 1).specialised(M)
        return self.flatten(view, count, dirty=True).specialised(K)

    def reorder(self, x: View, order: View) -> View:
        """One batch of activations, with its columns in an act-order weight's order."""
        _, rows, columns = x.shape
        target, pitch = self.buffer(x.dtype, (1, rows, order.shape[0])).specialised(K), round_up(2 * columns, 16)
        lines = max(1, min(4, _STAGED_BYTES // pitch)) if rows >= _MANY_ROWS else 1
        shared_bytes = max(1 << (lines * pitch - 1).bit_length(), 16 << 10)
        if rows <= _FEW_ROWS or shared_bytes > self.gpu.shared_per_block():
            lines = shared_bytes = 0
        tensors = x.select(M, K), target.select(M, K), order
        self.launch("reorder", self.gpu.sm >= 90, lines, shared_bytes, *tensors, self.gpu.processors)
        return target

    def limbs(self, operands: Operands, exponents: View) -> Operands:
        """fp32 operands as bf16 limbs, each with the same mode contiguous."""
        sources, targets, results = [], [], []
        for operand in (operands.a, operands.b):
            modes = (0, 1, 2) if operand.unit == K else (0, 2, 1)
            source = replace(operand, shape=(operand.shape[0] if operand.stride[0] else 1, *operand.shape[1:]))
            shape = (*source.shape[:K], LIMBS * round_up(source.shape[K], LIMB_CHUNK))
            target = self.buffer(torch.bfloat16, tuple(shape[mode] for mode in modes)).specialised(2)
            sources.append(source.select(*modes))
            targets.append(target)
            results.append(target.select(*modes).expand((operand.shape[0], *shape[1:])).specialised(operand.unit))
        self.launch("split_limbs", (operands.a.unit == K, operands.b.unit == K), *sources, *targets, exponents)
        return Operands(results[0], results[1])

    def sum_parts(self, functor: Functor, parts: View, outputs: Outputs) -> None:
        many = math.prod(outputs.out.shape) >= _RUN * _BUSY_THREADS * self.gpu.processors
        runs = outputs.in_runs() if many and parts.shape[1] else None
        tensors = parts.specialised(3), *_by_rows(*(runs or outputs))
        self.launch("sum_parts", functor, self.gpu.sm >= 90, _RUN if runs else 1, *tensors)

    def sum_nothing(self, functor: Functor, outputs: Outputs) -> None:
        batches, m, n = outputs.out.shape
        self.sum_parts(functor, View.compact(outputs.out.slot, torch.float32, (batches, 0, m, n)), outputs)

    def gemm(
        self,
        problem: Problem,
        config: GemmConfig,
        functor: Functor,
        operands: Operands,
        outputs: Outputs,
        exponents: View | None = None,
    ) -> tuple[KernelSpec, Launch]:
        assert config.cluster and config.band
        spec, (out, bias, residual) = make_spec(config, problem), outputs
        if runs := outputs.in_runs():
            out, bias, residual = runs
            spec = replace(spec, vector=1 if spec.store_rounds else _RUN)
        else:
            out = out.specialised(next((mode for mode in (N, M) if out.contiguous_in(mode)), None))
        (clusters, k_tiles), scratch, tail = tile_counts(config, problem), None, 0
        peers = math.prod(config.cluster)
        if spec.stream_k and (tails := share_tails(spec, clusters, k_tiles, self.gpu.processors)):
            clusters, tail = clusters + tails.helpers, tails.length
            scratch = self.buffer(torch.float32, (tails.units * peers, spec.sums_bytes // 2 + 2)).specialised(1)
        if spec.store_rounds:
            clusters = min(clusters, self.gpu.processors // peers)
        a, b = _by_rows(operands.a, operands.b)
        modes = (*oriented((M, N), config.swap), BATCH)
        tensors: list[Any] = [*oriented((a, operands.b if problem.weights else b), config.swap)]
        tensors += [view and view.select(*modes) for view in (out, bias, residual)]
        tensors += [operands.groups, *oriented(operands.scales, config.swap), exponents, scratch]
        numbers = clusters, config.split_k, min(config.band, 64), tail, _PATIENCE * (tail + 4 * spec.stages)
        return spec, self.launch("gemm", spec, functor, *tensors, *numbers)

    def gemm_in_limbs(
        self, problem: Problem, config: GemmConfig, functor: Functor, operands: Operands, outputs: Outputs
    ) -> tuple[KernelSpec, Launch]:
        """See `kernels/limbs.py`."""
        exponents = self.buffer(torch.float32, (1, 1, 4))
        self.sum_nothing(Functor(), Outputs(exponents))
        exponents = replace(exponents, dtype=torch.int32).select(2)
        limbs = self.limbs(operands, exponents)
        found = self.gemm(problem, config, functor, limbs, outputs, exponents)
        self.gemm(problem, choose(problem, _FALLBACK), functor, operands, outputs, exponents)
        return found

    def multiply(
        self, problem: Problem, config: GemmConfig, functor: Functor, operands: Operands, outputs: Outputs
    ) -> tuple[KernelSpec | None, Launch]:
        """Goes through fp32 scratch where the kernel cannot finish the sums itself."""
        spec = None if config.kernel == "naive" else make_spec(config, problem)
        count = 1 if spec is None or spec.cluster_parts > 1 else config.split_k or 1
        direct = count == 1 and (functor.mode != "gated" or (spec is not None and spec.gated))
        parts = None if direct else self.buffer(torch.float32, (problem.batches, count, problem.m, problem.n))
        own = (functor, outputs) if parts is None else (Functor(), Outputs(parts.merge(2) or parts))
        if spec is None:
            found = None, self.launch("naive_gemm", own[0], *_by_rows(operands.a, operands.b, *own[1]))
        else:
            found = (self.gemm_in_limbs if spec.limbs else self.gemm)(problem, config, own[0], operands, own[1])  # type: ignore[assignment]
        if parts is not None:
            self.sum_parts(functor, parts, outputs)
        return found
