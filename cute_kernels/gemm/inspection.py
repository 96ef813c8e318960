"""`explain` and `autotune`: what a call would run, and whether something else would run faster."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from cute_kernels.gemm import eager, ops, tuned
from cute_kernels.gemm.arguments import Arguments
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.plan import Plan, make_plan
from cute_kernels.gemm.rules import candidates, default_kernel
from cute_kernels.quant.storage import Storage
from cute_kernels.quant.weight import QuantizedWeight
from cute_kernels.runtime import checks, machine_code, timing
from cute_kernels.runtime.hardware import find_gpu
from cute_kernels.runtime.launch import Kernel

_MOST_CANDIDATES = 16


@dataclass(frozen=True)
class Explanation:
    """A call's record. `str` prints it; a call with nothing to multiply has no atoms, layouts or resources."""

    title: str
    config: GemmConfig | None
    kernels: tuple[Kernel, ...]  # all that the call launches, in order
    atoms: dict[str, str]
    layouts: dict[str, str]
    registers: int = 0  # of a thread, at launch
    stack_bytes: int = 0
    shared_bytes: int = 0
    scratch_bytes: int = 0

    def __str__(self) -> str:
        rows = {
            "config": str(self.config),
            "launches": ", ".join(kernel.label for kernel in self.kernels) or "none",
            **{f"{role} atom": atom for role, atom in self.atoms.items()},
            **{f"{role} layout": layout for role, layout in self.layouts.items()},
            "registers": f"{self.registers} a thread, {self.stack_bytes} bytes spilled",
            "shared memory": f"{self.shared_bytes} bytes a block",
            "scratch": f"{self.scratch_bytes} bytes",
        }
        width = max(map(len, rows))
        return "\n".join([self.title, *(f"  {name:<{width}}  {text}" for name, text in rows.items())])

    __repr__ = __str__


def _arguments_of(op: Callable[..., Any], *arguments: Any, **keywords: Any) -> Arguments:
    if op not in (ops.matmul, ops.linear, ops.gated_linear, ops.scaled_mm):
        raise TypeError(f"op is {op!r}; pass cute_kernels.matmul, linear, gated_linear or scaled_mm")
    bound = inspect.signature(op).bind(*arguments, **keywords)
    bound.apply_defaults()
    named = bound.arguments
    a, b = (named.pop(name) for name in list(named)[:2])
    if op is ops.scaled_mm:
        named["scales"] = named.pop("scale_a"), named.pop("scale_b")
    if op is ops.gated_linear:
        named["mode"] = "gated"
    name = op.__name__.removeprefix("gated_")
    packed = name == "linear" and isinstance(b, QuantizedWeight)
    found = Arguments(name, a, b._storage if packed else b, **named)
    found.check_types()
    return found


def plan_of(op: Callable[..., Any], *arguments: Any, arch: str | None = None, **keywords: Any) -> Plan:
    """Compiles nothing."""
    found = _arguments_of(op, *arguments, **keywords)
    return make_plan(found, find_gpu(found.a.device, arch))


def explain(op: Callable[..., Any], *arguments: Any, arch: str | None = None, **keywords: Any) -> Explanation:
    """What `op(*arguments, **keywords)` would run. It takes CPU or meta tensors, and compiles but launches nothing.

    It plans for `arch`, such as "sm_80", else for the tensors' or the current GPU, else for Hopper.
    """
    plan = plan_of(op, *arguments, arch=arch, **keywords)
    kernels = tuple(launch.kernel for launch in plan.launches)
    if plan.product is None or plan.problem is None:
        return Explanation(f"{op.__name__}: nothing to multiply", None, kernels, {}, {})
    problem, kernel = plan.problem, plan.product.kernel
    title = f"{op.__name__}: M={problem.m}, N={problem.n}, K={problem.k}"
    title += f", {problem.batches} batches" * (problem.batches > 1)
    title += "".join(f", {kind}" for kind in (problem.weights, problem.scaling) if kind)
    atoms, layouts = {"MMA": "fma.rn.f32"}, dict[str, str]()
    if plan.spec is not None:
        from cute_kernels.gemm.kernels.describe import describe

        atoms, layouts = describe(plan.spec, *kernel.tensor_types[:2])
    used = machine_code.resources(kernel)
    sizes = used.registers, used.stack_bytes, plan.spec.shared_bytes if plan.spec else 0, sum(plan.scratch)
    return Explanation(f"{title}, on {kernel.arch}", plan.config, kernels, atoms, layouts, *sizes)


def _twin(weight: torch.Tensor | Storage) -> torch.Tensor | Storage:
    """The same values, strides and alignment in other memory."""
    if isinstance(weight, Storage):
        return Storage(weight.codes.clone(), weight.groups.clone(), weight.gains, weight.order, weight.header)
    length = 1 + sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    lead = weight.data_ptr() % 16 // weight.itemsize
    memory = weight.new_empty(lead + length)[lead:].copy_(weight.detach().as_strided((length,), (1,)))
    return memory.as_strided(weight.shape, weight.stride())


def autotune(op: Callable[..., Any], *arguments: Any, **keywords: Any) -> GemmConfig:
    """Times the likeliest configs on these tensors, with the second operand cold in L2, and returns the fastest.

    It is kept in the cache, and such products on this GPU model then default to it. `out` is not written to.
    """
    found = _arguments_of(op, *arguments, **keywords)
    checks.one_gpu(found.operands())
    plan = make_plan(found, find_gpu(found.a.device))
    if plan.product is None or plan.problem is None or plan.config is None:
        raise ValueError(f"the result has shape {list(plan.shape)}, with nothing to multiply; pass non-empty operands")
    kernel = (found.config and found.config.kernel) or default_kernel(plan.problem)
    configs = (
        [plan.config]
        if kernel == "naive"
        else [plan.config, *itertools.islice(candidates(plan.problem, kernel), _MOST_CANDIDATES)]
    )
    size = found.b.codes.nbytes if isinstance(found.b, Storage) else plan.inputs[found.names[1]].span
    with torch.cuda.device(found.a.device):
        weights = [
            found.b,
            *(_twin(found.b) for _ in range(1, timing.cold_copies(size) if size < timing.COLD_BYTES else 1)),
        ]
        out = None if found.out is None else _twin(found.out)

        def call(config: GemmConfig, index: int) -> None:
            eager.execute(*found._replace(b=weights[index], out=out, config=config))  # type: ignore[arg-type]

        contenders = {config: (functools.partial(call, config), len(weights)) for config in configs}
        times = timing.device_times(contenders, rested=True)
    best = min(times, key=times.__getitem__)
    tuned.keep(plan.problem, best)
    eager.plans.entries.clear()
    return best
