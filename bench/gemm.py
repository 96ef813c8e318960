"""Dense products beside cuBLAS."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import torch
from torch.nn.functional import linear

import cute_kernels as ck
from bench import real_layer
from bench.report import Report, Row, bar, poisoned, precompile_calls, require_right
from bench.shapes import BETWEEN_STEPS, DENSE, LAYERS
from cute_kernels import reference
from cute_kernels.runtime import timing

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CASES = [(group, shape, dtype) for group, shapes in DENSE.items() for shape in shapes for dtype in DTYPES]
_BETWEEN = [("unseen", (m, n, k), "bf16") for n, k in LAYERS["unseen"] for m in BETWEEN_STEPS]


def cold_operands(m: int, n: int, k: int, dtype: torch.dtype) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    copies = range(timing.cold_copies((m + n) * k * dtype.itemsize))
    xs = [torch.randn(m, k, dtype=dtype, device="cuda") for _ in copies]
    return xs, [torch.randn(n, k, dtype=dtype, device="cuda").mul_(k**-0.5) for _ in copies]


def _measure(group: str, shape: tuple[int, int, int], dtype: str) -> Row:
    m, n, k = shape
    xs, ws = cold_operands(m, n, k, DTYPES[dtype])
    exact, slack = reference.product_with_slack(xs[0], ws[0].T)
    error = require_right(f"{shape}", ck.linear(xs[0], ws[0], out=poisoned(m, n, xs[0].dtype)), exact, slack)
    calls: dict[str, Callable[[int], object]] = {
        "ours": lambda i: ck.linear(xs[i], ws[i]),
        "cuBLAS": lambda i: linear(xs[i], ws[i]),
    }
    if m == n == k:
        fused = ck.linear(xs[0], ws[0], activation="sigmoid", out=poisoned(m, n, xs[0].dtype))
        require_right(f"{shape} with a sigmoid", fused, exact.sigmoid(), slack)
        calls["fused"] = lambda i: ck.linear(xs[i], ws[i], activation="sigmoid")
        calls["separate"] = lambda i: linear(xs[i], ws[i]).sigmoid_()
    times = timing.device_times({name: (call, len(xs)) for name, call in calls.items()})
    return {
        "set": group,
        "M x N x K": f"{m} x {n} x {k}",
        "dtype": dtype,
        "aligned": n % 8 == 0 and k % 8 == 0,
        "ours (us)": times["ours"],
        "cuBLAS (us)": times["cuBLAS"],
        "speed-up": times["cuBLAS"] / times["ours"],
        "TFLOP/s": 2e-6 * m * n * k / times["ours"],
        "fused sigmoid speed-up": times["separate"] / times["fused"] if m == n == k else None,
        "error": error,
    }


def _targets(name: str, speed_ups: list[float]) -> list[Row]:
    return [
        bar(f"{name} target for the mean", geometric_mean(speed_ups), 1.03),
        bar(f"{name} target for the worst", min(speed_ups), 0.95),
    ]


def _bars(rows: list[Row]) -> list[Row]:
    bars = []
    for group in DENSE:
        for dtype in DTYPES:
            chosen = [row for row in rows if (row["set"], row["dtype"]) == (group, dtype)]
            aligned = [row["speed-up"] for row in chosen if row["aligned"]]
            fused = [row["fused sigmoid speed-up"] for row in chosen if row["fused sigmoid speed-up"]]
            bars += [
                bar(f"{group} {dtype}: aligned, geometric mean", geometric_mean(aligned), 0.97),
                bar(f"{group} {dtype}: aligned, worst", min(aligned), 0.85),
                *_targets(f"{group} {dtype}: aligned,", aligned),
                bar(f"{group} {dtype}: unaligned, worst", min(r["speed-up"] for r in chosen if not r["aligned"]), 2.5),
                bar(f"{group} {dtype}: fused sigmoid, worst", min(fused), 1.1),
            ]
    return bars


def _compile_all() -> None:
    precompile_calls(
        (
            ck.linear,
            [torch.empty(rows, k, dtype=DTYPES[dtype], device="meta") for rows in (m, n)],
            {"activation": activation},
        )
        for _, (m, n, k), dtype in _CASES + _BETWEEN
        for activation in (None, "sigmoid")[: 1 + (m == n == k)]
    )


def run(folder: Path, layer: Path | None) -> None:
    report = Report("gemm", folder)
    _compile_all()
    rows = [_measure(*case) for case in _CASES]
    report.table("ck.linear beside cuBLAS", rows)
    between = [_measure(*case) for case in _BETWEEN]
    report.table("Layers at many M", between)
    report.table("Goals", _bars(rows) + _targets("many M:", [row["speed-up"] for row in between]))
    panels = {
        f"{group} shapes": {
            dtype: {row["M x N x K"]: row["speed-up"] for row in rows if (row["set"], row["dtype"]) == (group, dtype)}
            for dtype in DTYPES
        }
        for group in DENSE
    }
    report.plot("speed-up over cuBLAS", panels)
    report.table(f"A layer of {real_layer.MODEL}", real_layer.check(layer))
