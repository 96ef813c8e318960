"""int4 and int8 weights beside cuBLAS bf16, the other int4 kernels and the read floor."""

from __future__ import annotations

import copy
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import cute_kernels as ck
from bench import floor, peers
from bench.report import Report, Row, bar, poisoned, precompile_calls, require_right
from bench.shapes import LAYERS, TOKENS
from cute_kernels import reference
from cute_kernels.runtime import timing

Contenders = dict[tuple[str, str], tuple[Callable[[int], object], int]]

# What differs from bf16, symmetric int4 and groups of 128.
VARIANTS: dict[str, dict[str, Any]] = {
    "fp16": {"dtype": torch.float16},
    "zero points": {"symmetric": False},
    "groups of 64": {"group_size": 64},
    "groups of 32": {"group_size": 32},
    "act-order": {"act_order": True},
    "int8": {"bits": 8},
}
_CLOSE_VARIANTS = ("fp16", "zero points", "groups of 64")
_VARIANT_TOKENS, _ISOLATED_TOKENS = (1, 8, 16, 32, 64, 128, 256, 1024), (1, 16, 64)
_PEER_GOALS = {1: 1.2, 8: 1.15, 16: 1.15, 32: 1.0, 64: 1.0, 128: 1.0, 256: 1.0}
_CUBLAS_GOALS = {1024: 0.95, 4096: 0.95}
# (the least M, the most, the rival, the speed-up as a geometric mean)
_TARGETS = [
    (1, 1, "best peer", 1.4),
    (2, 32, "best peer", 1.5),
    (33, 64, "best peer", 1.4),
    (65, 128, "best peer", 1.2),
    (129, 4096, "cuBLAS", 1.0),
]
_RIVALS = ("best peer", "cuBLAS")
_CHECKED_ROWS = 256


def _quantize(
    dense: torch.Tensor, dtype: torch.dtype = torch.bfloat16, act_order: bool = False, **scheme: Any
) -> ck.QuantizedWeight:
    weight = ck.quantize(dense.to(dtype), **scheme)
    if not act_order:
        return weight
    codes, scales, _ = weight.to_codes()
    g_idx = torch.randperm(dense.shape[1]) // weight.group_size
    return ck.QuantizedWeight.from_codes(codes, scales, bits=weight.bits, group_size=weight.group_size, g_idx=g_idx)


def _dtype_of(variant: dict[str, Any]) -> torch.dtype:
    return variant.get("dtype", torch.bfloat16)


class _Ours:
    """Cold copies of one layer in one format."""

    def __init__(self, dense: torch.Tensor, variant: dict[str, Any]) -> None:
        weight = _quantize(dense, **variant)
        self.dtype, self.matrix = _dtype_of(variant), weight.dequantize().T
        self.weights = [copy.deepcopy(weight) for _ in range(timing.cold_copies(weight.nbytes))]

    def check(self, x: torch.Tensor) -> float:
        x = x.to(self.dtype)
        result = ck.linear(x, self.weights[0], out=poisoned(len(x), self.matrix.shape[1], self.dtype))
        rows = torch.randperm(len(x))[:_CHECKED_ROWS]
        exact, slack = reference.product_with_slack(x[rows], self.matrix, torch.finfo(self.dtype).eps / 2)
        return require_right(f"{self.weights[0]} at M={len(x)}", result[rows], exact, slack)

    def contender(self, xs: Sequence[torch.Tensor]) -> tuple[Callable[[int], object], int]:
        inputs = [x.to(self.dtype) for x in xs]
        return lambda i: ck.linear(inputs[i % len(inputs)], self.weights[i]), len(self.weights)


def _call_peer(call: peers.Call, xs: Sequence[torch.Tensor], i: int) -> torch.Tensor:
    return call(xs[i], i)


def _best_settings(times: dict[tuple[str, str], float]) -> dict[str, float]:
    return {name: min(time for (other, _), time in times.items() if other == name) for name, _ in times}


