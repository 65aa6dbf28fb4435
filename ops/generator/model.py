"""What the YAML describes, once it has been checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Union

Default = Union[bool, int, float, str, list[int], None]


def camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


@dataclass(frozen=True)
class Type:
    """One type of the YAML, with its spelling in each language."""

    name: str
    cpp: str
    python: str
    c: str  # empty where C has no such type
    reader: str  # the method that converts it, in the Arguments classes of Python and of C
    by_reference: bool = False
    values: tuple[str, ...] = ()  # of an enum
    fields: tuple[Arg, ...] = ()  # of an option struct

    @property
    def is_tensor(self) -> bool:
        return self.cpp == "Tensor"

    @property
    def is_optional(self) -> bool:
        return self.name.endswith("?")


ARRAY, WEIGHTS = "const moemesh_array*", "const moemesh_weights*"
BUILTIN_TYPES = (
    Type("Tensor", "Tensor", "ArrayOrList", ARRAY, "tensor", by_reference=True),
    Type("Tensor?", "Tensor", "ArrayOrList | None", ARRAY, "optional_tensor", by_reference=True),
    Type("Weight", "Tensor", "ArrayOrList", WEIGHTS, "tensor", by_reference=True),
    Type("Weight?", "Tensor", "ArrayOrList | None", WEIGHTS, "optional_tensor", by_reference=True),
    Type("bool", "bool", "bool", "int64_t", "boolean"),
    Type("int", "int64_t", "int", "int64_t", "integer"),
    Type("int[]", "std::vector<int64_t>", "int | Sequence[int]", "", "integers", by_reference=True),
    Type("float", "float", "float", "double", "real"),
    Type("float?", "std::optional<float>", "float | None", "double", "optional_real"),
)


@dataclass(frozen=True)
class Arg:
    """An argument of an op, or a field of an option struct."""

    name: str
    type: Type
    doc: str
    has_default: bool
    default: Default


@dataclass(frozen=True)
class Output:
    name: str
    doc: str
    is_optional: bool  # whether the shape function may leave it out
    inplace: tuple[str, ...]  # the inputs that the kernel may write it over

    @property
    def full_doc(self) -> str:
        return f"{self.doc} Otherwise none." if self.is_optional else self.doc


@dataclass(frozen=True)
class Function:
    """A hand-written C++ function, and the op's arguments that it takes."""

    name: str
    params: tuple[Arg, ...]


@dataclass(frozen=True)
class Op:
    name: str
    doc: str
    args: tuple[Arg, ...]
    outputs: tuple[Output, ...]
    infer_meta: Function
    spmd_rule: Function | None
    kernel: str
    dist_kernel: str | None
    backward: tuple[str, ...]
    is_backward: bool
    can_submit: bool  # whether submit_<name> exists
    in_c: bool
    is_view: bool  # whether its output may be its first input, seen another way

    @property
    def submit_doc(self) -> str:
        return f"Starts {self.name} in the background, and returns at once."

    @property
    def takes_experts(self) -> bool:
        """Whether `ids` choose among the experts of its weights."""
        return "ids" in (arg.name for arg in self.args) and bool(self.weights)

    @property
    def weights(self) -> list[Arg]:
        return [arg for arg in self.args if arg.type.c == WEIGHTS]

    @property
    def tensor_paths(self) -> list[str]:
        """Every tensor input as a C++ expression, such as "x" or "options.up_bias"."""
        paths = []
        for arg in self.args:
            if arg.type.is_tensor:
                paths.append(arg.name)
            paths += [f"{arg.name}.{f.name}" for f in arg.type.fields if f.type.is_tensor]
        return paths

    @property
    def flat_args(self) -> list[Arg]:
        """The arguments as Python and C have them: each option struct gives way to its fields."""
        return [field for arg in self.args for field in arg.type.fields or (arg,)]


@dataclass(frozen=True)
class Api:
    enums: tuple[Type, ...]
    options: tuple[Type, ...]
    ops: tuple[Op, ...]
