"""Reads the YAML and checks it. Every complaint names the file and the entry."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from .model import BUILTIN_TYPES, Api, Arg, Function, Op, Output, Type

# The generated functions have variables of these names.
RESERVED_NAMES = {"call", "run", "result", "read"}
RESERVED_NAMES |= {"given", "results", "context", "size", "plan", "recorder", "targets"}
RESERVED_NAMES |= {"infer", "rule", "view", "exchange", "launch"}
# Those that a person might take for a name; the compiler catches the rest.
CPP_KEYWORDS = {"auto", "bool", "case", "const", "default", "double", "float", "int", "long", "new"}


class DefinitionError(Exception):
    """A mistake in the YAML."""


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets a repeated key replace the first in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        with _inside(f"line {node.start_mark.line + 1}"):
            _require_distinct((str(key.value) for key, _ in node.value), "key")
        return super().construct_mapping(node, deep)


@contextmanager
def _inside(place: str) -> Iterator[None]:
    try:
        yield
    except (DefinitionError, yaml.YAMLError) as error:
        raise DefinitionError(f"{place}: {error}") from None


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise DefinitionError(complaint)


def _require_distinct(names: Iterable[str], kind: str) -> None:
    seen = set()
    for name in names:
        _require(name not in seen, f"{kind} '{name}' appears twice")
        seen.add(name)


def _mapping(value: object, required: str, optional: str = "") -> dict[str, Any]:
    known = (required + " " + optional).split()
    if not isinstance(value, dict):
        raise DefinitionError(f"expected a mapping with {', '.join(known)}; got {value!r}")
    for key in value:
        _require(key in known, f"unknown key '{key}'; expected {', '.join(known)}")
    for key in required.split():
        _require(key in value, f"'{key}' is missing")
    return value


def _list(value: object, key: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise DefinitionError(f"'{key}' must be a list with at least one item; got {value!r}")
    return value


def _name(value: object, pattern: str = "[a-z][a-z0-9_]*") -> str:
    valid = isinstance(value, str) and re.fullmatch(pattern, value) and not keyword.iskeyword(value)
    _require(valid and value not in RESERVED_NAMES | CPP_KEYWORDS, f"{value!r} cannot be a name")
    return str(value)


def _names(value: object) -> tuple[str, ...]:
    return tuple(map(_name, value if isinstance(value, list) else [value]))


def _switch(entry: dict[str, Any], key: str) -> bool:
    value = entry.get(key, False)
    _require(isinstance(value, bool), f"'{key}' must be true or false")
    return bool(value)


def _label(entry: object, key: str, index: int) -> str:
    return f"'{entry[key]}'" if isinstance(entry, dict) and key in entry else f"number {index + 1}"


def _fits(default: object, kind: Type) -> bool:
    if default is None:
        return kind.is_optional
    if kind.values:
        return default in kind.values
    if kind.name == "int[]":
        return isinstance(default, list) and all(type(item) is int for item in default)
    if kind.name in ("float", "float?"):
        return type(default) is int or (type(default) is float and math.isfinite(default))
    return type(default).__name__ == kind.name


def _args(entries: object, types: dict[str, Type], are_options: bool = False) -> tuple[Arg, ...]:
    args = []
    for index, entry in enumerate(_list(entries, "args")):
        with _inside(f"argument {_label(entry, 'name', index)}"):
            entry = _mapping(entry, "name type", "default doc")
            kind = types.get(str(entry["type"]))
            if kind is None:
                known = ", ".join(types)
                raise DefinitionError(f"unknown type '{entry['type']}'; expected one of {known}")
            default = entry.get("default")
            if "default" in entry:
                _require(_fits(default, kind), f"default {default!r} is no {kind.name}")
            has_default = "default" in entry or bool(kind.fields)
            has_default |= are_options and kind.is_optional
            _require(has_default or not are_options, "an option needs a default")
            doc = str(entry.get("doc", ""))
            _require(entry["name"] != "out", "'out' is every op's argument for its results")
            args.append(Arg(_name(entry["name"]), kind, doc, has_default, default))
    _require_distinct((arg.name for arg in args), "argument")
    for earlier, later in zip(args, args[1:]):
        in_order = later.has_default or not earlier.has_default
        _require(in_order, f"argument '{later.name}' needs a default, as '{earlier.name}' has one")
    return tuple(args)


def _outputs(entries: object, args: tuple[Arg, ...]) -> tuple[Output, ...]:
    outputs = []
    for index, entry in enumerate(_list(entries, "output")):
        with _inside(f"output {_label(entry, 'name', index)}"):
            entry = _mapping(entry, "name", "doc optional inplace")
            is_optional = _switch(entry, "optional")
            inplace = _names(entry.get("inplace", []))
            for name in inplace:
                is_input = any(arg.name == name and arg.type.is_tensor for arg in args)
                _require(is_input, f"inplace '{name}' is not a tensor argument of the op")
            doc = str(entry.get("doc", ""))
            outputs.append(Output(_name(entry["name"]), doc, is_optional, inplace))
    _require(not all(output.is_optional for output in outputs), "one output must not be optional")
    return tuple(outputs)


def _function(entry: dict[str, Any], args: tuple[Arg, ...], usual: tuple[Arg, ...]) -> Function:
    if "param" not in entry:
        return Function(_name(entry["func"]), usual)
    by_name = {arg.name: arg for arg in args}
    for name in [] if entry["param"] == [] else _list(entry["param"], "param"):
        _require(str(name) in by_name, f"param '{name}' is not an argument of the op")
    return Function(_name(entry["func"]), tuple(by_name[name] for name in entry["param"]))


def _op(entry: Any, types: dict[str, Type], is_backward: bool) -> Op:
    optional_keys = "doc dist_kernel backward submit c view"
    entry = _mapping(entry, "op args output infer_meta kernel", optional_keys)
    args = _args(entry["args"], types)
    _require(args[0].type.name == "Tensor", "the first argument must be a Tensor")
    with _inside("infer_meta"):
        meta = _mapping(entry["infer_meta"], "func", "spmd_rule param")
        infer_meta = _function(meta, args, args)
    spmd_rule = None
    if "spmd_rule" in meta:
        with _inside("spmd_rule"):
            rule = meta["spmd_rule"]
            rule = _mapping({"func": rule} if isinstance(rule, str) else rule, "func", "param")
            spmd_rule = _function(rule, args, infer_meta.params)
    with _inside("kernel"):
        kernel = _name(_mapping(entry["kernel"], "func")["func"])
    op = Op(
        name=_name(entry["op"]),
        doc=str(entry.get("doc", "")),
        args=args,
        outputs=_outputs(entry["output"], args),
        infer_meta=infer_meta,
        spmd_rule=spmd_rule,
        kernel=kernel,
        dist_kernel=_name(entry["dist_kernel"]) if "dist_kernel" in entry else None,
        backward=_names(entry.get("backward", [])),
        is_backward=is_backward,
        can_submit=_switch(entry, "submit"),
        in_c=_switch(entry, "c"),
        is_view=_switch(entry, "view"),
    )
    for output in op.outputs:
        _require(not (output.is_optional and op.in_c), f"C has no optional output '{output.name}'")
    for arg in op.flat_args:
        _require(arg.type.c or not op.in_c, f"C has no type for argument '{arg.name}'")
    _require(len(op.outputs) == 1 or not op.can_submit, "'submit' needs an op with one output")
    _require(len(op.outputs) == 1 or not op.is_view, "'view' needs an op with one output")
    _require_distinct([a.name for a in op.flat_args] + [o.name for o in op.outputs], "name")
    if is_backward:
        gradients = [f"{arg.name}_grad" for arg in args if arg.type.is_tensor]
        for output in op.outputs:
            _require(output.name in gradients, f"output '{output.name}' is no <input>_grad")
    return op


def _ops(document: dict[str, Any], types: dict[str, Type], is_backward: bool) -> list[Op]:
    ops = []
    for index, entry in enumerate(_list(document["ops"], "ops")):
        with _inside(f"op {_label(entry, 'op', index)}"):
            ops.append(_op(entry, types, is_backward))
    return ops


def _named_types(document: dict[str, Any], key: str) -> Iterator[tuple[str, Any]]:
    section = document.get(key, {})
    _require(isinstance(section, dict), f"'{key}' must map names to lists")
    for name, items in section.items():
        yield _name(name, "[A-Z][A-Za-z0-9]*"), items


def _types(document: dict[str, Any]) -> dict[str, Type]:
    types = {kind.name: kind for kind in BUILTIN_TYPES}
    for name, items in _named_types(document, "enums"):
        with _inside(f"enum '{name}'"):
            values = tuple(_name(value) for value in _list(items, name))
            _require_distinct(values, "value")
            literal = ", ".join(f'"{value}"' for value in values)
            types[name] = Type(
                name, name, f"Literal[{literal}]", "int64_t", f"choice<{name}>", values=values
            )
    field_types = dict(types)
    for name, items in _named_types(document, "options"):
        with _inside(f"options '{name}'"):
            _require(name not in types, "another type has this name")
            fields = _args(items, field_types, are_options=True)
            types[name] = Type(name, name, "", "", "", by_reference=True, fields=fields)
    return types


def _require_one_signature(ops: list[Op]) -> None:
    """Ops may share a shape function, a sharding rule or a kernel only if they call it alike."""
    first_use: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for op in ops:
        uses = {
            ("infer_meta", op.infer_meta.name): [a.type.cpp for a in op.infer_meta.params],
            ("kernel", op.kernel): [a.type.cpp for a in op.args] + ["output"] * len(op.outputs),
        }
        if op.spmd_rule:
            uses["spmd_rule", op.spmd_rule.name] = [a.type.cpp for a in op.spmd_rule.params]
        for (key, name), signature in uses.items():
            other, expected = first_use.setdefault((key, name), (op.name, signature))
            complaint = f"op '{op.name}': {key} '{name}' takes other arguments in op '{other}'"
            _require(signature == expected, complaint)


def _require_shape_functions(ops: list[Op], meta_folder: Path) -> None:
    """The linker would find a misspelt name too, but could not say which entry has it."""
    sources = "".join(path.read_text("utf-8") for path in meta_folder.glob("*.cpp"))
    defined = set(re.findall(r"\bSpecs\s+(\w+)\(", sources))
    for op in ops:
        with _inside(f"{'backward' if op.is_backward else 'ops'}.yaml: op '{op.name}': infer_meta"):
            name = op.infer_meta.name
            _require(name in defined, f"no file in src/meta defines '{name}'")


def _read(path: Path, optional_keys: str = "") -> dict[str, Any]:
    return _mapping(yaml.load(path.read_text("utf-8"), _StrictLoader), "ops", optional_keys)


def load(folder: Path, meta_folder: Path) -> Api:
    """Reads ops.yaml and backward.yaml in `folder`. The shape functions are in `meta_folder`."""
    with _inside("ops.yaml"):
        document = _read(folder / "ops.yaml", "enums options")
        types = _types(document)
        forward = _ops(document, types, is_backward=False)
    with _inside("backward.yaml"):
        backward = _ops(_read(folder / "backward.yaml"), types, is_backward=True)
    with _inside("ops.yaml"):
        _require_distinct((op.name for op in forward + backward), "op")
        _require_one_signature(forward + backward)
        for op in forward:
            for name in op.backward:
                found = any(other.name == name for other in backward)
                _require(found, f"op '{op.name}': backward '{name}' is not in backward.yaml")
    _require_shape_functions(forward + backward, meta_folder)
    return Api(
        enums=tuple(kind for kind in types.values() if kind.values),
        options=tuple(kind for kind in types.values() if kind.fields),
        ops=(*forward, *backward),
    )