def _measure_layer(group: str, n: int, k: int, names: list[str]) -> Iterator[Row]:
    dense = torch.randn(n, k, dtype=torch.bfloat16, device="cuda").mul_(k**-0.5)
    ours = {name: _Ours(dense, variant) for name, variant in {"ours": {}, **VARIANTS}.items()}
    copies, size = len(ours["ours"].weights), ours["ours"].weights[0].nbytes
    denses = [dense.clone() for _ in range(timing.cold_copies(dense.nbytes))]
    rivals = {name: peers.PEERS[name](dense, copies) for name in names}
    words = torch.randint(1 << 30, (copies, size // 16, 4), dtype=torch.int32, device="cuda").unbind()
    sink, hopper = torch.zeros(1, dtype=torch.int32, device="cuda"), ck.sm_version() >= 90
    for m in TOKENS:
        xs = torch.randn(copies, m, k, dtype=torch.bfloat16, device="cuda").unbind()
        timed = ours if m in _VARIANT_TOKENS else {"ours": ours["ours"]}
        errors = {name: layer.check(xs[0]) for name, layer in timed.items()}
        contenders: Contenders = {(name, ""): layer.contender(xs) for name, layer in timed.items()}
        cublas = functools.partial(_call_peer, lambda x, i: torch.nn.functional.linear(x, denses[i]), xs)
        contenders["cuBLAS", ""] = cublas, len(denses)
        contenders["read floor", ""] = lambda i: floor.read(hopper, words[i], sink), copies
        unquantised = cublas(0).double()
        for name, settings in rivals.items():
            for setting, call in settings(m).items():
                if not reference.relative_error(call(xs[0], 0), unquantised) < 0.2:  # int4 itself costs about 0.11
                    raise RuntimeError(f"{name} ({setting}) is wrong at {m} x {n} x {k}")
                contenders[name, setting] = functools.partial(_call_peer, call, xs), copies
        best, alone = _best_settings(timing.device_times(contenders, rounds=5)), {}
        if m in _ISOLATED_TOKENS:
            chosen = {key: value for key, value in contenders.items() if key[0] in ("ours", "cuBLAS", *names)}
            apart = _best_settings(timing.isolated_times(chosen, rounds=3))
            alone = {f"{name} alone": apart[name] for name in ("ours", "cuBLAS")}
            alone |= {"best peer alone": min(apart[name] for name in names)} if names else {}
        peer = min((best[name] for name in names if name in best), default=None)
        ratios = {"over best peer": peer and peer / best["ours"], "over cuBLAS": best["cuBLAS"] / best["ours"]}
        yield {
            "set": group,
            "N x K": f"{n} x {k}",
            "M": m,
            **best,
            **ratios,
            **alone,
            "error": errors["ours"],
            "fp16 error": errors.get("fp16"),
        }


def _mean(rows: list[Row], m: int, slow: str, fast: str) -> float | None:
    """The geometric mean over layers of one contender's time over another's."""
    ratios = [row[slow] / row[fast] for row in rows if row["M"] == m and slow in row and fast in row]
    return geometric_mean(ratios) if ratios else None


def _summary(rows: list[Row], names: list[str]) -> list[Row]:
    summary = []
    for m in TOKENS:
        over_peer = [row["over best peer"] for row in rows if row["M"] == m and row["over best peer"]]
        summary.append(
            {
                "M": m,
                "over best peer": geometric_mean(over_peer) if over_peer else None,
                "worst": min(over_peer, default=None),
                **{f"over {name}": _mean(rows, m, name, "ours") for name in ("cuBLAS", *names, "read floor")},
                **{f"alone, over {name}": _mean(rows, m, f"{name} alone", "ours alone") for name in _RIVALS},
                **{f"{name} time": _mean(rows, m, name, "ours") for name in VARIANTS},
            }
        )
    return summary


def _bars(group: str, rows: list[Row], summary: list[Row]) -> list[Row]:
    def speed_ups(least: int, most: int, rival: str) -> list[float]:
        return [row[f"over {rival}"] for row in rows if least <= row["M"] <= most and row[f"over {rival}"]]

    goals = [
        (m, m, rival, goal)
        for rival, by_m in zip(_RIVALS, (_PEER_GOALS, _CUBLAS_GOALS), strict=True)
        for m, goal in by_m.items()
    ]
    bars = []
    for kind, spans in (("floor", goals), ("target", _TARGETS)):
        for least, most, rival, goal in spans:
            name = f"{group}: {kind} for M={least}{f' to {most}' * (most > least)} over {rival}"
            bars.append(bar(name, geometric_mean(speed_ups(least, most, rival)), goal))
    bars.append(bar(f"{group}: target for the worst point over best peer", min(speed_ups(1, 4096, "best peer")), 0.97))
    worst = min(speed_ups(1, 1023, "best peer") + speed_ups(1024, 4096, "cuBLAS"))
    bars.append(bar(f"{group}: worst point", worst, 0.9))
    for name in _CLOSE_VARIANTS:
        slowest = max(line[f"{name} time"] or 0 for line in summary)
        bars.append(bar(f"{group}: {name}, share of that speed at the worst M", 1 / slowest, 0.88))
    bars.append(bar(f"{group}: int8 over cuBLAS, M=1", _mean(rows, 1, "cuBLAS", "int8") or 0, 1.6))
    bars.append(bar(f"{group}: bf16 error", max(row["error"] for row in rows), most=5e-3))
    return [*bars, bar(f"{group}: fp16 error", max(row["fp16 error"] or 0 for row in rows), most=1e-3)]


def _packing_seconds() -> float:
    dense = torch.randn(8192, 28672, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    ck.quantize(dense)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compile_peers(names: list[str], layers: list[tuple[int, int]]) -> None:
    """In several processes, since one after another they take many minutes."""
    jobs = [("humming", layer, TOKENS) for layer in layers] + [
        ("quack", layer, (m,)) for layer in layers for m in TOKENS
    ]
    with ProcessPoolExecutor(min(16, os.cpu_count() or 1), mp_context=multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(peers.compile_for, *job) for job in jobs if job[0] in names]:
            job.result()


def _compile_ours(layers: list[tuple[int, int]]) -> None:
    calls = []
    for (n, k), variant in itertools.product(layers, ({}, *VARIANTS.values())):
        weight = _quantize(torch.empty(n, k, device="meta"), **variant)
        for m in _VARIANT_TOKENS if variant else TOKENS:
            calls.append((ck.linear, (torch.empty(m, k, dtype=_dtype_of(variant), device="meta"), weight)))
    precompile_calls((op, arguments, {}) for op, arguments in calls)


def run(folder: Path, peers_compiled: bool) -> None:
    report, names = Report("quant", folder), peers.installed()
    if missing := sorted(peers.PEERS.keys() - names):
        print(f"Not installed, so not timed: {', '.join(missing)}. `pip install '.[bench]'` brings them.")
    layers = [layer for group in LAYERS.values() for layer in group]
    _compile_ours(layers)
    if not peers_compiled:
        compile_peers(names, layers)
    bars, panels = [], {}
    for group, shapes in LAYERS.items():
        rows = [row for n, k in shapes for row in _measure_layer(group, n, k, names)]
        summary = _summary(rows, names)
        report.table(f"{group} layers: microseconds", rows)
        report.table(f"{group} layers: geometric means of speed-ups, and of each variant's time over int4's", summary)
        bars += _bars(group, rows, summary)
        panels[f"{group} layers"] = {
            name: {f"M={m}": ratio for m in TOKENS if (ratio := _mean(rows, m, "cuBLAS", name))}
            for name in ("ours", *names)
        }
    report.table("Goals", [*bars, bar("seconds to quantise and pack 8192 x 28672", _packing_seconds(), most=1)])
    report.plot("speed-up over cuBLAS bf16", panels)
