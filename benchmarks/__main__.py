"""Runs the benchmarks, prints a table for each section, and writes one results file."""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks import tables
from benchmarks.sections import PUBLISHED, SECTIONS, Backend
from tools.cuda_standin import controls

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
METHOD_PAGE = ROOT / "docs" / "development" / "benchmarks.md"
README = ROOT / "README.md"
# Without preallocation, since the processes of one test share the card.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def python(
    *args: str, environment: Mapping[str, str] = SHARING, stderr: int | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", *args],
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        cwd=ROOT,
        env={**os.environ, "HF_HUB_OFFLINE": "1", **environment},
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"only these sections, of: {', '.join(SECTIONS)}")
    add("--all", action="store_true", help="also the sections on the stand-in driver")
    add("--tests", action="store_true", help="run the test suite first")
    add("--output", type=Path, default=Path("results.json"), help="default: %(default)s")
    purpose = parser.add_mutually_exclusive_group().add_argument
    purpose("--update-docs", action="store_true", help="refresh the rows that the docs publish")
    purpose("--quick", action="store_true", help="one round each: a check, not a measurement")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SECTIONS):
        parser.error(f"no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    return options


def describe_machine() -> str:
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text() if cpus.exists() else "")
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}"
    )


@functools.cache
def why_no_standin() -> str | None:
    """Builds it, if it can be built."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the stand-in needs Linux on x86-64"
    if shutil.which("g++") is None:
        return "the stand-in needs g++, which is not installed"
    done = python("tools.cuda_standin", "-c", "", stderr=subprocess.STDOUT)
    last_words = done.stdout.strip().rpartition("\n")[2]
    return f"the stand-in did not build: {last_words}" if done.returncode else None


def why_skipped(name: str, options: argparse.Namespace, gpu: str | None) -> str | None:
    section = SECTIONS[name]
    if name == "bus" and not (gpu or options.names):
        return "it is meant for a real GPU"
    if missing := [each for each in section.needs if not importlib.util.find_spec(each)]:
        return f"not installed: {', '.join(missing)}"
    if section.backend is not Backend.STANDIN or controls.ACTIVE:
        return None
    if gpu:
        return "the stand-in does not run beside NVIDIA's libraries"
    return why_no_standin() if options.all or options.names else "the stand-in runs with --all"


def measure(name: str, gpu: str | None, quick: bool) -> tuple[list[tables.Row], list[str], bool]:
    """A section's rows, what it left out, and whether it got to its end. In a new process."""
    section = SECTIONS[name]
    command = [f"benchmarks.{section.module}", "--json", *(["--quick"] if quick else [])]
    if section.backend is Backend.STANDIN:
        runner = [] if controls.ACTIVE else ["tools.cuda_standin", "-m"]
        done = python(*runner, *command, "--gpu", environment=dict(section.environment))
    else:
        done = python(*command, *(["--gpu"] if gpu else []))
    records = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    rows = [tables.Row(**each) for each in records if "skipped" not in each]
    return rows, [each["skipped"] for each in records if "skipped" in each], done.returncode == 0


def backend_of(name: str, gpu: str | None) -> str:
    backend = SECTIONS[name].backend
    if gpu and backend in (Backend.ANY_GPU, Backend.CPU_OR_GPU):
        return Backend.STANDIN.value if controls.ACTIVE else gpu
    return backend.value


def conditions(name: str, gpu: str | None, quick: bool) -> str:
    framework = SECTIONS[name].framework
    version = importlib.metadata.version(framework)
    return f"On {backend_of(name, gpu)}, {framework} {version}" + ", one round only" * quick


def update_docs(name: str, rows: Sequence[tables.Row], backend: str, table: str) -> None:
    """Refreshes a section's table, then all of its published rows or, with `LookupError`, none."""
    if SECTIONS[name].publishes_table:
        text = tables.with_table(METHOD_PAGE.read_text("utf-8"), name, table)
        METHOD_PAGE.write_text(text, "utf-8")
    lines = tables.published_lines(PUBLISHED.get(name, ()), rows, backend)
    for page in (PAGE, README):
        text = tables.refreshed(page.read_text("utf-8"), lines, must_have_all=page == PAGE)
        page.write_text(text, "utf-8")


def main() -> int:
    options = parse_options()
    info = json.loads(python("jplace", "info", "--json").stdout)
    gpus = [p for p in info["places"] if p["place"].startswith("gpu:") and not p["virtual"]]
    gpu = gpus[0]["device_kind"] if gpus else None
    print(f"Machine: {describe_machine()}\nDevice: {gpu or 'no GPU, so virtual ones'}", flush=True)
    results: dict[str, Any] = {
        "machine": {
            "description": describe_machine(),
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "real_gpus": 0 if controls.ACTIVE else len(gpus),
        },
        "info": info,
        "failed": [],
        "skipped": [],
        "missed": [],
        "tables": {},
    }

    def save() -> None:
        options.output.write_text(json.dumps(results, indent=2))  # A run may be cut short.

    save()
    if options.tests:
        done = python("pytest", "-m", "", "-q", "--tb=short")
        print(done.stdout, flush=True)
        results["tests"] = done.stdout.splitlines()
        results["failed"] += ["tests"] if done.returncode else []
        save()
    for name in options.names or SECTIONS:
        print(f"\n## {name}\n", flush=True)
        if reason := why_skipped(name, options, gpu):
            print(f"Skipped: {reason}.")
            results["skipped"].append(f"{name}: {reason}")
            save()
            continue
        began = time.monotonic()
        rows, left_out, succeeded = measure(name, gpu, options.quick)
        table = tables.table(conditions(name, gpu, options.quick), rows)
        results[name] = [vars(row) | {"met": row.met} for row in rows]
        results["tables"][name] = table
        results["failed"] += [] if succeeded else [name]
        results["skipped"] += [f"{name}: {each}" for each in left_out]
        results["missed"] += [
            f"{name}: {r.work}" + f", beside {r.peer}" * bool(r.peer) for r in rows if not r.met
        ]
        save()
        print(table, "", *(f"Skipped: {each}." for each in left_out), sep="\n")
        print(f"{'Took' if succeeded else 'FAILED after'} {time.monotonic() - began:.0f} s.")
        if not (options.update_docs and (name in PUBLISHED or SECTIONS[name].publishes_table)):
            continue
        if not succeeded or left_out:
            print("The docs are not updated, since the section did not run whole.")
            continue
        try:
            update_docs(name, rows, backend_of(name, gpu), table)
        except LookupError as error:
            print(f"The docs are not updated. {error}")
            results["failed"].append(f"{name}: updating the docs")
            save()
        else:
            print("Updated the docs. Check the machine and the JAX version that they name.")

    print(f"\nWrote {options.output}.")
    titles = {"missed": "Missed its target", "skipped": "Skipped", "failed": "Failed to run"}
    for key, title in titles.items():
        print(f"{title}:{'' if results[key] else ' nothing'}", *results[key], sep="\n  ")
    return 1 if results["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
