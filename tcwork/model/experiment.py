"""What all kinds of experiment share."""

from __future__ import annotations

import dataclasses
import inspect
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

from tcwork.model.errors import BadInput
from tcwork.model.fields import Spec, Value, has_four_sizes, parse_pairs, whole_number
from tcwork.model.spelling import suggestion

if TYPE_CHECKING:
    from tcwork.model.measurement import Device

Key = frozenset[tuple[str, Value]]
E = TypeVar("E", bound="Experiment")


class _ParsesArguments(ABCMeta):
    """Lets the constructor take text and other spellings. A dataclass's own does not even list its names in errors."""

    def __call__(cls: Any, text: str = "", /, *unnamed: object, **fields: object) -> Any:
        given = (text, *unnamed) if unnamed else text
        return super().__call__(**cls.parse_fields(given, fields))


@dataclass(frozen=True, kw_only=True, repr=False)
class Experiment(metaclass=_ParsesArguments):
    """One GPU operation, fully described. Frozen, validated on construction and JSON-able.

    Field names may be in any case, and may also come as one text: `Matmul("512x4096x14336 dtype=half")`.
    Recordings store only the fields that differ from their defaults, so a default never changes.

    Attributes:
        kind: The name of the kind of experiment, such as "conv".
        shape_fields: The names of the fields that give the problem's size.
    """

    kind: ClassVar[str]
    shape_fields: ClassVar[tuple[str, ...]]
    _input_shape: ClassVar[tuple[str, ...]] = ()
    capped_sizes: ClassVar[tuple[str, ...]] = ()  # which kernels support only up to some limit

    def __post_init__(self) -> None:
        defaults = self.defaults()
        for name, spec in self.specs().items():
            value = getattr(self, name)
            if value is not defaults[name]:
                object.__setattr__(self, name, spec.parse(name, value))
        self._validate()

    def _validate(self) -> None:
        """Rejects combinations that cannot even be put to the library."""

    def for_gpu(self, device: Callable[[], Device]) -> Self:
        """The experiment with any setting that depends on the GPU decided. Calling `device` may start the worker."""
        return self

    @classmethod
    @cache
    def specs(cls) -> dict[str, Spec]:
        """The declaration of each field."""
        return {field.name: field.metadata["spec"] for field in dataclasses.fields(cls)}

    @classmethod
    @cache
    def defaults(cls) -> dict[str, Any]:
        """The default of each field."""
        return {field.name: field.default for field in dataclasses.fields(cls)}

    @classmethod
    def field_name(cls, typed: str) -> str:
        """The field that this spelling means. Raises BadInput if there is none."""
        if typed in cls.specs():
            return typed
        name = typed.strip().lower().replace("-", "_")
        if name not in cls.specs():
            known = ", ".join(cls.specs())
            raise BadInput(f"{cls.kind} has no field {typed!r}; it has {known}.{suggestion(name, cls.specs())}")
        return name

    @classmethod
    def parse_fields(cls, text: object, fields: Mapping[str, object]) -> dict[str, object]:
        if not isinstance(text, str):
            raise BadInput(f"Give the fields by name, as in {cls.__name__}(k=64); got {text!r}.")
        named: dict[str, object] = {}
        pairs = parse_pairs(text, cls._input_shape) if text else {}
        for typed, value in [*pairs.items(), *fields.items()]:
            if (name := cls.field_name(typed)) in named:
                raise BadInput(f"{name} is given twice: {named[name]!r} and {value!r}.")
            named[name] = value
        if has_four_sizes(text) and all(name in pairs for name in cls._input_shape):
            sizes = [pairs[name] for name in cls._input_shape]
            order = cls._shape_order([whole_number(size) or 0 for size in sizes], named, text)
            named.update(zip(order, sizes, strict=True))
        return named

    @classmethod
    def _shape_order(cls, sizes: Sequence[int], named: Mapping[str, object], text: str) -> tuple[str, ...]:
        """The fields that the sizes of a bare shape stand for, given the other fields and the text that holds it."""
        return cls._input_shape

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        """An experiment from a mapping of field names to values."""
        return cls(**{cls.field_name(name): value for name, value in fields.items()})

    def replace(self, text: str = "", /, **changes: object) -> Self:
        """A copy with these fields changed."""
        return type(self)(**self.fields() | self.parse_fields(text, changes))

    def fields(self) -> dict[str, Value]:
        """Every field, by name."""
        return {name: getattr(self, name) for name in self.specs()}

    def active_fields(self) -> dict[str, Value]:
        """The fields that have an effect, given the others."""
        return self.fields_with_effect(self)

    @classmethod
    def fields_with_effect(cls, settings: object) -> dict[str, Value]:
        """The fields that have an effect in `settings`, which has each as an attribute but need not be valid."""
        specs = cls.specs().items()
        return {name: getattr(settings, name) for name, spec in specs if spec.when is None or spec.when(settings)}

    def described(self) -> dict[str, Value]:
        """The kind and every field that has an effect; `to_dict` leaves out the defaults too."""
        return {"kind": self.kind, **self.active_fields()}

    def ignored_fields(self) -> list[str]:
        """Fields that were set, but have no effect given the others."""
        active = self.active_fields()
        return [name for name, value in self._non_default(self.fields()).items() if name not in active]

    def changes_from(self, other: Experiment) -> dict[str, Value]:
        """The fields that have an effect here, and differ from those of `other`."""
        before = other.fields()
        return {name: value for name, value in self.active_fields().items() if before.get(name) != value}

    @property
    def key(self) -> Key:
        """A hashable value that is equal for experiments that do the same thing."""
        return frozenset(self.to_dict().items())

    def to_dict(self) -> dict[str, Value]:
        """The kind, and the fields that have an effect and differ from their defaults."""
        return {"kind": self.kind, **self._non_default(self.active_fields())}

    def _non_default(self, fields: dict[str, Value]) -> dict[str, Value]:
        defaults = self.defaults()
        return {name: value for name, value in fields.items() if value != defaults[name]}

    def __repr__(self) -> str:
        shown = self._non_default(self.fields())
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def facts(self) -> dict[str, Any]:
        """What the rules may know. Sizes are those that the library sees, after our own padding."""
        return self.active_fields() | {"math_dtype": self.math_dtype, "operations": self.operations}

    @property
    def has_scales(self) -> bool:
        """Whether it is a quantized layer, whose elementwise kernels are all conversions."""
        return False

    @property
    def may_save_operations(self) -> bool:
        """Whether the library has algorithms that do fewer than `operations`, so that a high rate proves nothing."""
        return False

    @property
    @abstractmethod
    def operations(self) -> int:
        """Useful multiplications and additions in one call; padding does not count."""

    @property
    @abstractmethod
    def least_bytes(self) -> int:
        """The bytes of reading each input once and writing the output once, all in the narrowest type that is used."""

    @property
    @abstractmethod
    def math_dtype(self) -> str:
        """The type in which Tensor Cores would multiply."""

    @property
    @abstractmethod
    def memory_bytes(self) -> int:
        """An upper estimate of the GPU memory needed, with the float64 reference and the check."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
def experiment_class(cls: type[E]) -> type[E]:
    """Makes a kind's class a frozen dataclass, whose signature and docstring list its fields."""
    cls = dataclass(frozen=True, kw_only=True, repr=False)(cls)
    parameters = [inspect.Parameter("text", inspect.Parameter.POSITIONAL_ONLY, default="")]
    described = []
    for name, spec in cls.specs().items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=cls.defaults()[name]))
        options = f" One of {', '.join(map(str, spec.every_option))}." if spec.control == "choice" else ""
        described.append(f"    {name}: {spec.help}.{options}")
    cls.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    text = '    text: Any of the fields as one string, such as "k=64". A bare "512x256x64" gives m, n and k.'
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Args:", text, *described])
    return cls


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def not_multiples(multiple: int, /, **sizes: int) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if size % multiple}


def rounded_up(sizes: Mapping[str, int], multiple: int) -> dict[str, Value]:
    return {name: round_up(size, multiple) for name, size in sizes.items()}


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return " and ".join(f"{name.upper()} = {size}" for name, size in sizes.items())


def describe_fields(fields: Mapping[str, Value]) -> str:
    return " ".join(f"{name}={value}" for name, value in fields.items())
