"""Timeouts for the process groups that Megatron makes."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from mimo_loader import LoaderConfig
from mimo_loader.common import patched
from mimo_loader.workers.pool import START_UP_SECONDS

GROUP_MAKERS = ("new_group", "new_subgroups_by_enumeration")
_STEP_SECONDS = 600  # NCCL's own allowance, which the ranks keep on top of the loader's


def group_timeout(config: LoaderConfig) -> datetime.timedelta:
    """Longer than the loader waits for a row, so that its error, which names the row, comes first."""
    return datetime.timedelta(seconds=config.workers.timeout + START_UP_SECONDS + _STEP_SECONDS)


@contextlib.contextmanager
def groups_with_timeout(timeout: datetime.timedelta) -> Iterator[None]:
    """Give `timeout` to the process groups that Megatron makes. They do not inherit the default group's."""

    def with_timeout(make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def call(*arguments: Any, **options: Any) -> Any:
            if len(arguments) < 2 and options.get("timeout") is None:  # it is the second parameter of both
                options["timeout"] = timeout
            return make(*arguments, **options)

        return call

    with contextlib.ExitStack() as stack:
        for name in GROUP_MAKERS:
            stack.enter_context(patched(dist, name, with_timeout(getattr(dist, name))))
        yield
