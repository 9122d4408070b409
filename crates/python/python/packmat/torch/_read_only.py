"""Tensors whose values come from a file, and which refuse to be changed."""

from typing import Any, NoReturn, Self

import torch
from numpy.typing import NDArray


class ReadOnly(torch.Tensor):
    """A tensor without memory of its own. A write would not reach the file, so it raises."""

    name_in_file: str

    # Only `__torch_dispatch__` is wanted, so that `dtype` and `shape` cost what they usually do.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def decode(self) -> torch.Tensor:
        """An ordinary tensor with the same values."""
        raise NotImplementedError

    @classmethod
    def shortcut(cls, operation: Any, args: Any, kwargs: Any) -> Any:
        """The result of `operation`, or `NotImplemented` if that takes decoding."""
        return NotImplemented

    def decode_for(self, operation: Any) -> torch.Tensor:
        return self.decode()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = cls.shortcut(operation, args, kwargs)
        if result is NotImplemented:
            # Under `inference_mode`, operations such as `linear` arrive here whole.
            if (in_steps := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return in_steps
            result = cls._on_decoded(operation, args, kwargs)
        return _as_views_of(args[0], result) if operation.is_view else result

    @classmethod
    def _on_decoded(cls, operation: Any, args: Any, kwargs: Any) -> Any:
        def decoded(value: Any, parameter: Any) -> Any:
            if isinstance(value, list | tuple):
                return [decoded(item, parameter) for item in value]
            if not isinstance(value, cls):
                return value
            if parameter.alias_info and parameter.alias_info.is_write:
                value.refuse_change()
            return value.decode_for(operation)

        parameters = operation._schema.arguments
        by_name = {parameter.name: parameter for parameter in parameters}
        return operation(
            *map(decoded, args, parameters),
            **{name: decoded(value, by_name[name]) for name, value in kwargs.items()},
        )

    def refuse_change(self) -> NoReturn:
        raise RuntimeError(f"{self.name_in_file!r} lies in a packed file, and cannot be changed")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self.refuse_change()

    def storage(self) -> NoReturn:
        raise RuntimeError(
            f"{self.name_in_file!r} lies in a packed file, and has no storage; "
            "`packmat.unpack` writes a checkpoint"
        )

    def data_ptr(self) -> NoReturn:
        """`save_pretrained` ends up here."""
        self.storage()

    def untyped_storage(self) -> torch.UntypedStorage:
        """That of a copy. The tensor's own has no memory, and torch crashes when it is shared."""
        return self.decode().untyped_storage()

    def is_shared(self) -> bool:
        return True

    def forbid_raw_access(self) -> None:
        """Has whatever asks for the address of the values raise, in place of getting a null one.

        That includes an ordinary tensor whose `data` was set to this one, and so shares its storage.
        """
        message = (
            f"{self.name_in_file!r} lies in a packed file, and has no memory; use its `clone()`"
        )
        storage = torch.Tensor.untyped_storage(self)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)

    def share_memory_(self) -> Self:
        """Nothing can change the values, so another process needs no common copy of them."""
        return self

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.decode().clone().__dlpack__(*args, **kwargs)

    def is_pinned(self, device: Any = None) -> bool:
        return False

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        values = self.decode().numpy()
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.decode().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle cannot refer to the map, so it gets the values."""
        return self.decode().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class DecodedView(ReadOnly):
    """What would be a view of an ordinary tensor, such as a slice, but is a decoded copy."""

    _decoded: torch.Tensor

    def __new__(cls, values: torch.Tensor, name_in_file: str) -> Self:
        # A view of an ordinary tensor must be an ordinary one, even under `inference_mode`.
        with torch.inference_mode(False):
            view = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), dtype=values.dtype, device=values.device
            )
        view._decoded = values
        view.name_in_file = name_in_file
        view.forbid_raw_access()
        return view

    def decode(self) -> torch.Tensor:
        return self._decoded

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._decoded.clone()

    def __format__(self, specification: str) -> str:
        return format(self._decoded, specification)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self._decoded)


def _as_views_of(base: ReadOnly, result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [_as_views_of(base, part) for part in result]
    return result if isinstance(result, ReadOnly) else DecodedView(result, base.name_in_file)
