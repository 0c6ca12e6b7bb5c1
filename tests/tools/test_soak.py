"""All parts at once, with failures and interrupts, for a few seconds."""

import pytest

from tests.processes import UNTRACED, run


@pytest.mark.slow
def test_a_short_soak():
    done = run("-m", "tools.soak", "--seconds=8", **UNTRACED)
    assert "No wrong value, hang or leak" in done.stdout
