"""FP8 and int8 products beside `torch._scaled_mm` and `torch._int_mm`."""

from __future__ import annotations

import functools
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor

import cute_kernels as ck
from bench.report import Report, Row, bar, poisoned, precompile_calls, require_right
from bench.shapes import DENSE
from cute_kernels import reference
from cute_kernels.runtime import timing
from cute_kernels.runtime.views import ceil_div

GOALS = {"tensor": 0.97, "row": 0.97, "block": 0.97, "int8": 1.0}
_SHAPES = {group: [shape for shape in shapes if shape[1] % 16 == shape[2] % 16 == 0] for group, shapes in DENSE.items()}


def scaled_operands(kind: str, m: int, n: int, k: int, device: str = "cuda") -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """With the block scales in the orders that torch asks for."""
    dtype = torch.int8 if kind == "int8" else torch.float8_e4m3fn
    a, b = (torch.randn(rows, k, device=device).mul_(40).clamp_(-127, 127).to(dtype) for rows in (m, n))
    runs = ceil_div(k, 128)
    shapes = {"tensor": [(1, 1), (1, 1)], "block": [(runs, m), (ceil_div(n, 128), runs)]}.get(kind, [(m, 1), (1, n)])
    scale_a, scale_b = (torch.rand(shape, device=device).add_(1).div_(60 * k**0.25) for shape in shapes)
    return (a, b.T, scale_a.T, scale_b.T) if kind == "block" else (a, b.T, scale_a, scale_b)


def _torch(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """int8 gives the bare sums, so torch is spared the scaling. FP8 promotes its partial sums, as ours does."""
    if a.dtype == torch.int8:
        return torch._int_mm(a, b)
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=False)


def _measure(group: str, kind: str, m: int, n: int, k: int) -> Row:
    sets = [scaled_operands(kind, m, n, k) for _ in range(timing.cold_copies((m + n) * k))]
    exact, slack = reference.product_with_slack(*reference.scaled_operands(*sets[0]), 2.0**-11 * (kind != "int8"))
    error = require_right(f"{kind} {m, n, k}", ck.scaled_mm(*sets[0], out=poisoned(m, n, torch.bfloat16)), exact, slack)
    ops, their_error = {"ours": ck.scaled_mm, "torch": _torch}, None
    try:
        result = _torch(*sets[0])
        their_error = None if kind == "int8" else reference.relative_error(result, exact)
        if their_error is not None and not their_error < 0.01:  # it misreads block scales unless 512 divides K
            del ops["torch"]
    except RuntimeError:  # a shape that torch refuses
        del ops["torch"]
    times = timing.device_times(
        {name: (functools.partial(lambda op, i: op(*sets[i]), op), len(sets)) for name, op in ops.items()}, rounds=5
    )
    return {
        "set": group,
        "kind": kind,
        "M x N x K": f"{m} x {n} x {k}",
        "ours (us)": times["ours"],
        "torch (us)": times.get("torch"),
        "speed-up": times["torch"] / times["ours"] if "torch" in times else None,
        "error": error,
        "torch's error": their_error,
    }


def run(folder: Path) -> None:
    report = Report("scaled", folder)
    jobs = [(group, kind, *shape) for group, shapes in _SHAPES.items() for kind in GOALS for shape in shapes]
    precompile_calls((ck.scaled_mm, scaled_operands(*job[1:], device="meta"), {}) for job in jobs)
    rows = [_measure(*job) for job in jobs]
    report.table("ck.scaled_mm beside torch", rows)
    ratios = {
        group: {
            kind: {
                r["M x N x K"]: r["speed-up"] for r in rows if (r["set"], r["kind"]) == (group, kind) and r["speed-up"]
            }
            for kind in GOALS
        }
        for group in _SHAPES
    }
    bars = [
        bar(f"{group}: {kind}, geometric mean", geometric_mean(values.values()), GOALS[kind])
        for group, kinds in ratios.items()
        for kind, values in kinds.items()
        if values
    ]
    report.table("Goals", bars)
    report.plot("speed-up over torch", ratios, log=True)
