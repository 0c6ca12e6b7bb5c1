"""What kind of thing a value is. Other libraries' classes are known by name, and not imported."""

import enum
import functools
import sys

import jax
import numpy as np

PYTHON_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class Kind(enum.Enum):
    NUMPY = enum.auto()
    SCALAR = enum.auto()  # Python's or NumPy's.
    JAX = enum.auto()
    TRACER = enum.auto()
    DLPACK = enum.auto()
    OTHER = enum.auto()


ARRAYS = (Kind.NUMPY, Kind.JAX, Kind.TRACER, Kind.DLPACK)


def kind_of(leaf: object) -> Kind:
    cls: type = type(leaf)
    return kind_of_type(cls)


@functools.lru_cache(maxsize=512)
def kind_of_type(cls: type) -> Kind:
    if issubclass(cls, np.ndarray):
        return Kind.NUMPY
    if issubclass(cls, jax.core.Tracer):
        return Kind.TRACER
    if issubclass(cls, jax.Array):
        return Kind.JAX
    if issubclass(cls, str | bytes):
        return Kind.OTHER  # NumPy's too, which are scalars and have DLPack's methods.
    if cls in PYTHON_NUMBERS or issubclass(cls, np.generic):
        return Kind.SCALAR
    if issubclass(cls, int | float | complex) and cls.__module__.startswith("jax."):
        return Kind.SCALAR  # A Python number that has been through a transformation.
    return Kind.DLPACK if hasattr(cls, "__dlpack__") else Kind.OTHER


def is_array(value: object) -> bool:
    """Whether it is an array or a NumPy number, of a dtype that a device could hold."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUTMm" and value.dtype.names is None
    return kind_of(value) in ARRAYS


def is_nnx(value: object) -> bool:
    """Whether it is a module, optimizer or variable of Flax NNX, which are changed in place."""
    cls: type = type(value)
    return _is_nnx_type(cls)


@functools.lru_cache(maxsize=512)
def _is_nnx_type(cls: type) -> bool:
    return derives_from(cls, "flax.nnx", "Pytree", "Variable")


def nnx_is_in_use() -> bool:
    return "flax.nnx" in sys.modules


def is_equinox(value: object) -> bool:
    cls: type = type(value)
    return derives_from(cls, "equinox", "Module")


@functools.lru_cache(maxsize=2048)
def derives_from(cls: type, package: str, *names: str) -> bool:
    return any(
        base.__name__ in names and f"{base.__module__}.".startswith(f"{package}.")
        for base in cls.__mro__
    )
