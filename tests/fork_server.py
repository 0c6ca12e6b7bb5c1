"""Runs Python command lines in forks of one process that has imported JAX and started no backend.

It reads a JSON request from each line of stdin, and answers with the child's exit code. A child
leaves the loop and runs its program at the top level, so it ends as any interpreter does: it joins
its threads and runs its exit handlers, which a `multiprocessing` child would skip.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import types

# Not jplace, which reads its variables when it is imported.
PRELOADED = "jax", "jax.extend.core", "pytest", "psutil", "pynvml", "rich.console", "rich.table"


def serve():
    """Returns only in a child, with its request."""
    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C reaches the test run too.
        for line in sys.stdin:
            if (pid := os.fork()) == 0:
                return json.loads(line)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def become(request):
    streams = (os.devnull, os.O_RDONLY), *((path, os.O_WRONLY) for path in request["outputs"])
    for number, (path, mode) in enumerate(streams):
        os.dup2(opened := os.open(path, mode), number)
        os.close(opened)
    os.chdir(request["cwd"])
    os.environ.update(request["variables"])
    # As JAX's import would have. It is the one variable of JAX's that many tests set.
    sys.modules["jax"].config.update("jax_platforms", os.environ.get("JAX_PLATFORMS"))
    signal.alarm(request["timeout"])


def run(first, *rest):
    if first == "-m":
        sys.argv, sys.path[0] = list(rest), os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        program = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(program))
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # Spares each child's collections, and its exit, a walk through all of JAX.
    request = serve()
    become(request)
    run(*request["args"])
