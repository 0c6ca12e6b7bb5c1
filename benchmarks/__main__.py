"""Runs every benchmark, and with --tests the test suite too, and writes one results file."""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.pairs import Row
from tests.cuda_standin import controls

ROOT = Path(__file__).parent.parent
BENCHMARKS = (
    "transfers",
    "checkpoints",
    "engine",
    "streaming",
    "offload",
    "memory",
    "holders",
    "scale",
    "bus",
)


def python(*args: str) -> subprocess.CompletedProcess[str]:
    # Offline, and without preallocation: the processes of one test share the card.
    extra = {"HF_HUB_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-m", *args]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=os.environ | extra
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--tests", action="store_true", help="run the test suite first")
    parser.add_argument("--output", type=Path, default=Path("results.json"))
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")

    info = json.loads(python("jplace", "info", "--json").stdout)
    gpus = [p for p in info["places"] if p["place"].startswith("gpu:") and not p["virtual"]]
    print(f"Device: {gpus[0]['device_kind'] if gpus else 'no GPU, so virtual ones'}")
    results: dict[str, Any] = {
        "machine": {
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "real_gpus": 0 if controls.ACTIVE else len(gpus),
        },
        "info": info,
        "failed": [],
    }

    def record(name: str, result: object, succeeded: bool) -> None:
        results[name] = result
        results["failed"] += [] if succeeded else [name]
        options.output.write_text(json.dumps(results, indent=2))  # A run may be cut short.

    if options.tests:
        done = python("pytest", "-q", "--tb=short")
        print(done.stdout, flush=True)
        record("tests", done.stdout.splitlines(), done.returncode == 0)
    for name in options.names or BENCHMARKS:
        done = python(f"benchmarks.{name}", "--json", *(["--gpu"] if gpus else []))
        rows = [
            Row(**json.loads(line)) for line in done.stdout.splitlines() if line.startswith("{")
        ]
        print(f"\n{name}", *rows, sep="\n  ", flush=True)
        record(name, [vars(row) | {"met": row.met} for row in rows], done.returncode == 0)
    print(f"\nWrote {options.output}. Failed to run: {', '.join(results['failed']) or 'nothing'}.")
    return 1 if results["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
