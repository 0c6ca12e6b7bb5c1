"""Runs the tests on the stand-in driver, or Python with the arguments given.

python -m tests.cuda_standin
python -m tests.cuda_standin -m jplace info
"""

import sys

from tools.cuda_standin import controls
from tools.cuda_standin.__main__ import main

__all__ = ["controls"]  # For the scripts that this command runs.

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["-m", "pytest"]))
