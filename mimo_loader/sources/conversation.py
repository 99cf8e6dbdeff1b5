"""The one form that every row is turned into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..media.files import MediaItem

Message = dict[str, Any]  # as chat templates take it: a role, and a list of typed parts as its content
DOCUMENT = "document"  # the role of the only message of a text that is no chat


@dataclass
class Conversation:
    messages: list[Message]
    media: list[MediaItem] = field(default_factory=list)  # one for each part that is no text, in their order
    tools: list[Any] | None = None
    weights: Sequence[float] | None = None  # of each answer's loss; None is 1 for all
    schema: str = ""  # which read it
    unread: Sequence[str] = ()  # the columns, keys and members of its row that went unused

    @property
    def is_document(self) -> bool:
        return self.messages[0]["role"] == DOCUMENT
