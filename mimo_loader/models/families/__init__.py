"""Model families.

Each module has `candidates(processor)`: the `Family` classes to try for it, best first, or none. The first that gives
the processor's own output is used. A module with `LAST_RESORT` is asked after the others.
"""
