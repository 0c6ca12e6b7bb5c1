"""Containers that JAX does not know, or cannot flatten."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jplace
from jplace import TransferError
from jplace.testing import assert_no_leak, assert_on
from tests.support import TIMEOUT, Gate
from tests.ways_in import TRANSFERS, WAYS

Key = enum.Enum("Key", "IMAGE LABEL")
every_transfer = pytest.mark.parametrize("way", TRANSFERS.values(), ids=TRANSFERS)


@dataclasses.dataclass
class Batch:
    x: object
    name: str = "train"
    size: int = 3


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object

    def __post_init__(self):
        assert not isinstance(self.x, jax.Array), "the constructor ran again"


class Tagged(dict):
    def __init__(self, tag, x):
        super().__init__(x=x)
        self.tag = tag


class Namespace(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self)[key] = value


class ReadOnly(collections.abc.Mapping):
    def __init__(self, tag, **items):
        self.tag, self.__items = tag, items

    def __getitem__(self, key):
        return self.__items[key]

    def __iter__(self):
        return iter(self.__items)

    def __len__(self):
        return len(self.__items)


class Defaults(collections.defaultdict):
    pass


class Row(list):
    __slots__ = ("tag",)

    def __init__(self, tag, x):
        super().__init__([x])
        self.tag = tag


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def item(container):
    return container["x"]


def first(container):
    return container[0]


def field(container):
    return container.x


UNKNOWN = {
    "dataclass": (Batch, field),
    "frozen dataclass": (Frozen, field),
    "namespace": (lambda x: types.SimpleNamespace(x=x, tag=7), field),
    "dict subclass": (lambda x: Tagged(7, x), item),
    "dict as namespace": (lambda x: Namespace(x=x, tag=7), field),
    "items as attributes": (lambda x: Mirrored(x=x, tag=7), field),
    "defaultdict subclass": (lambda x: Defaults(list, x=x), item),
    "UserDict": (lambda x: collections.UserDict(x=x), item),
    "ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), item),
    "read-only mapping": (lambda x: ReadOnly(7, x=x), item),
    "mapping proxy": (lambda x: types.MappingProxyType({"x": x}), item),
    "list subclass": (lambda x: Row(7, x), first),
    "UserList": (lambda x: collections.UserList([x]), first),
    "deque": (lambda x: collections.deque([x], maxlen=7), first),
    "tuple subclass": (lambda x: Pair(x, "text"), first),
}
UNSORTABLE = {
    "Enum keys": (lambda x: {Key.LABEL: "text", Key.IMAGE: x}, lambda c: c[Key.IMAGE]),
    "mixed keys": (lambda x: {"name": "text", 0: x, None: None}, first),
    "defaultdict": (lambda x: collections.defaultdict(list, {"name": "text", 0: x}), first),
}
KNOWN = {"dict": (lambda x: {"x": x}, item), "list": (lambda x: [x, "text"], first)}
ALL = UNKNOWN | UNSORTABLE
OTHER_STATE = ("tag", "name", "size", "maxlen", "default_factory")


@every_transfer
@pytest.mark.parametrize(("wrap", "read"), ALL.values(), ids=ALL)
def test_arrays_move_and_the_container_keeps_the_rest(way, wrap, read, other):
    buffer = np.arange(4, dtype=np.float32)
    container = wrap(buffer)
    moved = way(container, other)
    buffer[:] = 9
    assert type(moved) is type(container) and read(container) is buffer
    assert (read(moved).devices(), read(moved).tolist()) == ({other.device}, [0, 1, 2, 3])
    for name in OTHER_STATE:
        assert getattr(moved, name, None) is getattr(container, name, None)
    if isinstance(container, collections.abc.Mapping):
        assert list(moved) == list(container)
        assert "x" not in container or moved["x"] is read(moved)
    assert (jplace.place_of(moved), jplace.place_of(container)) == (other, jplace.CPUPlace())
    assert type(read(jplace.to_numpy(moved))) is np.ndarray


@settings(max_examples=150)
@given(st.lists(st.sampled_from(list((ALL | KNOWN).values())), min_size=2, max_size=4))
def test_containers_nest(layers):
    tree = np.arange(3.0)
    for wrap, _ in layers:
        tree = wrap(tree)
    moved = jplace.put(tree, "cpu:1", dtype=jnp.bfloat16)
    for _, read in reversed(layers):
        assert type(moved) is type(tree)
        moved, tree = read(moved), read(tree)
    assert (jplace.place_of(moved), moved.dtype) == (jplace.CPUPlace(1), jnp.bfloat16)
    assert type(tree) is np.ndarray


@pytest.mark.parametrize(("wrap", "read"), ALL.values(), ids=ALL)
def test_a_loader_may_reuse_its_container_and_buffer(wrap, read, gpu):
    def loader():
        container = wrap(buffer := np.zeros(4, np.float32))
        for n in range(3):
            buffer[:] = n
            yield container

    assert [int(read(batch)[0]) for batch in list(jplace.prefetch(loader(), gpu))] == [0, 1, 2]


@pytest.mark.parametrize(("wrap", "read"), ALL.values(), ids=ALL)
def test_a_stored_container_does_not_keep_its_source_alive(wrap, read, gpu):
    with jplace.OffloadStore(gpu, "1KiB") as store:
        source = np.ones(4, np.float32)
        store["a"], alive = wrap(source), weakref.ref(source)
        del source
        gc.collect()
        assert alive() is None and np.asarray(read(store["a"])).all()


@pytest.mark.parametrize(("wrap", "read"), UNSORTABLE.values(), ids=UNSORTABLE)
def test_queued_work_has_its_own_copy_under_keys_that_do_not_sort(wrap, read, other):
    buffer, gate = np.ones(4, np.float32), Gate()
    with jplace.DeviceContext(other) as context, jplace.create_engine() as engine:
        context.submit(gate)
        engine.push(gate, writes=[turn := engine.new_variable(np.zeros(1))])
        future = context.submit(read, wrap(buffer))
        results = [
            engine.compute(lambda c, _: read(c), argument, turn, place=other)
            for argument in (
                wrap(buffer),
                engine.new_variable(wrap(buffer)),
                wrap(engine.new_variable(buffer)),
            )
        ]
        buffer[:] = 9
        gate.open()
        found = [future.result(TIMEOUT), *map(engine.wait_for_var, results)]
    assert_on(found, other)
    assert [x.tolist() for x in found] == [[1] * 4] * 4


@pytest.mark.parametrize("way", ["submit", "engine"])
@pytest.mark.parametrize(("wrap", "read"), UNKNOWN.values(), ids=UNKNOWN)
def test_a_job_gets_an_unknown_object_as_it_is(way, wrap, read, gpu):
    container = wrap(buffer := np.ones(2))
    found = WAYS[way]([container, np.ones(2)], gpu)
    assert found[0] is container and read(container) is buffer
    assert_on(found[1], gpu)


def test_what_holds_no_array_passes_through(gpu):
    config, tokens = Batch([1, 2.5]), collections.UserDict(ids=[[1, 2]])
    config.name = config  # Nor does it matter that it holds itself.
    moved = jplace.put(
        {"config": config, "tokens": tokens, "class": Batch, "n": {0: 1, "a": 2}}, gpu
    )
    assert moved["config"] is config and moved["tokens"] is tokens and moved["class"] is Batch
    assert_on(moved["n"], gpu)


def test_text_beside_the_arrays_is_copied_on_the_host(gpu):
    names = np.array(["a.png", "b.png"])
    moved = jplace.put(Batch(np.ones(2), names), gpu)
    names[:] = ""
    assert moved.name.tolist() == ["a.png", "b.png"]
    assert_on(moved, gpu)


def test_the_container_is_that_of_the_call(gpu):
    batch, gate = Batch(np.ones(2)), Gate()
    with jplace.Stream(gpu) as stream:
        stream.submit(gate)
        future = jplace.copy_async(batch, gpu, stream=stream)
        batch.name, batch.x = "later", None
        gate.open()
    assert (future.result().name, future.result().x.tolist()) == ("train", [1, 1])


@every_transfer
def test_what_cannot_be_rebuilt_is_refused(way, gpu, tmp_path):
    @dataclasses.dataclass
    class Failure(Exception):
        x: object

    class Lazy(ReadOnly):
        def __getitem__(self, key):
            return np.ones(2)

    np.savez(tmp_path / "w.npz", w=np.ones(2))
    looped = Batch(np.ones(2))
    looped.name = [looped]
    with np.load(tmp_path / "w.npz") as lazy:
        for bad, text in (
            (lazy, r"tree\['b'\] is a NpzFile.*Pass dict\(it\)"),
            (Lazy(7, x="x.npy"), "its arrays are not among its own items"),
            (Failure(np.ones(2)), r"tree\['b'\] is a Failure, which cannot be rebuilt"),
            (looped, r"tree\['b'\].name\[0\] is a Batch.*holds itself"),
        ):
            with assert_no_leak(gpu), pytest.raises(TransferError, match=text):
                way({"a": np.ones(2), "b": bad}, gpu)
        assert way(dict(lazy), gpu)["w"].tolist() == [1, 1]


def test_a_bad_leaf_inside_is_named():
    tree = [Batch(collections.UserDict(ids={Key.IMAGE: 0, Key.LABEL: np.array([2**40])}))]
    with pytest.raises(TransferError, match=r"tree\[0\].x\['ids'\]\[<Key.LABEL: 2>\] holds"):
        jplace.put(tree)
    with pytest.raises(AssertionError, match=r"tree.x is on cpu"):
        assert_on(Batch(np.ones(2)), "gpu:0")


def test_an_array_that_must_stay_behind_is_not_silent(gpu):
    class Plain:
        def __init__(self, pixels):
            self.pixels = pixels

    with pytest.warns(RuntimeWarning, match=r"tree\[0\] is a Plain.*\.pixels") as caught:
        assert type(jplace.put([Plain(np.ones(2))] * 2, gpu)[0].pixels) is np.ndarray
    assert [each.filename for each in caught] == [__file__]
    x = np.ones(2)
    for hidden in (Plain([x]), Plain({"a": Batch(x)}), Plain(Plain(x)), functools.partial(abs, x)):
        with pytest.warns(RuntimeWarning, match="neither moved nor copied"):
            assert jplace.put(hidden, gpu) is hidden
    jplace.put([Plain(["text", 3]), functools.partial(abs, 3), jax.nn.relu, np], gpu)
    with pytest.warns(RuntimeWarning, match="mutable reference"):
        jplace.to_numpy(jax.new_ref(jnp.ones(2)))


def test_targets_match_containers_by_their_keys(gpu):
    batch = Batch(collections.UserDict(a=np.ones(2), b=Row(7, np.ones(2))))
    inner = {"a": gpu, "b": ["cpu:1"]}
    for target in ({"x": inner}, Batch(inner), Batch(collections.UserDict(inner))):
        moved = next(jplace.prefetch([batch], target))
        assert_on([moved.x["a"], moved.x["b"][0]], [gpu, "cpu:1"])
        assert (moved.name, moved.size) == ("train", 3)
    keyed = {Key.IMAGE: np.ones(2), Key.LABEL: 3}
    moved = jplace.put(keyed, {Key.LABEL: "cpu:1", Key.IMAGE: gpu})
    assert_on(list(moved.values()), [gpu, "cpu:1"])
    with pytest.raises(jplace.PlaceError, match=r"nothing for tree.x\['b'\]\[0\]"):
        jplace.put(batch, {"x": {"a": gpu}})


def test_containers_under_a_transformation(gpu):
    def loss(x):
        batch = jplace.put(Batch(x), gpu)
        return (batch.x * batch.size).sum()

    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
        assert gradient(jnp.ones(2)).tolist() == [3, 3]


def test_a_copy_of_the_result_works(gpu):
    moved = copy.copy(jplace.put(Defaults(list, x=np.ones(2)), gpu))
    assert moved["new"] == [] and moved["x"].devices() == {gpu.device}
