"""What the pictures of memory share."""

from typing import TYPE_CHECKING

from jplace._base.sizes import GIB, KIB, MIB

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def new_axes(size: tuple[float, float] = (7, 3)) -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot() needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def unit_for(top: int) -> tuple[int, str]:
    return (GIB, "GiB") if top >= 4 * GIB else (MIB, "MiB") if top >= MIB else (KIB, "KiB")
