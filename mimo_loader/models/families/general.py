"""Any multimodal processor, by asking the processor itself. Tuned families override what they can derive."""

from collections.abc import Callable
from typing import Any

from ..audio import GeneralAudio
from ..family import Family, MediaAdapter
from ..traced_images import TracedImages
from ..video import GeneralVideo

LAST_RESORT = True


def candidates(processor: Any) -> list[type[Family]]:
    if _takes(processor, "image_processor", "image_token"):
        return [General]
    return [GeneralAudioOnly] if _takes(processor, "feature_extractor", "audio_token") else []


def is_a(processor: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(processor).__mro__)


def _takes(processor: Any, part: str, token: str) -> bool:
    return getattr(processor, part, None) is not None and bool(getattr(processor, token, None))


class General(Family):
    tuned = False

    def first(self) -> tuple[str, MediaAdapter]:
        return "images", TracedImages(self.processor)

    def offers(self) -> list[tuple[str, Callable[[], MediaAdapter]]]:
        offers: list[tuple[str, Callable[[], MediaAdapter]]] = []
        if _takes(self.processor, "video_processor", "video_token"):
            offers.append(("video", lambda: GeneralVideo(self.processor)))
        if _takes(self.processor, "feature_extractor", "audio_token"):
            offers.append(("audio", lambda: GeneralAudio(self.processor, self.config)))
        return offers


class GeneralAudioOnly(Family):
    tuned = False

    def first(self) -> tuple[str, MediaAdapter]:
        return "audio", GeneralAudio(self.processor, self.config)
