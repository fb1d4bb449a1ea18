"""Code that runs in child processes. Each file has `run(emit, **arguments)`.

`emit(key=value)` records JSON facts, and they survive a crash. `emit(step="...")` names what comes
next, for the report of a crash or a hang. Probes import each other by relative name, so as not to
load commcheck and NumPy.
"""
