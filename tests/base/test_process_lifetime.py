"""Ctrl-C, exit and fork, each in a process of its own. E6 is a port of MXNet's test."""

import textwrap
import threading

import pytest

import jplace
from tests.processes import UNTRACED, run, script
from tests.support import KINDS, ROOT, Gate, floats, library, slow_after

INTERRUPT = """
        import signal
        def interrupted(wait):
            main = threading.main_thread().ident
            threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
            pytest.raises(KeyboardInterrupt, wait)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gate = threading.Event()
"""


@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_interrupts_an_engines_waits(kind):
    script(
        INTERRUPT
        + f"""
        engine, callbacks = jplace.create_engine("{kind}", max_pending=2), []
        var = engine.new_variable(1)
        engine.push_async(callbacks.append, writes=[var])
        interrupted(lambda: engine.wait_for_var(var))
        interrupted(engine.wait_for_all)
        interrupted(lambda: [engine.push(gate.wait) for _ in range(2)])
        gate.set(), callbacks[0]()
        assert engine.wait_for_var(var) == 1
        engine.push_async(callbacks.append)
        interrupted(engine.close)
        pytest.raises(jplace.EngineError, engine.push, print)
        """
    )


def test_ctrl_c_interrupts_contexts_prefetch_and_the_store():
    script(
        INTERRUPT
        + """
        pool = jplace.DeviceContextPool.instance()
        store = jplace.OffloadStore("cpu", 16)
        store.update(a=np.ones(4), b=np.ones(4))
        leased = threading.Event()
        def lease():
            with store.resident("a"):
                leased.set(), gate.wait()
        future = pool.get("cpu").submit(lease)
        leased.wait()
        items = jplace.prefetch(iter(gate.wait, True))
        for wait in (future.result, pool.wait, items.__next__, store.resident("b").__enter__):
            interrupted(wait)
        gate.set()
        with store.resident("b"):
            assert store.stats().resident_bytes == 16
        """
    )


WORK = """
        import itertools, concurrent.futures
        work = jax.jit(lambda x: jax.numpy.tanh(x @ x))
        x = np.ones((300, 300), np.float32)
        engine = jplace.create_engine("{kind}")
        context = jplace.DeviceContextPool.instance().get("cpu")
        var = engine.new_variable(x)
        batches = jplace.prefetch(map(work, itertools.repeat(x)))
        tracker = jplace.track_memory()
        tracker.__enter__()
        (gated := context.new_stream()).wait_for(concurrent.futures.Future())
"""


@pytest.mark.parametrize("kind", slow_after(1, KINDS[::-1]))
def test_e6_a_normal_exit_finishes_queued_work(kind):
    done = script(
        WORK.format(kind=kind)
        + """
        for _ in range(50):
            engine.compute(work, var, out=var)
            context.submit(work, x)
        engine.push(lambda: os.write(1, b"engine "), reads=[var])
        context.submit(os.write, 1, b"context ")
        engine.push(lambda: 1 / 0, reads=[var])
        engine.push_async(lambda done: None, writes=[var])
        engine.push(lambda: os.write(1, b"never "), reads=[var])
        """,
        real=True,
    )
    assert sorted(done.stdout.split()) == ["context", "engine"]
    assert "nobody waited" in done.stderr and done.stderr.count("Traceback") == 1


def test_an_exit_on_an_error_drops_queued_work():
    done = script(
        WORK.format(kind="per_device")
        + """
        for _ in range(500):
            engine.compute(lambda x: [work(x) for _ in range(50)][0], var, out=var)
            context.submit(lambda: [work(x) for _ in range(50)][0])
        engine.push(lambda: print("engine"), reads=[var])
        context.submit(print, "context")
        raise KeyError
        """,
        code=1,
        real=True,
    )
    assert not done.stdout and done.stderr.rstrip().endswith("KeyError")


def test_a_forked_child_raises_and_names_spawn():
    script(
        """
        engine, pool = jplace.create_engine(), jplace.DeviceContextPool.instance()
        context, var, items = pool.get("cpu"), engine.new_variable(), jplace.prefetch(range(9))
        store = jplace.OffloadStore("cpu", 16)
        engine.push(int), context.submit(int).result()
        if os.fork() == 0:
            for use in (
                lambda: engine.push(int), lambda: engine.compute(int), lambda: engine.reset(var),
                lambda: engine.wait_for_var(var), engine.wait_for_all, engine.close,
                jplace.create_engine, lambda: context.submit(int), context.wait, context.shutdown,
                pool.get, pool.wait, pool.shutdown, lambda: jplace.copy_async(1), items.__next__,
                lambda: jplace.prefetch([]), lambda: store.update(a=1), store.close,
                jplace.synchronize,
            ):
                with pytest.raises(jplace.EngineError, match="spawn"):
                    use()
            os._exit(0)
        assert os.wait()[1] == 0
        assert engine.wait_for_var(engine.compute(int)) == context.submit(int).result() == 0
        """
    )


# Exits in less time than the real ones take.
HASTY = """
        import time
        jplace._executors.exiting._GRACE_S = 0.1
        x, began = np.ones((300, 300), np.float32), threading.Event()
        work = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, a: jax.numpy.tanh(a @ a), x))
        def busy(steps=1):
            began.set()
            work(x, steps).block_until_ready()
        def catches_everything():
            while True:
                try:
                    busy()
                except BaseException:
                    pass
        def start(job):
            began.clear()
            jplace.Stream("cpu").submit(job)
            began.wait()
        x = jplace.put(x, "cpu")
        busy()
"""


