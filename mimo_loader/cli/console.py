"""How commands speak: quietly, without tracebacks for a user's errors, and never in a dataset's voice."""

import argparse
import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

from ..config.secrets import hide_urls
from ..errors import MimoLoaderError

# Terminal control codes, and marks that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FOREIGN = r"(megatron|torch|torchvision|transformers|datasets|huggingface_hub|PIL|ray|triton)(\.|$)"


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It repeats the arguments that it does not know."""
        super().error(re.sub(r"(?i)((?:token|secret|password|key)=)\S+", r"\1***", hide_urls(message)))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


def quieten() -> None:
    """Show this package's messages, and no other library's."""
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", module=_FOREIGN)
    warnings.filterwarnings("ignore", ".* is experimental and still under active development")
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # it remarks on a missing GPU
    logger = logging.getLogger("mimo_loader")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)


@contextlib.contextmanager
def warnings_only() -> Iterator[None]:
    """Around loaders that a command makes only to ask them something. What they announce is not of the user's job."""
    logger = logging.getLogger("mimo_loader")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def guarded(command: Callable[[], int | None]) -> int:
    """Run a command, and give its exit status."""
    try:
        return command() or 0
    except MimoLoaderError as error:
        print(f"error: {printable(hide_urls(str(error)))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def span(numbers: Sequence[int]) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"
