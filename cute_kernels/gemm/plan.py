"""From a product's arguments to its plan: matrices in place of batches and vectors, a config, and the launches."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from cute_kernels.gemm import tuned
from cute_kernels.gemm.arguments import MOST_EXTENT, Arguments
from cute_kernels.gemm.choose import choose
from cute_kernels.gemm.config import GemmConfig, Problem
from cute_kernels.gemm.spec import SCALE_BLOCK, Functor, KernelSpec, Scaling, gate_run
from cute_kernels.gemm.steps import BATCH, M, N, Operands, Outputs, ProductSteps
from cute_kernels.quant.storage import Storage
from cute_kernels.runtime import checks
from cute_kernels.runtime.hardware import Gpu
from cute_kernels.runtime.launch import Launch
from cute_kernels.runtime.views import View, ceil_div

# Slots in a call's list of addresses. Packed weights take four from B on; scales and scratch buffers follow.
A, BIAS, RESIDUAL, OUT, B = range(5)


@dataclass(frozen=True)
class Plan:
    shape: tuple[int, ...]
    dtype: torch.dtype
    out: View
    inputs: dict[str, View]  # that `out` must not overlap
    launches: tuple[Launch, ...] = ()
    scratch: tuple[int, ...] = ()  # bytes
    problem: Problem | None = None
    config: GemmConfig | None = None
    spec: KernelSpec | None = None
    product: Launch | None = None  # the launch that multiplies


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _as_matrices(arguments: Arguments, a: View, b: View, outputs: list[Any]) -> tuple[View, View, list[Any]]:
    """a as (*batch, M, K), b as (*batch, N, K), and the outputs as (*batch, M, N), with at least one batch mode."""
    row_vector, column_vector = len(a.shape) == 1, len(b.shape) == 1
    if arguments.op != "linear" and not column_vector:
        rank = len(b.shape)
        b = b.select(*range(rank - 2), rank - 1, rank - 2)
    shape = outputs[0].shape
    modes: list[int | None] = [None, *range(len(shape))] + [None] * column_vector
    if row_vector:
        modes.insert(-1, None)
    outputs = [view and view.expand(shape).select(*modes) for view in outputs]
    *batch, m, n = outputs[0].shape
    n *= 2 if arguments.mode == "gated" else 1
    if arguments.scales:  # bytes, which kernels copy as they are
        a, b = (replace(view, dtype=torch.uint8) for view in (a, b))
    return a.expand((*batch, m, a.shape[-1])), b.expand((*batch, n, a.shape[-1])), outputs


def _suits_tma_store(out: View, bias: View | None, residual: View | None) -> bool:
    if out.dtype.itemsize != 2 or not out.vectorises(N) or out.shape[N] % 8:
        return False
    if bias is not None and any(bias.stride[mode] and bias.shape[mode] > 1 for mode in (BATCH, M)):
        return False
    return residual is None or (residual.dtype == out.dtype and residual.vectorises(N))


def _problem(arguments: Arguments, gpu: Gpu, operands: tuple[View, View], outputs: Outputs) -> Problem:
    a, packed = arguments.a, arguments.b if isinstance(arguments.b, Storage) else None
    n = operands[1].shape[-2]
    down = [a.dtype.itemsize == 2 and not packed and view.stride[-2] == 1 < view.stride[-1] for view in operands]
    weights = packed.format if packed else None
    gated = arguments.mode == "gated" and n % (2 * gate_run(weights)) == 0
    return Problem(
        m=outputs.out.shape[M],
        n=n,
        k=packed.stored_columns if packed else a.shape[-1],
        batches=outputs.out.shape[BATCH],
        item_bytes=a.dtype.itemsize,
        gpu=gpu,
        weights=weights,
        tf32=a.dtype == torch.float32 and allows_tf32(),
        tma_store=_suits_tma_store(*outputs) and gated == (arguments.mode == "gated"),
        residual=arguments.residual is not None,
        activation=arguments.activation not in (None, "relu"),
        scaling=Scaling(a.dtype == torch.int8, arguments.has_block_scales()) if arguments.scales else None,
        gated=gated,
        transposed=(down[0], down[1] and not gated),
    )


def _scale_views(problem: Problem, scale_a: View, scale_b: View) -> tuple[View, View]:
    """Both as (lines or blocks of lines, runs of K)."""
    blocks = problem.scaling is not None and problem.scaling.blocks
    runs, columns = (ceil_div(problem.k, SCALE_BLOCK), ceil_div(problem.n, SCALE_BLOCK)) if blocks else (1, problem.n)
    a, b = (View.compact(s.slot, s.dtype, ()) if math.prod(s.shape) == 1 else s for s in (scale_a, scale_b))
    return a.expand((problem.m, runs)), b.expand((runs, columns)).select(1, 0)


def make_plan(arguments: Arguments, gpu: Gpu) -> Plan:
    """Reads the tensors' shapes, strides and alignment only, so CPU and meta tensors will do."""
    shape, dtype = arguments.result()
    packed = arguments.b if isinstance(arguments.b, Storage) else None
    slots = {arguments.names[0]: A, arguments.names[1]: B, "bias": BIAS, "residual": RESIDUAL, "out": OUT}
    slots |= {"scale_a": B + 1, "scale_b": B + 2}
    inputs = {name: View.of(slots[name], t) for name, t in arguments.operands().items() if t is not packed}
    out = inputs.pop("out", View.compact(OUT, dtype, shape))
    checks.distinct_elements("out", out)
    plan = Plan(shape, dtype, out, inputs)
    if 0 in shape:
        return plan

    b = View.compact(B, arguments.a.dtype, packed.shape) if packed else inputs[arguments.names[1]]
    whole: list[Any] = [out, inputs.get("bias"), inputs.get("residual")]
    a, b, whole = _as_matrices(arguments, inputs[arguments.names[0]], b, whole)
    count = len(a.shape) - 2
    # Batches that share `b` become rows. That is worth a copy where it saves reading `b` again and again.
    folds = all(view is None or view.merge(count + 1) for view in (a, *whole))
    fold = not any(b.stride[:count]) and (folds or packed is not None or a.shape[-2] < 256)
    if fold:
        b = replace(b, shape=(1,) * count + b.shape[count:])
    if max(math.prod(a.shape[: count + fold]), *a.shape[-2:], b.shape[-2]) > MOST_EXTENT:
        raise ValueError(
            f"the result has shape {list(shape)} and K is {a.shape[-1]}; the limit on each is {MOST_EXTENT}"
        )

    steps = ProductSteps(gpu, B + (4 if packed else 1 + len(arguments.scales)))
    target = whole[0] if whole[0].merge(count + fold) else steps.buffer(dtype, whole[0].shape)
    outputs = Outputs(*[view and steps.flatten(view, count + fold) for view in (target, *whole[1:])])
    functor = Functor(arguments.activation, arguments.mode)
    problem = _problem(arguments, gpu, (a, b), outputs)
    config = choose(problem, arguments.config or tuned.find(problem))
    spec, product = None, None
    if problem.k == 0:
        steps.sum_nothing(functor, outputs)
    else:
        if config.kernel == "naive":
            operands = Operands(steps.flatten(a, count + fold), steps.flatten(b, count))
        elif packed:
            codes, groups, gains, order = packed.views(B)
            x = steps.operand(a, count + fold, True)
            operands = Operands(steps.reorder(x, order) if order else x, codes, groups, (None, gains))
        else:
            k_major = problem.scaling is not None or (problem.tf32 and config.kernel != "simt")
            odd = [extent % 16 > 0 for extent in config.tile or ()]  # no swizzle spans such a tile
            operands = Operands(
                steps.operand(a, count + fold, k_major or odd[0]),
                steps.operand(b, count, k_major or odd[1] or problem.gated),
            )
        if problem.scaling is not None:
            operands = operands._replace(scales=_scale_views(problem, inputs["scale_a"], inputs["scale_b"]))
        spec, product = steps.multiply(problem, config, functor, operands, outputs)
    if target is not whole[0]:
        steps.copy(target, whole[0])
    found = {"problem": problem, "config": config, "spec": spec, "product": product}
    return replace(plan, launches=tuple(steps.launches), scratch=tuple(steps.scratch), **found)  # type: ignore[arg-type]
