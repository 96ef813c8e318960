"""The host's time for one eager call."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch

import cute_kernels as ck
from bench.report import Report
from cute_kernels.runtime import timing


def run(folder: Path) -> None:
    x, w = (torch.randn(rows, 512, dtype=torch.bfloat16, device="cuda") for rows in (8, 512))
    large, bias, packed, b = torch.cat([x] * 256), w[0].clone(), ck.quantize(w), w.T
    batched, residual, out = x.view(2, 4, 512), x.clone(), torch.empty_like(x)
    calls: dict[str, Callable[[], object]] = {
        "ck.linear": lambda: ck.linear(x, w),
        "ck.linear, M=2048": lambda: ck.linear(large, w),
        "ck.linear, 3-D x and bias": lambda: ck.linear(batched, w, bias),
        "ck.linear, bias, silu, residual": lambda: ck.linear(x, w, bias, activation="silu", residual=residual),
        "ck.linear, out=": lambda: ck.linear(x, w, out=out),
        "ck.linear, int4": lambda: ck.linear(x, packed),
        "ck.matmul": lambda: ck.matmul(x, b),
        "F.linear": lambda: torch.nn.functional.linear(x, w),
    }
    Report("host", folder).table(
        "Host time", [{"call": name, "us": us} for name, us in timing.host_times(calls).items()]
    )
