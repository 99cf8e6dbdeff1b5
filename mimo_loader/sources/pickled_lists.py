"""Reads the pickled lists of images in Megatron-Bridge's ChatML shards, without `pickle`, so that no code can run."""

import pickletools
from typing import Any

from ..errors import EveryRankFault
from ..storage.limits import check_bytes
from ..storage.shard import Member

_MAX_ITEMS = 1 << 14
_MAX_OPCODES = 4 * _MAX_ITEMS


def unpickled(member: Member, depth: int) -> list[Any]:
    """A list of images if `depth` is 1, and a list of such lists if it is 2. Each image is a media cell."""
    check_bytes(member.size, member.name)
    try:
        top = _load(member.read())
        lists = top if depth == 2 and type(top) is list else [top]
        if not all(type(own) is list for own in lists) or sum(map(len, lists)) > _MAX_ITEMS:
            raise ValueError("it has another shape, or too many items")
        if not all(type(item) is bytes and item for own in lists for item in own):
            raise ValueError("it has other items")
    except (ValueError, LookupError, AttributeError, OverflowError) as error:
        raise EveryRankFault(
            "unreadable row",
            f"{member.name} must be a pickled list of {'lists of ' * (depth - 1)}up to {_MAX_ITEMS:,} encoded images "
            f"as bytes, in protocol 3 or later ({str(error)[:100]}); store each item as a plain file",
        ) from None
    check_bytes(sum(len(item) for own in lists for item in own), member.name)  # one item may stand many times
    cells = [[{"bytes": item, "path": f"{member.name}[{n}]"} for n, item in enumerate(own)] for own in lists]
    return cells[0] if depth == 1 else cells


def _load(data: bytes) -> Any:
    stack: list[Any] = []
    marks, memo = [], dict[Any, Any]()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name = opcode.name
        if count > _MAX_OPCODES:
            raise ValueError("it has too many items")
        if name in ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "EMPTY_LIST"):
            stack.append([] if name == "EMPTY_LIST" else argument)
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("APPEND", "APPENDS"):
            start = marks.pop() if name == "APPENDS" else len(stack) - 1
            stack[start - 1].extend(stack[start:])
            del stack[start:]
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it has the opcode {name}")
    (top,) = stack
    return top
