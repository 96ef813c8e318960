"""Runs a product. Everything that depends on shapes only is planned once, so a call is a look-up and a launch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from cute_kernels.gemm.arguments import Arguments
from cute_kernels.gemm.plan import OUT, Plan, allows_tf32, make_plan
from cute_kernels.quant.storage import Storage
from cute_kernels.runtime import checks
from cute_kernels.runtime.fingerprint import Watch
from cute_kernels.runtime.hardware import find_gpu
from cute_kernels.runtime.launch import allocate, current_device, run_here
from cute_kernels.runtime.memo import Memo, remember

plans: Memo[Plan] = Memo()
_watches: dict[int, Watch] = {}  # by the identity of the functor, which each keeps alive


def _functor_key(functor: Any) -> Hashable:
    return (_watches.get(id(functor)) or remember(_watches, id(functor), Watch(functor))).fingerprint()


def execute(*fields: Any) -> torch.Tensor:
    """Takes the fields of `Arguments`, all of them."""
    op, a, b, bias, residual, out, activation, out_dtype, config, mode, scales = fields
    packed = type(b) is Storage
    functor = activation if activation is None or type(activation) is str else _functor_key(activation)
    tf32 = a.dtype is torch.float32 and allows_tf32()
    tensors = (a, bias, residual, out) if packed else (a, bias, residual, out, b, *scales)
    given = bias is None, residual is None, out is None
    outline = op, functor, out_dtype, config, mode, tf32, given, a.shape, b.key if packed else b.shape
    if (found := plans.find(outline, tensors)) is None:
        arguments = Arguments(*fields)
        arguments.check_types()
        checks.one_gpu(arguments.operands())
        found = plans.keep(outline, tensors, make_plan(arguments, find_gpu(a.device)))
    plan, addresses, device = found
    if device != current_device():
        with torch.cuda.device(device):
            return execute(*fields)
    if packed:
        addresses += b.addresses
    if out is None:
        out = allocate(plan.shape, plan.out.stride, plan.dtype)
        addresses[OUT] = out.data_ptr()
    else:
        checks.apart(plan.out, plan.inputs, addresses, ("residual",))
        torch.autograd.graph.increment_version(out)
    if plan.scratch:
        scratch = [allocate((size,), (1,), torch.uint8) for size in plan.scratch]
        addresses += [buffer.data_ptr() for buffer in scratch]
    run_here(op, plan.launches, addresses, device)
    return out
