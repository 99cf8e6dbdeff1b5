"""Row schemas, named as their modules are.

Each module has `COLUMNS`, the sets of columns by any of which it is detected, `PRIORITY`, where the lowest
wins among those that match, and `messages(row)`, which takes what it needs from a `Row` and gives its turns
or a `Document`. It may also have:

- `OPTIONAL`, further columns that it reads;
- `UNLESS`, columns beside which it is not detected;
- `fits(row)`, to be detected only on some values;
- `is_certain(row)`, without which up to `PATIENCE` example rows are searched for a certain match first;
- `is_plausible(columns, kinds)`, which must hold for an uncertain match to stand.
"""

from typing import Any, NamedTuple

MEDIA = "a media column"  # stands in `COLUMNS` for any that holds media


class Document(NamedTuple):
    """Text, perhaps with media in it, that is learnt whole and is no chat."""

    parts: Any
