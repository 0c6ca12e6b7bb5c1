"""XLA's own peak while `offload` loops over an intermediate that is four times the budget.

python -m benchmarks loops-standin
python -m tools.cuda_standin -m benchmarks.offload.loops_standin kernel_product
"""

import multiprocessing
import sys

import jplace
from benchmarks.pairs import report_refusal, report_size
from tools.cuda_standin import controls
from tools.xla_peak import INTERMEDIATES, peak_share

SHARE = 0.25


def peak(name: str) -> None:
    work, budget = f"XLA's peak over `{name}`", int(SHARE * INTERMEDIATES[name]().nbytes)
    try:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # The peak cannot be reset.
            share = pool.apply(peak_share, (name, SHARE))
    except jplace.OutOfMemoryError as error:
        print(f"{work}: {error}", file=sys.stderr)
        report_refusal(work, "the budget", 1)
    else:
        report_size(work, round(share * budget), "the budget", budget, 1)


if __name__ == "__main__":
    if not controls.ACTIVE:
        sys.exit("This needs the stand-in: python -m benchmarks loops-standin")
    names = [name for name in sys.argv[1:] if not name.startswith("--")]
    if unknown := set(names) - set(INTERMEDIATES):
        sys.exit(f"No workload {min(unknown)!r}; choose from {', '.join(INTERMEDIATES)}.")
    for name in names or INTERMEDIATES:
        peak(name)
