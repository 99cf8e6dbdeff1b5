"""A lock for module-level state, which a forked worker must not inherit in the locked state."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A plain one, since Ctrl-C could keep a wrapper's `__exit__` from releasing it."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
