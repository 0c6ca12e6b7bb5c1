"""Plants one-line faults in a copy of the checkout, one at a time, and says which the tests catch.

Run it before and after making the suite cheaper. Other arguments go to pytest.

    python -m tools.faults
    python -m tools.faults --only=wrapped-integer -m ""
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Fault(NamedTuple):
    file: str  # Below jplace/.
    right: str
    wrong: str
    tests: str  # Below tests/: those that should catch it.


FAULTS = {
    "wrapped-integer": Fault(
        "_transfer/leaves.py", "low < bounds[0] or high > bounds[1]", "high > bounds[1]", "transfer"
    ),
    "shared-buffer": Fault(
        "_transfer/routes/uploads.py", "send(sources, True)", "send(sources, False)", "transfer"
    ),
    "donated-result": Fault(
        "_transfer/donation.py", " if kept.isdisjoint(arrays.addresses(array))", "", "transfer"
    ),
    "partial-copy": Fault(
        "_transfer/parallel.py", "(target, count), np", "(target[::-1], count), np", "transfer"
    ),
    "room-in-flight": Fault(
        "_memory/refusals.py", "flying = sum(in_flight(account))", "flying = 0", "memory"
    ),
    "kept-reservation": Fault(
        "_memory/reservations.py", "_open.pop(key, None)", "pass", "memory base/test_interrupts.py"
    ),
    "store-budget": Fault(
        "_weights/residency.py",
        "self.used + sum(entry.nbytes for entry in missing) - self.budget",
        "self.used - self.budget",
        "weights",
    ),
    "eviction-order": Fault(
        "_weights/order.py", "if history.last_use < previous_use:", "if True:", "weights"
    ),
    "no-repair": Fault(
        "_base/lifetime/monitor.py",
        "self._needs_repair = True",
        "pass",
        "base/test_interrupts.py",
    ),
    "open-block": Fault(
        "_base/lifetime/blocks.py", "if token is not None:", "if False:", "base/test_interrupts.py"
    ),
    "repeated-write": Fault(
        "_executors/engine/scheduler.py",
        "if var._written_by != op.order:",
        "if True:",
        "base/test_interrupts.py",
    ),
    "read-past-write": Fault(
        "_executors/engine/scheduler.py",
        "if var._users < 0 or var._queue:",
        "if var._users < 0:",
        "executors/engine",
    ),
    "lost-failure": Fault(
        "_executors/engine/operation.py",
        "for var in (*self.reads, *self.writes) if",
        "for var in self.reads if",
        "executors/engine",
    ),
    "prefetch-depth": Fault(
        "_executors/loading.py",
        "number >= self.taken + self._size",
        "number > self.taken + self._size",
        "executors/test_prefetch.py",
    ),
    "percent": Fault(
        "_settings/table.py",
        '(100 if text.endswith("%")',
        '(1000 if text.endswith("%")',
        "settings",
    ),
    "batch-size": Fault(
        "_diagnose/programs/batch_size.py",
        "high - low > 1:",
        "high - low > 2:",
        "diagnose/test_batch_size.py",
    ),
    "partial-sums": Fault(
        "_offload/rules/products.py", "jnp.add(total, *", "jnp.add(0, *", "offload"
    ),
    "unmasked-halos": Fault("_offload/rules/windows.py", "max(padding) > 0", "False", "offload"),
    "even-trips": Fault(
        "_offload/passes/fusion/wrap.py", "trips == 1 or is_even", "True", "offload"
    ),
    "late-reads": Fault(
        "_offload/passes/fusion/sweep.py",
        "if needs := self._endangered(node):",
        "if needs := []:",
        "offload",
    ),
    "narrow-sums": Fault(
        "_offload/rules/index.py", "dtype.itemsize < 4", "dtype.itemsize < 2", "offload"
    ),
    "unfixed-constants": Fault(
        "_offload/front/constants.py",
        "not array.nbytes or is_immutable(array)",
        "True",
        "offload/test_random_python.py",
    ),
    "stale-options": Fault(
        "_offload/cache.py",
        "call.key, jit.trace_key()",
        "call.key",
        "offload/test_random_python.py",
    ),
    "past-the-room": Fault(
        "_offload/passes/placement/timeline.py",
        "each.max() + nbytes > self.room",
        "each.max() > self.room",
        "offload",
    ),
    "early-overwrite": Fault(
        "_offload/passes/placement/copies.py",
        "if donor in program.reusable:",
        "if False:",
        "offload",
    ),
    "uncounted-temporaries": Fault(
        "_offload/passes/compiler.py",
        "rounded(temporaries - self.workspace_bytes) + unshared",
        "0",
        "offload",
    ),
    "shared-literals": Fault(
        "_offload/passes/compiler.py", "if None in shared:", "if False:", "offload"
    ),
    "needless-refusal": Fault(
        "_offload/passes/search.py",
        "tile=first.tile / 3, kept=first.room / 4, tiles_placed=True",
        "",
        "offload",
    ),
    "leased-shared-copy": Fault(
        "_weights/residency.py",
        "not (copy.is_shared or copy.is_lost())",
        "not copy.is_lost()",
        "offload/composing/test_cache.py",
    ),
    "crowded-device": Fault(
        "_weights/cache.py", "list(self._claims.values())", "[]", "offload/composing/test_cache.py"
    ),
    "cold-experts": Fault(
        "_weights/chosen.py", "self.missed += nbytes", "pass", "offload/composing/test_experts.py"
    ),
    "needless-traffic": Fault(
        "_offload/passes/placement/place.py", "timeline.bridge(len(steps))", "pass", "offload"
    ),
}


def first_failure(copy: Path, arguments: list[str]) -> str | None:
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", *arguments]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if (failed := re.search(r"^(?:FAILED|ERROR) (\S+::\w+)", done.stdout, re.M)) is not None:
        return failed[1]
    if done.returncode:
        sys.exit(f"pytest did not get to run the tests:\n{done.stdout}{done.stderr}")
    return None


def catching_test(copy: Path, fault: Fault, options: list[str]) -> str | None:
    """A test that fails with the fault planted, and passes without it."""
    path = copy / "jplace" / fault.file
    source = path.read_text()
    if source.count(fault.right) != 1:
        sys.exit(f"{fault.file} must have {fault.right!r} once. Update tools/faults.py.")
    path.write_text(source.replace(fault.right, fault.wrong))
    test = first_failure(copy, [*(f"tests/{each}" for each in fault.tests.split()), *options])
    path.write_text(source)
    if test is not None and first_failure(copy, [test]):
        sys.exit(f"{test} fails without a planted fault. Mend that first.")
    return test


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.faults", description=__doc__)
    parser.add_argument("--only", action="append", choices=FAULTS, help="may be repeated")
    options, for_pytest = parser.parse_known_args()
    names, caught = options.only or list(FAULTS), 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "checkout")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        for name in names:
            test = catching_test(copy, FAULTS[name], for_pytest)
            print(f"{name}: {test or 'NOT CAUGHT'}", flush=True)
            caught += test is not None
    print(f"The tests caught {caught} of {len(names)} faults.")
    return int(caught < len(names))


if __name__ == "__main__":
    sys.exit(main())
