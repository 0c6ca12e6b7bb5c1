"""The standard library's locks, threads, futures and blocks, made safe from Ctrl-C.

Python raises KeyboardInterrupt only on the main thread, and only as a function begins, as a loop
goes round or as a call into C returns. So a run of assignments, with at most one call into C at its
end, happens whole or not at all. All shared state follows one rule:

    A fact changes in one such step. All else follows from the facts, and is worked out again if an
    interrupt has cut a change short.

`Repairable` does that for state under a lock, `Block` for what a `with` must undo, and `Monitor`
for a lost wake-up.
"""
