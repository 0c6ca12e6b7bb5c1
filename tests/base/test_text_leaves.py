"""Text in a tree is no array, though NumPy's strings have DLPack's methods from NumPy 2.6 on."""

import numpy as np
import pytest

import jplace
from jplace import PlaceError
from jplace.testing import assert_on


class Name(np.str_):
    pass


@pytest.fixture(params=[str, np.str_, np.bytes_, Name], ids=lambda cls: cls.__name__)
def tree(request):
    return {"x": np.arange(3, dtype=np.float32), "name": request.param("cat")}


def prefetched(tree, place):
    (batch,) = jplace.prefetch([tree], place)
    return batch


def stored(tree, place):
    with jplace.OffloadStore(place, "1MiB") as store:
        store["layer"] = tree
        return store["layer"]


def computed(tree, place):
    with jplace.create_engine() as engine:
        return engine.wait_for_var(engine.compute(lambda tree: tree, tree, place=place))


CALLS = {
    "put": jplace.put,
    "copy": jplace.copy,
    "copy_async": lambda tree, place: jplace.copy_async(tree, place).result(),
    "to_numpy": lambda tree, _: jplace.to_numpy(tree),
    "prefetch": prefetched,
    "store": stored,
    "compute": computed,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_text_passes_through(call, tree, gpu):
    result = call(tree, gpu)
    assert result["name"] is tree["name"]
    np.testing.assert_array_equal(result["x"], tree["x"])


def test_an_offloaded_function_reads_text(tree, gpu):
    with jplace.offload(lambda tree: tree["x"] * len(tree["name"]), gpu) as offloaded:
        np.testing.assert_array_equal(offloaded(tree), [0, 3, 6])


def test_text_has_no_place(tree, gpu):
    tree["x"] = jplace.put(tree["x"], gpu)
    assert jplace.place_of(tree) == gpu
    assert_on(tree, gpu)
    with pytest.raises(PlaceError, match="holds no arrays"):
        jplace.place_of(tree["name"])
