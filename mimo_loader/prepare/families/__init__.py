"""Tuned model families.

Each module has `candidates(processor)`: the `Family` classes to try for it, best first, or none. The
first that gives the processor's own output on the probe images is used.
"""
