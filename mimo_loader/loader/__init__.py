"""What the trainer holds.

`iteration` has `MimoLoader`. It gets its source from `opening`, and has each `batch` finished on the device.
`guard` checks that the ranks agree, `stats` counts, and `saved_states` keeps states in a checkpoint.
`internals` has what the project's own commands and trainers need of a loader.
"""

from .batch import Batch
from .iteration import MimoLoader

__all__ = ["Batch", "MimoLoader"]
