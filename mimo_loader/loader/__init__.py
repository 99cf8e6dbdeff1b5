"""What the trainer holds.

`iteration` has `MimoLoader`. It takes its schedule from `planning`, and has each `batch` finished on the device.
`claims` and `guard` check that the ranks agree, `stats` counts, and `saved_states` keeps states in a checkpoint.
"""

from .batch import Batch
from .iteration import MimoLoader

__all__ = ["Batch", "MimoLoader"]
