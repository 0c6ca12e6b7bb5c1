"""The standard library's locks, threads, futures and blocks, made safe from Ctrl-C.

Python raises KeyboardInterrupt only on the main thread, and only at function entry, at a loop's
backward jump or on return from C. So a run of assignments, with at most one call into C at its
end, is atomic. All shared state follows one rule:

    Primary state changes in one such atomic step. All other state is derived from it, and is
    recomputed if an interrupt has cut a change short.

`Repairable` does that for state under a lock, `Block` for what a `with` must undo, and `Monitor`
for a lost wake-up.
"""
