"""A video that is stored as a folder of numbered images."""

import itertools
import os
import re

from ..errors import malformed
from ..storage.files import File
from .spelling import Spelling

_NUMBERED = re.compile(r"(.*?)(\d+(?:\.\d+)?)(\D*)")


def is_folder(file: File) -> bool:
    return not file.size and file.storage.call(file.url, "isdir") if file.remote else os.path.isdir(file.url)


def frames_in(folder: File, still: Spelling) -> list[File]:
    """In the order of their numbers, which must be evenly spaced, since one rate gives all their times."""
    listed = (path.rpartition("/")[2] for path in folder.storage.call(folder.url, "ls", detail=False))
    names = sorted(name for name in listed if name.lower().endswith(still.suffixes) and not name.startswith("."))
    if not names:
        raise malformed(f"the folder {folder.name} has no {still.name}; name a file, or a folder of frames")
    matches = [_NUMBERED.fullmatch(os.path.splitext(name)[0]) for name in names]
    frames = []
    for name, match in zip(names, matches, strict=True):
        if match is None or matches[0] is None or match.group(1, 3) != matches[0].group(1, 3):
            raise _unclear(folder, f"{name} is not numbered like the others" if len(names) > 1 else "it has no number")
        frames.append((float(match[2]), name))
    frames.sort()
    steps = [(after[0] - before[0], before[1], after[1]) for before, after in itertools.pairwise(frames)]
    if steps and max(steps)[0] >= 1.9 * min(steps)[0]:
        _, before, after = max(steps) if min(steps)[0] else min(steps)
        raise _unclear(folder, f"the step from {before} to {after} is unlike the others")
    return [File(f"{folder.url.rstrip('/')}/{name}", folder.storage) for _, name in frames]


def _unclear(folder: File, reason: str) -> Exception:
    return malformed(f"the frames in {folder.name} are no even series: {reason}; mend it, or list them in the row")
