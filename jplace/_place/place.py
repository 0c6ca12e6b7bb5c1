"""`Place`: an immutable name for a device's memory, resolved on use."""

from __future__ import annotations

import functools
import numbers
import re
from typing import Any, ClassVar, NoReturn, Self, TypeAlias, cast

import jax

from jplace._backend import devices, diagnosis
from jplace._backend.devices import Device
from jplace._backend.jax import backends
from jplace._base.errors import PlaceError
from jplace._base.trees.kinds import derives_from
from jplace._place.spelling import AllocationType, parse

_BACKENDS = {
    AllocationType.UNDEFINED: "",
    AllocationType.CPU: "cpu",
    AllocationType.GPU: "gpu",
    AllocationType.GPUPINNED: "gpu",
    AllocationType.TPU: "tpu",
    AllocationType.XPU: "xpu",
}
_HIDES_ID_ZERO = (AllocationType.UNDEFINED, AllocationType.CPU, AllocationType.GPUPINNED)


@functools.total_ordering
class Place:
    """Where data lives: an immutable, picklable name for a device's memory.

    The result is the matching subclass, such as `GPUPlace`. Making one does not start JAX, so it
    may name a device that is absent: using it then raises `PlaceError`.

    Args:
      spec: a string such as "gpu:1", "cuda:1", "cpu" or "gpu_pinned", an `AllocationType`, a
        `jax.Device`, a `torch.device`, an accelerator's index, or a place.
      device_id: the index, where `spec` has none. It is 0 if neither gives one.

    Attributes:
      type: its `AllocationType`.
      backend: JAX's name for the backend, such as "gpu".
      device_id: counts this process's devices of the type from 0. It is not JAX's global id.

    Raises:
      PlaceError: if `spec` is no place or is another process's device, or if `device_id` is no
        index or disagrees with `spec`.

    Example:
      >>> jplace.Place("cuda:1")
      Place(gpu:1)
      >>> jplace.Place("gpu", 1) == jplace.GPUPlace(1)
      True
    """

    __slots__ = ("_key", "backend", "device_id", "type")

    type: AllocationType
    backend: str
    device_id: int
    _key: tuple[int, str, int]

    def __new__(
        cls,
        spec: PlaceLike | AllocationType = AllocationType.UNDEFINED,
        device_id: int | None = None,
    ) -> Self:
        kind, backend, own_id = _fields(spec)
        if own_id is None:
            own_id = 0 if device_id is None else device_id
        elif device_id not in (None, own_id):
            raise PlaceError(f"{spec!r} and device_id={device_id!r} disagree. Give the index once.")
        return cast(Self, _make(kind, backend, own_id))

    @property
    def device(self) -> Device:
        """The `jax.Device`. Starts JAX.

        Raises:
          PlaceError: with the reason, if the device is absent.
        """
        found = devices.topology().devices(self.backend)
        if self.device_id >= len(found):
            raise PlaceError(_why_absent(self, len(found)))
        return found[self.device_id]

    @property
    def memory_kind(self) -> str:
        """JAX's name for this memory: "device" or "pinned_host"."""
        pinned = self.type is AllocationType.GPUPINNED
        return devices.PINNED_MEMORY if pinned else devices.DEVICE_MEMORY

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """The single-device sharding, for `jax.device_put` and `out_shardings`. Starts JAX.

        Raises:
          PlaceError: with the reason, if the device is absent.
        """
        return _sharding(self.device, self.memory_kind)

    def is_available(self) -> bool:
        """Asks for the device without raising if it is absent. Starts JAX.

        Returns:
          Whether this process has it.
        """
        return self.device_id < len(devices.topology().devices(self.backend))

    def __str__(self) -> str:
        if self.type is AllocationType.CUSTOM:
            return f"custom:{self.backend}:{self.device_id}"
        name = self.type.name.lower().replace("gpupinned", "gpu_pinned")
        hidden = self.device_id == 0 and self.type in _HIDES_ID_ZERO
        return name if hidden else f"{name}:{self.device_id}"

    def __repr__(self) -> str:
        pinned = self.type is AllocationType.GPUPINNED
        return f"Place({str(self).replace('_', ' ') if pinned else self})"

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Place) else NotImplemented

    def __lt__(self, other: Place) -> bool:
        return self._key < other._key if isinstance(other, Place) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, (str(self),)  # The stored form: it depends on nothing private.

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{self!r} is immutable. Make a new Place instead of setting {name}.")

    __delattr__ = __setattr__


PlaceLike: TypeAlias = Place | str | int | Device


class _FixedPlace(Place):
    __slots__ = ()
    _type: ClassVar[AllocationType]

    def __new__(cls, device_id: int = 0) -> Self:
        return cast(Self, _make(cls._type, None, device_id))


class CPUPlace(_FixedPlace):
    """Ordinary host memory, on one of JAX's CPU devices.

    Args:
      device_id: which one. There is one, unless `configure(cpu_devices=N)` asks for more.

    Raises:
      PlaceError: if that is no whole number of 0 or more.
    """

    __slots__ = ()
    _type = AllocationType.CPU


class GPUPlace(_FixedPlace):
    """The memory of a GPU, real or virtual.

    Args:
      device_id: which of this process's GPUs, from 0.

    Raises:
      PlaceError: if that is no whole number of 0 or more.
    """

    __slots__ = ()
    _type = AllocationType.GPU


class GPUPinnedPlace(_FixedPlace):
    """Page-locked host memory, which a GPU reads with no further copy on the host.

    Args:
      device_id: the GPU that it belongs to.

    Raises:
      PlaceError: if that is no whole number of 0 or more.
    """

    __slots__ = ()
    _type = AllocationType.GPUPINNED


