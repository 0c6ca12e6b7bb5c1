"""Two real processes on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

from tests.processes import script

START = """
        rank, address = int(sys.argv[1]), sys.argv[2]
        def connect(count):
            jax.distributed.initialize(
                address, count, rank, coordinator_bind_address=address,
                cluster_detection_method="deactivate", initialization_timeout=120,
            )
"""

PROGRAM = """
        jplace.configure(cpu_devices=2)
        connect(2)
        assert jplace.places() == [jplace.CPUPlace(0), jplace.CPUPlace(1)]
        assert jplace.put(1.0, "cpu:1").device == jax.local_devices()[1]
        remote = jax.devices()[2 - 2 * rank]
        for target in (remote, jax.sharding.make_single_device_sharding(remote)):
            pytest.raises(jplace.PlaceError, jplace.put, np.ones(2), target)

        mesh = jax.sharding.Mesh(jax.devices(), "x")
        split, everywhere = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())
        def local(array):
            return np.concatenate([shard.data for shard in array.addressable_shards]).tolist()

        mine = list(range(4 * rank, 4 * rank + 4))
        for source in (np.arange(8), jplace.put(np.arange(8), "cpu")):
            whole = jplace.put(source, split)
            assert (whole.shape, local(whole), int(whole.sum())) == ((8,), mine, 28)
        assert local(jplace.copy(whole, split)) == mine
        for call in (jplace.to_numpy, jplace.put):
            with pytest.raises(jplace.TransferError, match="several processes"):
                call(whole)
        replicated = jplace.put(whole, everywhere)
        for call in (jplace.to_numpy, jplace.put):
            assert call(replicated).tolist() == list(range(8))
        keys = jplace.put(jax.random.split(jax.random.key(0), 4), split)
        assert (keys.shape, keys.sharding.spec[0]) == ((4,), "x")

        def loader():
            buffer = np.zeros(4, np.int64)
            for step in range(4):
                buffer[:] = np.array(mine) + step
                yield {"numpy": buffer, "jax": jplace.put(buffer, "cpu")}
        for step, batch in enumerate(list(jplace.prefetch(loader(), split))):
            for part in batch.values():
                assert (part.shape, int(part.sum())) == ((8,), 28 + 8 * step)

        with jax.set_mesh(mesh):
            item = {"rows": np.array(mine), "step": 7, "own": np.array([rank])}
            target = {"rows": jax.P("x"), "step": jax.P(), "own": "cpu:1"}
            (batch,) = jplace.prefetch([item], target)
            half = jplace.put(jplace.put(np.arange(8.0), jax.P("x")), None, dtype="bf16")
            pinned = jplace.put(half, jax.memory.Space.Host, donate=True)
        assert (local(batch["rows"]), batch["step"], batch["own"]) == (mine, 7, rank)
        assert (local(pinned), pinned.dtype.name, half.is_deleted()) == (mine, "bfloat16", True)

        kept = jplace.put(np.ones(1000 + rank, np.uint8), "cpu:1")
        with jplace.memory_limit("cpu:1", (5 << 30) + rank), jax.set_mesh(mesh):
            reports = jplace.gather_memory_reports(top=1)
        assert [r.process_index for r in reports] == [0, 1]
        assert [r.places[1].stats.limit_bytes for r in reports] == [5 << 30, (5 << 30) + 1]
        assert [r.holders[0].shape for r in reports] == [(1000,), (1001,)]
        jax.distributed.shutdown()
"""


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


# JAX gives gloo no address, so it would listen on whatever the host's name resolves to.
LOOPBACK = """
        import functools
        from jaxlib import _jax
        make = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
"""


def test_two_processes():
    address = free_address()
    with ThreadPoolExecutor(2) as pool:
        source = LOOPBACK + START + PROGRAM
        runs = [
            pool.submit(script, source, rank, address, real=True, JAX_PLATFORMS="cpu")
            for rank in (0, 1)
        ]
    assert [run.result().returncode for run in runs] == [0, 0]


def test_virtual_gpus_refuse_several_processes():
    script(
        START
        + """
        jplace.configure(virtual_gpus=1)
        connect(1)
        for call in (jplace.places, lambda: jplace.configure(virtual_gpus=2)):
            with pytest.raises(jplace.SettingsError, match="cpu_devices"):
                call()
        with pytest.raises(RuntimeError, match="cpu_devices"):
            jax.devices()
        """,
        0,
        free_address(),
    )
