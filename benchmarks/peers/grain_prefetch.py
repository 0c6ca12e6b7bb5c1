"""Grain's threaded prefetcher, over a plain iterable so that it pays for no other stage."""

from collections.abc import Iterable, Iterator
from typing import Any

import grain
import jax


class _Items(grain.DatasetIterator):
    def __init__(self, items: Iterator[Any]) -> None:
        super().__init__()
        self._items = items

    def __next__(self) -> Any:
        return next(self._items)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError


class _Dataset(grain.IterDataset):
    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__()
        self._items = items

    def __iter__(self) -> _Items:
        return _Items(iter(self._items))


def on_device(items: Iterable[Any], sharding: jax.sharding.Sharding) -> Any:
    return grain.experimental.device_put(_Dataset(items), sharding)
