"""What a wait that timed out was waiting for."""

from jplace._executors.engine.operation import Operation
from jplace._executors.engine.variables import Var

_MOST_LINES = 12


def describe(pending: list[Operation]) -> str:
    """What is running, what is ready and what waits on what. `pending` is in push order."""
    running, others = [], []
    last_write: dict[Var, Operation] = {}
    last_use: dict[Var, Operation] = {}
    for op in pending:
        if op.started:
            doing = "is running" if op.fn is not None else "has not called on_complete"
            running.append(f"{op.name!r} {doing}")
        elif not op.blockers:
            others.append(f"{op.name!r} is ready, and waits for a worker")
        else:
            blocks = [(var, last_write[var]) for var in op.reads if var in last_write]
            blocks += [(var, last_use[var]) for var in op.writes if var in last_use]
            reasons = ", ".join(f"{other.name!r} (on {var.name})" for var, other in blocks[:3])
            others.append(f"{op.name!r} waits for {reasons}")
        last_write |= dict.fromkeys(op.writes, op)
        last_use |= dict.fromkeys((*op.reads, *op.writes), op)
    lines = running + others[:_MOST_LINES]
    if len(others) > _MOST_LINES:
        lines.append(f"and {len(others) - _MOST_LINES} more wait")
    return "\n".join([f"{len(pending)} operation(s) pending:", *(f"  {line}" for line in lines)])
