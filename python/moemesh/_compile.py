"""moemesh.compile: from Python's nested arguments to programs over flat lists of arrays."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from . import _native

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MOST_PROGRAMS = 64

# A value with its arrays taken out: None for an array, else its type and what it holds.
_Outline = tuple[type, Any] | None


def _is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def _is_tensor(value: object) -> bool:
    return isinstance(value, _native.Tensor)


def _is_sequence(kind: type) -> bool:
    return kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def _take_apart(value: Any, is_leaf: Callable[[object], bool], leaves: list[Any]) -> _Outline:
    if is_leaf(value):
        leaves.append(value)
        return None
    kind = type(value)
    if _is_sequence(kind):
        return kind, tuple([_take_apart(item, is_leaf, leaves) for item in value])
    if kind is dict:
        return kind, tuple([_take_apart(item, is_leaf, leaves) for item in value.items()])
    # As numbers, 0.0 equals -0.0 and a NaN equals nothing.
    return kind, value.hex() if kind is float else value


def _put_together(outline: _Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, content = outline
    if kind is dict or _is_sequence(kind):
        return getattr(kind, "_make", kind)([_put_together(item, leaves) for item in content])
    return float.fromhex(content) if kind is float else content


class _Program(NamedTuple):
    recording: _native._Recording
    result: _Outline
    echoes: list[int | None]  # For each result, the argument that it is.


def _record(block: Callable[..., object], call: _native._BlockCall, outline: _Outline) -> _Program:
    result: _Outline = None
    echoes: list[int | None] = []

    def flat_block(placeholders: list[Any]) -> list[Any]:
        nonlocal result
        args, kwargs = _put_together(outline, iter(placeholders))
        tensors: list[Any] = []
        result = _take_apart(block(*args, **kwargs), _is_tensor, tensors)
        places = {id(placeholder): place for place, placeholder in enumerate(placeholders)}
        echoes.extend(places.get(id(tensor)) for tensor in tensors)
        return [tensor for tensor in tensors if id(tensor) not in places]

    recording = call.record(flat_block)
    return _Program(recording, result, echoes)


def compile(block: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Records the ops that `block` calls, and from then on runs them as one program.

    Arrays may come in tuples, lists and dicts. The block is recorded again when their shapes,
    strides, dtypes or placements change, or any other argument. It does not run in between.
    """
    if not callable(block):
        raise _native.ArgumentTypeError(f"compile: block must be callable; got {block!r}")

    @functools.lru_cache(_MOST_PROGRAMS)
    def programs_for(outline: Hashable, signature: bytes) -> list[_Program]:
        return []

    @functools.wraps(block)
    def compiled(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        arrays: list[Any] = []
        outline = _take_apart((args, kwargs), _is_array, arrays)
        if _native._runs_call_by_call(arrays):
            return block(*args, **kwargs)
        call = _native._BlockCall(arrays)
        try:
            known = programs_for(outline, call.signature())
        except TypeError as error:
            message = f"compile: an argument that is no array must be hashable; got an {error}"
            raise _native.ArgumentTypeError(message) from None
        if not known:
            known.append(_record(block, call, outline))
        recording, result, echoes = known[0]
        if call.needs_autograd(recording):
            return block(*args, **kwargs)
        made = iter(call.run(recording))
        results = [next(made) if place is None else arrays[place] for place in echoes]
        return cast(_Result, _put_together(result, iter(results)))

    return compiled
