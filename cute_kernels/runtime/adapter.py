"""`torch_kernel`: a `@cute.jit` function as a cached callable on torch tensors."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from cute_kernels.runtime import checks
from cute_kernels.runtime.fingerprint import fingerprint
from cute_kernels.runtime.hardware import find_gpu
from cute_kernels.runtime.launch import Kernel, Launch, label_of, run
from cute_kernels.runtime.memo import Memo
from cute_kernels.runtime.signature import Constant, Number, Parameter, Scalar
from cute_kernels.runtime.views import View


def _view(slot: int, tensor: torch.Tensor) -> View:
    view = View.of(slot, tensor if tensor.dim() else tensor[None])
    units = [mode for mode, step in enumerate(view.stride) if step == 1]
    return view.specialised(max(units, key=lambda mode: (view.shape[mode] > 1, mode), default=None))


class TorchKernel:
    """Wraps a `@cute.jit` function whose last parameter is `stream`.

    Tensors arrive as `cute.Tensor`s with run-time extents and strides, and ints and floats as run-time
    scalars. Every other argument, and any parameter annotated `cutlass.Constexpr`, is compiled in.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        if not callable(function):
            raise TypeError(f"function is a {type(function).__name__}; pass a @cute.jit function")
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or parameters[-1].name != "stream":
            raise TypeError("function's last parameter must be `stream`, to be passed on to `.launch(stream=stream)`")
        self._function = function
        self._name = label_of(function)
        self._signature = inspect.Signature(parameters[:-1])
        self._names = [parameter.name for parameter in parameters[:-1]]
        self._annotations = [str(parameter.annotation) for parameter in parameters[:-1]]
        self._constant = ["Constexpr" in annotation for annotation in self._annotations]
        self._launches: Memo[Launch] = Memo()

    def bind(self, arch: str, *arguments: Any) -> Launch:
        """Plans a launch on `View`s in place of tensors. A plain float's slot follows the last one so far.

        Arguments beyond the function's named parameters go to its `*operands`.
        """
        parameters: list[Parameter] = []
        sizes: list[int] = []
        slots = [argument.slot for argument in arguments if isinstance(argument, View)]
        argument: Any
        for argument, annotation, constant in itertools.zip_longest(
            arguments, self._annotations, self._constant, fillvalue=""
        ):
            if isinstance(argument, View):
                parameters.append(argument.type)
                sizes += argument.sizes
            elif isinstance(argument, Number):
                parameters.append(argument.kind)
                slots.append(argument.slot)
            elif constant or type(argument) not in (int, float):
                parameters.append(Constant(argument))
            elif isinstance(argument, float):
                parameters.append(Scalar.FLOAT)
                slots.append(max(slots) + 1)
            else:
                parameters.append(Scalar.LONG if "Int64" in annotation or abs(argument) >= 1 << 31 else Scalar.INT)
                sizes.append(argument)
        return Launch(Kernel(self._function, tuple(parameters), arch), tuple(sizes), tuple(slots))

    def _in_order(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Sequence[Any]:
        if not keywords and len(arguments) == len(self._names):
            return arguments
        bound = self._signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return bound.args

    def _tensors(self, arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
        tensors = {n: value for n, value in zip(self._names, arguments, strict=True) if isinstance(value, torch.Tensor)}
        if not tensors:
            raise TypeError(f"{self._name} got no tensor; it needs one to tell the device")
        return tensors

    def _bind_tensors(self, arguments: Sequence[Any], arch: str | None) -> Launch:
        tensors = self._tensors(arguments)
        for name, tensor in tensors.items():
            if max(tensor.shape, default=0) >= 1 << 31:  # the DSL would cut it to 32 bits inside the kernel
                raise ValueError(f"{name} has shape {list(tensor.shape)}; view it so that each extent is under 2**31")
        device = next(iter(tensors.values())).device
        slots = iter(range(len(arguments)))
        views = [_view(next(slots), value) if isinstance(value, torch.Tensor) else value for value in arguments]
        return self.bind(find_gpu(device, arch).arch, *views)

    def compile(self, *arguments: Any, arch: str | None = None, **keywords: Any) -> Kernel:
        """Fills the cache for such arguments without launching. Takes CPU or meta tensors and needs no GPU."""
        kernel = self._bind_tensors(self._in_order(arguments, keywords), arch).kernel
        kernel.object_code()
        return kernel

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        ordered = self._in_order(arguments, keywords)
        outline: list[Hashable] = []
        tensors, floats = [], []
        for name, value, constant in zip(self._names, ordered, self._constant, strict=True):
            if isinstance(value, torch.Tensor):
                if value.requires_grad and torch.is_grad_enabled():
                    raise ValueError(f"{name} requires grad, but {self._name} has no gradient; pass {name}.detach()")
                tensors.append(value)
                outline.append(value.shape)
            elif type(value) is float and not constant:
                floats.append(value)
                outline.append(float)
            else:
                outline.append(fingerprint(value))
        if (found := self._launches.find(tuple(outline), tensors)) is None:
            checks.one_gpu(self._tensors(ordered))
            found = self._launches.keep(tuple(outline), tensors, self._bind_tensors(ordered, None))
        launch, addresses, device = found
        run(self._name, (launch,), addresses + floats, device)


def torch_kernel(function: Callable[..., None]) -> TorchKernel:
    """Wraps a `@cute.jit` function as a callable on torch tensors: see `TorchKernel`."""
    return TorchKernel(function)
