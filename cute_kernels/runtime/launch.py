"""A kernel bound to one set of shapes: compiled on first use, then launched with nothing but addresses."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import _C
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from cute_kernels.runtime import cache
from cute_kernels.runtime.fingerprint import fingerprint
from cute_kernels.runtime.memo import picker
from cute_kernels.runtime.signature import Constant, Parameter
from cute_kernels.runtime.views import TensorType

compiler_lock = threading.RLock()  # the DSL keeps its tracing state in globals
_loaded: dict[str, Callable[..., None]] = {}

# `torch.empty_strided` on the current device in half the host time, by the route that torch's own compiled code takes.
allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = _empty_strided_cuda
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)


class _Thread(threading.local):
    has_context = False

    def bind_context(self, device: int) -> None:
        """A new thread has none until it calls the CUDA runtime, and the driver makes no tensor map without one."""
        from cuda.bindings import driver

        error, context = driver.cuCtxGetCurrent()
        if not error and not int(context):
            error, context = driver.cuDevicePrimaryCtxRetain(driver.CUdevice(device))
            error = error or driver.cuCtxSetCurrent(context)[0]
        if error:
            raise RuntimeError(f"could not use cuda:{device} in this thread: {error.name}")
        self.has_context = True


_thread = _Thread()


def label_of(function: Callable[..., None]) -> str:
    return getattr(function, "__name__", type(function).__name__)


@dataclass(frozen=True)
class Kernel:
    """One specialisation of a `@cute.jit` function."""

    function: Callable[..., None]
    parameters: tuple[Parameter, ...]
    arch: str

    @functools.cached_property
    def name(self) -> str:
        return cache.entry_name(fingerprint((self.function, self.parameters)), self.arch)

    @property
    def label(self) -> str:
        return label_of(self.function)

    @property
    def tensor_types(self) -> list[TensorType]:
        return [parameter for parameter in self.parameters if isinstance(parameter, TensorType)]

    def __str__(self) -> str:
        constants = [p.value for p in self.parameters if isinstance(p, Constant) and p.value is not None]
        return f"{self.label}({', '.join(map(str, constants))}) for {self.arch}"

    def object_code(self) -> bytes:
        """From the disk cache, or compiled and put there. Needs no GPU."""
        with compiler_lock:
            code = cache.read(self.name)
            if code is None:
                from cute_kernels.runtime import compiler

                try:
                    code = compiler.compile_object(self.function, self.parameters, self.arch)
                except Exception as error:
                    raise RuntimeError(f"could not compile {self}: {error}") from error
                cache.write(self.name, code)
            return code

    def load(self) -> Callable[..., None]:
        with compiler_lock:
            if self.name not in _loaded:
                from cute_kernels.runtime import compiler

                _loaded[self.name] = compiler.load_object(self.object_code())
            return _loaded[self.name]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    sizes: tuple[int, ...]
    slots: tuple[int, ...]  # where in a call's list of addresses and floats this kernel's are

    @functools.cached_property
    def entry(self) -> Callable[..., None]:
        import tvm_ffi

        # A container that is already on the C side crosses the boundary as one pointer.
        return functools.partial(self.kernel.load(), tvm_ffi.Array(self.sizes))

    @functools.cached_property
    def pick(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        return picker(*self.slots)


def run_here(op: str, launches: Iterable[Launch], values: Sequence[Any], device: int) -> None:
    """Launches on the stream of `device`, which is current. `values` holds what the launches' slots refer to."""
    if not _thread.has_context:
        _thread.bind_context(device)
    stream = _C._cuda_getCurrentRawStream(device)
    for launch in launches:
        try:
            launch.entry(stream, *launch.pick(values))
        except Exception as error:
            raise RuntimeError(f"{op}: {launch.kernel} failed: {error}") from error


def run(op: str, launches: Iterable[Launch], values: Sequence[Any], device: int) -> None:
    if device == current_device():
        return run_here(op, launches, values, device)
    with torch.cuda.device(device):
        return run_here(op, launches, values, device)
