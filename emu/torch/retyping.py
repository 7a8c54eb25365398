"""Running a module in another float type, without changing or copying it: each weight is converted as it is used."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from emu.torch.layers import Marking

_WITH_VALUES = {Tensor.T.__get__, Tensor.mT.__get__, Tensor.H.__get__, Tensor.data.__get__}
_WITHOUT_VALUES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point}
_NARROWING = {Tensor.float, Tensor.half, Tensor.bfloat16}
# These take one type. A table of positions that stays in float32 would make their input that too.
_UNMIXED = {functional.linear, functional.layer_norm, functional.conv1d, functional.conv2d, functional.conv3d}


class Retyping(Marking):
    """What the module would save is in `dtype`, as if it had been loaded so. In float64, so is everything else."""

    def __init__(self, module: Any, dtype: Any) -> None:
        super().__init__()
        self._dtype, self._is_reference = dtype, dtype == torch.float64
        saved = module.state_dict(keep_vars=True).values()
        self._weights = {id(x) for x in saved if isinstance(x, Tensor) and x.is_floating_point()}

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func == Tensor.dtype.__get__ and self._is_converted(args[0], False):
            return self._dtype
        if func in _WITHOUT_VALUES or (getattr(func, "__name__", "") == "__get__" and func not in _WITH_VALUES):
            return func(*args, **kwargs)
        if func is functional.embedding:  # Only the rows that are looked up need converting.
            return func(*args, **kwargs).to(self._dtype)
        if self._is_reference and func in _NARROWING:
            func = Tensor.double
        is_unmixed = func in _UNMIXED and any(id(x) in self._weights for x in (*args, *kwargs.values()))
        args = [self._converted(x, is_unmixed) for x in args]
        result = super().call(func, args, {key: self._converted(x, is_unmixed) for key, x in kwargs.items()})
        return self._converted(result, False) if self._is_reference and isinstance(result, Tensor) else result

    def _is_converted(self, x: Any, is_unmixed: bool) -> bool:
        is_chosen = self._is_reference or is_unmixed or id(x) in self._weights
        return bool(is_chosen and x.is_floating_point() and x.dtype != self._dtype)

    def _converted(self, x: Any, is_unmixed: bool) -> Any:
        if type(x) in (list, tuple):
            return type(x)(self._converted(item, is_unmixed) for item in x)
        if isinstance(x, torch.dtype) and self._is_reference and x.is_floating_point:
            return self._dtype
        if not isinstance(x, Tensor) or not self._is_converted(x, is_unmixed):
            return x
        is_parameter = isinstance(x, torch.nn.Parameter)  # That is how a layer is known.
        return torch.nn.Parameter(x.to(self._dtype), requires_grad=False) if is_parameter else x.to(self._dtype)
