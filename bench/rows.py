"""Row and elementwise ops beside a device copy, torch, torch.compile, quack and Liger.

Compiling the peers takes far longer than timing them. So worker processes each compile some of the cases, wait
for all the others, and then take turns on the GPU.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.report import Report, Row, bar
from bench.rows_cases import CASES, FUSED, Call, Shape, as_tuple
from cute_kernels import reference
from cute_kernels.runtime import timing

_MOST_WORKERS = 16
_WORKER_BYTES = 4 << 30  # of the GPU's memory
_LARGE_BYTES = 64 << 20
_PEER_NAMES = {"torch._inductor": "compiled apart", "liger_kernel": "Liger"}
_PEERS = ("torch", "compiled", "compiled apart", "quack", "Liger")
_YARDSTICK = "torch.add"  # shows how fast the host is
_meeting: list[Any] = []  # a worker's barrier and lock


def _error(call: Call, inputs: list[Tensor], exact: Sequence[Tensor]) -> float:
    results = as_tuple(call(*(x.clone() for x in inputs)))
    errors = [reference.relative_error(x, wanted.double()) for x, wanted in zip(results, exact, strict=True)]
    return float(torch.tensor(errors).max())


def _working_peers(name: str, shape: Shape) -> dict[str, Call]:
    """Compiles each. A peer may refuse a shape."""
    inputs, working = CASES[name].make_inputs(shape), {}
    for peer, call in CASES[name].peers().items():
        try:
            call(*inputs)
            working[_PEER_NAMES.get(peer, peer)] = call
        except Exception as error:
            print(f"{peer} cannot run {name} on {shape}: {str(error).strip()[:100]!r}", file=sys.stderr)
    return working


def _measure(name: str, shape: Shape, peers: dict[str, Call]) -> Row:
    case, size = CASES[name], 2 * shape[0] * shape[1]
    first = case.make_inputs(shape)
    copies = timing.cold_copies(size * max(1, case.inputs.count("x")))
    tables = first[len(case.inputs.strip("t")) :]  # one pair serves all of a model's layers
    sets = [first, *([x.clone() for x in first[: len(case.inputs.strip("t"))]] + tables for _ in range(copies - 1))]
    exact = as_tuple(case.formula(*(x.double() for x in first)))
    tolerance = 0.03 if exact[0].itemsize == 1 else 0.006
    if not (error := _error(case.ours, first, exact)) <= tolerance:
        raise RuntimeError(f"{name} on {shape} is wrong: its relative error is {error:.3g}")
    calls = {peer: call for peer, call in peers.items() if _error(call, first, exact) <= 3 * tolerance}
    del exact
    # A copy of some lengths runs far below the device's rate, so this one takes whole megabytes and is scaled.
    target = first[0].new_empty((size & -(1 << 20) or size) // 2)
    calls |= {"ours": case.ours, "copy": lambda x, *_: target.copy_(x.view(-1)[: len(target)])}
    times = timing.device_times(
        {who: (functools.partial(lambda call, i: call(*sets[i]), call), copies) for who, call in calls.items()}, 5
    )
    times["copy"] *= size / target.nbytes
    best = min(us for who, us in times.items() if who in _PEERS)
    return {
        "op": name,
        "shape": f"{shape[0]} x {shape[1]}",
        **{f"{who} (us)": times.get(who) for who in ("ours", "copy", *_PEERS)},
        "speed-up": best / times["ours"],
        "of copy's rate": case.bytes_per_element / 4 * times["copy"] / times["ours"] if size >= _LARGE_BYTES else None,
    }


def _join(*meeting: Any) -> None:
    _meeting.extend(meeting)


def _work(jobs: list[tuple[str, Shape]]) -> list[Row]:
    from torch._dynamo import config as dynamo_config
    from torch._inductor import config as inductor_config

    barrier, lock = _meeting
    torch.manual_seed(0)
    inductor_config.compile_threads = 1
    dynamo_config.recompile_limit = dynamo_config.accumulated_recompile_limit = 1024
    try:
        for name, shape in jobs:  # ours first, ahead of quack's patches to the DSL
            CASES[name].ours(*CASES[name].make_inputs(shape))
        peers = [_working_peers(*job) for job in jobs]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        barrier.wait()
    with lock:
        rows = [_measure(*job, found) for job, found in zip(jobs, peers, strict=True)]
        torch.cuda.empty_cache()
    return rows


def _measure_all(jobs: list[tuple[str, Shape]]) -> list[Row]:
    memory = torch.cuda.get_device_properties().total_memory
    count = max(1, min(len(os.sched_getaffinity(0)), _MOST_WORKERS, memory // _WORKER_BYTES, len(jobs)))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context, _join, (context.Barrier(count), context.Lock())) as pool:
        shares = list(pool.map(_work, [jobs[i::count] for i in range(count)]))
    return [shares[i % count][i // count] for i in range(len(jobs))]


def _host_times(names: Sequence[str]) -> list[Row]:
    calls = {name: functools.partial(CASES[name].ours, *CASES[name].make_inputs((16, 4096))) for name in names}
    calls[_YARDSTICK] = functools.partial(torch.add, *CASES["add"].make_inputs((16, 4096)))
    return [{"op": name, "us": us} for name, us in timing.host_times(calls).items()]


def _bars(rows: list[Row], host: list[Row]) -> list[Row]:
    def worst(figure: str, chosen: list[Row], value: Any, **goal: float) -> list[Row]:
        row = min(chosen, key=value, default=None)
        return [] if row is None else [bar(f"{figure}, worst ({row['op']}, {row['shape']})", value(row), **goal)]

    def apart(row: Row) -> float:
        return min(row[f"{who} (us)"] or torch.inf for who in _PEERS if who != "compiled") / row["ours (us)"]

    large = [row for row in rows if row["of copy's rate"]]
    beyond_slack = [row for row in rows if not 0 < row["ours (us)"] * (1 - row["speed-up"]) <= 0.3]
    return [
        *worst("share of a copy's rate from 64 MB", large, lambda row: row["of copy's rate"], least=0.93),
        *worst(
            "speed-up over the best peer, unless within 0.3 us", beyond_slack, lambda row: row["speed-up"], least=0.952
        ),
        *worst("speed-up over separate kernels", [row for row in rows if row["op"] == FUSED], apart, least=1.5),
        bar("host time of a call (us), worst", max(row["us"] for row in host if row["op"] != _YARDSTICK), most=12),
    ]


def run(folder: Path, only: Sequence[str] | None) -> None:
    names = [name for name in CASES if not only or any(word.lower() in name.lower() for word in only)]
    if not names:
        raise SystemExit(f"bench: no op matches {' '.join(only or ())}; the ops are {'; '.join(CASES)}")
    report = Report("rows", folder)
    host = _host_times(names)
    report.table("Host time on 16 x 4096", host)
    rows = _measure_all([(name, shape) for name in names for shape in CASES[name].shapes])
    report.table("Row and elementwise ops in bf16", rows)
    report.table("Goals", _bars(rows, host))
    panels = {name: {"ours": {row["shape"]: row["speed-up"] for row in rows if row["op"] == name}} for name in names}
    report.plot("speed-up over the best peer", panels)