@pytest.mark.parametrize(
    ("ending", "code"), slow_after(1, [("raise KeyError", 1), ("sys.exit(3)", 3)])
)
def test_a_worker_inside_jax_does_not_change_the_exit(ending, code):
    done = script(
        HASTY
        + f"""
        def loader(job):
            yield 0
            try:
                job()
            finally:
                os.write(1, b"cleaned ")
        def stuck():
            began.set(), threading.Event().wait()
        kept = []
        for job in (stuck, lambda: busy(1500), lambda: [busy() for _ in iter(int, 1)]):
            began.clear()
            kept.append(jplace.prefetch(loader(job), "cpu"))
            began.wait()
        if {code} == 1:  # A normal exit would wait for these.
            start(catches_everything)
            engine = jplace.create_engine("pooled")
            engine.push(lambda: [busy() for _ in iter(int, 1)], place="cpu")
        store = jplace.OffloadStore("cpu", "1MiB")
        store.update(a=np.ones(4), b=np.ones(4))
        half_read = store.stream()
        work(x, 1), next(half_read)
        {ending}
        """,
        code=code,
        **UNTRACED,
    )
    assert done.stdout.split() == ["cleaned"] * 2
    assert done.stderr.count("Traceback") == (code == 1) and "ignored" not in done.stderr


def test_a_blocked_worker_does_not_stall_an_exit_under_a_debugger():
    script(
        HASTY
        + """
        start(lambda: [began.set(), threading.Event().wait()])
        sys.settrace(lambda *_: None)
        raise KeyError
        """,
        code=1,
        **UNTRACED,
    )


@pytest.mark.slow
def test_a_multiprocessing_worker_finishes_its_work_and_reports(tmp_path):
    (program := tmp_path / "program.py").write_text(
        textwrap.dedent(
            """
            import multiprocessing, os, threading, time, jplace

            def late(word):
                time.sleep(0.3)
                os.write(1, word.encode() + b" ")

            def after_main(context):
                threading.main_thread().join()
                context.submit(late, "thread")

            def work(method):
                global engine
                context, engine = jplace.DeviceContext("cpu"), jplace.create_engine("pooled")
                context.submit(late, method)
                engine.push(lambda: [late("engine"), 1 / 0], place="cpu")
                if method == "fork":
                    threading.Thread(target=after_main, args=(context,)).start()

            if __name__ == "__main__":
                for method in ("fork", "forkserver", "spawn"):
                    child = multiprocessing.get_context(method).Process(target=work, args=(method,))
                    child.start(), child.join()
                    assert child.exitcode == 0
            """
        )
    )
    done = run(program, real=True, JAX_PLATFORMS="cpu")
    assert sorted(done.stdout.split()) == [*["engine"] * 3, "fork", "forkserver", "spawn", "thread"]
    assert done.stderr.count("nobody waited") == 3


@pytest.mark.slow
def test_a_hung_engine_cannot_hang_the_test_run(tmp_path):
    (hung := tmp_path / "test_hung.py").write_text(
        textwrap.dedent(
            """
            import threading, jplace, pytest

            @pytest.fixture
            def engine():
                with jplace.create_engine("pooled") as engine:
                    yield engine

            def test_hung(engine):
                engine.push(threading.Event().wait)
                engine.wait_for_all()
            """
        )
    )
    options = "-c", ROOT / "pyproject.toml", "-p", "no:cacheprovider", "--numprocesses=1"
    options += "--timeout=2", "--override-ini=faulthandler_timeout=1"
    done = run("-m", "pytest", *options, hung, code=1, real=True, JAX_PLATFORMS="cpu")
    assert "crashed while running" in done.stdout and "in test_hung" in done.stderr


def test_a_test_runners_timeout_does_not_wait_for_the_engine():
    gate = Gate()
    with pytest.raises(pytest.fail.Exception), jplace.create_engine("pooled") as engine:
        engine.push(gate)
        gate.wait_until_entered()
        pytest.fail("Timeout")
    assert any(thread.name.startswith("jplace compute") for thread in threading.enumerate())
    gate.open()


def test_ctrl_c_while_jax_starts_loses_no_backend():
    script(
        """
        jplace.configure(virtual_gpus=1)
        begun = []
        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name == "_init_backend":
                begun.append(frame.f_code)
                if len(begun) == 2:
                    raise KeyboardInterrupt
        sys.setprofile(interrupt)
        pytest.raises(KeyboardInterrupt, jplace.places)
        assert [jplace.place_of(jplace.put(1, at)) for at in ("cpu", "gpu")] == [
            jplace.CPUPlace(), jplace.GPUPlace(0)
        ]
        """
    )


def test_jplaces_lazy_imports_are_out_of_reach_of_ctrl_c(tmp_path):
    """An interrupt inside one can leave Python's import lock held."""
    library("safetensors.numpy").save_file({"w": floats(4)}, tmp_path / "w")
    script(
        """
        on_main = {}
        class Finder:
            def find_spec(name, *_):
                on_main[name] = threading.get_ident() == threading.main_thread().ident
        sys.meta_path.insert(0, Finder)
        str(jplace.estimate_memory(abs, jplace.open_safetensors(sys.argv[1])["w"]))
        for name in ("rich.table", "google.protobuf.descriptor_pb2", "safetensors"):
            assert not on_main[name], name
        """,
        tmp_path / "w",
        real=True,
    )


def test_a_block_that_raises_says_what_it_waits_for(monkeypatch):
    gate, said = Gate(), []
    monkeypatch.setattr("jplace._executors.engine.engine._PATIENCE_S", 0)
    with monkeypatch.context() as patch:
        patch.setattr("builtins.print", lambda text, file: [said.append(text), gate.open()])
        with pytest.raises(KeyError), jplace.create_engine("pooled") as engine:
            engine.push(gate)
            gate.wait_until_entered()
            raise KeyError
    assert "waits for the operation on compute" in said[0]