class TPUPlace(_FixedPlace):
    """The memory of a TPU.

    Args:
      device_id: which of this process's TPUs, from 0.

    Raises:
      PlaceError: if that is no whole number of 0 or more.
    """

    __slots__ = ()
    _type = AllocationType.TPU


class XPUPlace(_FixedPlace):
    """A device of the PJRT backend named "xpu".

    Args:
      device_id: which of this process's devices of that backend, from 0.

    Raises:
      PlaceError: if that is no whole number of 0 or more.
    """

    __slots__ = ()
    _type = AllocationType.XPU


class CustomPlace(Place):
    """A device of any other PJRT backend.

    Args:
      backend: the backend's name, such as "metal".
      device_id: which of this process's devices of that backend, from 0.

    Raises:
      PlaceError: if `backend` is no name, or `device_id` is no whole number of 0 or more.
    """

    __slots__ = ()

    def __new__(cls, backend: str, device_id: int = 0) -> Self:
        name = backend.strip().lower() if isinstance(backend, str) else None
        return cast(Self, _make(AllocationType.CUSTOM, name, device_id))


_CLASSES: dict[AllocationType, type[Place]] = {
    AllocationType.UNDEFINED: Place,
    AllocationType.CUSTOM: CustomPlace,
} | {cls._type: cls for cls in _FixedPlace.__subclasses__()}
_FAMILIES = {"cpu": CPUPlace, "gpu": GPUPlace, "tpu": TPUPlace, "xpu": XPUPlace}

_sharding = functools.lru_cache(maxsize=4096)(devices.single_sharding)


def check_device_id(device_id: object) -> int:
    if not is_index(device_id) or cast(int, device_id) < 0:
        raise PlaceError(f"device_id={device_id!r} is no index. Give a whole number of 0 or more.")
    return int(cast(int, device_id))


def _make(kind: AllocationType, backend: str | None, device_id: object) -> Place:
    backend = _BACKENDS.get(kind, backend)
    if backend is None or (kind not in _BACKENDS and not re.fullmatch(r"[a-z0-9_.-]+", backend)):
        raise PlaceError(
            f"A custom place needs the name of a PJRT backend, got {backend!r}. "
            "Write CustomPlace('metal', 0) or 'custom:metal:0'."
        )
    index = check_device_id(device_id)
    place = object.__new__(_CLASSES[kind])
    fields = {"type": kind, "backend": backend, "device_id": index}
    for name, value in (fields | {"_key": (kind.value, backend, index)}).items():
        object.__setattr__(place, name, value)
    return place


def _fields(spec: object) -> tuple[AllocationType, str | None, int | None]:
    if isinstance(spec, str):
        return parse(spec)
    if isinstance(spec, AllocationType):
        return spec, None, None
    if isinstance(spec, jax.Device):
        spec = place_of_device(spec)
    elif is_index(spec):
        spec = place_at(_accelerator_family(), check_device_id(spec))
    elif is_torch_device(spec):
        return parse(str(spec))
    if isinstance(spec, Place):
        return spec.type, spec.backend, spec.device_id
    is_dtype = isinstance(spec, type) or "dtype" in type(spec).__name__.lower()
    hint = " To convert in put or copy, write dtype=." if is_dtype else ""
    if isinstance(spec, jax.sharding.Mesh):
        hint = " A transfer also takes jax.NamedSharding(mesh, spec)."
    raise PlaceError(
        f"{spec!r} is not a place. Give a string like 'gpu:0' or 'cpu', a Place, a jax.Device, a "
        f"torch.device, or an accelerator's index.{hint}"
    )


def is_index(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_torch_device(value: object) -> bool:
    cls: type = type(value)
    return derives_from(cls, "torch", "device")


def _accelerator_family() -> str:
    """The GPU's, unless JAX has started and has only another kind of accelerator."""
    families = devices.topology().families if backends.started() else {}
    return "gpu" if "gpu" in families else next((f for f in families if f != "cpu"), "gpu")


@functools.lru_cache(maxsize=4096)
def place_of_device(device: Device) -> Place:
    position = devices.topology().positions.get(device)
    if position is None:
        raise PlaceError(
            f"{device!r} of process {device.process_index} is not one of this process's devices, "
            "and places are local. Use one of jax.local_devices(), or a sharding to span processes."
        )
    return place_at(*position)


def place_at(family: str, index: int) -> Place:
    return _FAMILIES[family](index) if family in _FAMILIES else CustomPlace(family, index)


def _why_absent(place: Place, count: int) -> str:
    if place.type is AllocationType.UNDEFINED:
        return "Place() is undefined, so it has no device. Name one, such as 'gpu:0' or 'cpu'."
    if count:
        last = _make(place.type, place.backend, count - 1)
        virtual = "virtual " if devices.is_virtual(last.device) else ""
        reason = (
            f"this process has {count} {virtual}{place.backend} device(s), the last being {last}."
        )
        if place.type is AllocationType.CPU:
            reason += " For more, configure(cpu_devices=N) before JAX starts."
    elif place.backend == "gpu":
        reason = (
            f"JAX has no GPU. {diagnosis.why_no_gpu()} To work without one, ask for virtual GPUs "
            "before JAX starts: configure(virtual_gpus=1)."
        )
    else:
        present = ", ".join(devices.topology().by_backend)
        reason = (
            f"JAX has no {place.backend!r} backend, only {present}. "
            "Install its plugin, and check that JAX_PLATFORMS does not leave it out."
        )
    return f"{place} is not available: {reason}"
