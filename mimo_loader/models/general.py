"""The family of any multimodal processor that has no file in families/. It runs the processor's own code."""

from typing import Any

from .audio import ProcessorAudio
from .bare_images import general_images
from .family import Family, Way
from .video import ProcessorVideo


class General(Family):
    def offers(self) -> dict[str, list[Way]]:
        offers: dict[str, list[Way]] = {}
        if _takes(self.processor, "image_processor", "image_token"):
            offers["images"] = [general_images]
        if offers and _takes(self.processor, "video_processor", "video_token"):
            offers["video"] = [ProcessorVideo]
        if _takes(self.processor, "feature_extractor", "audio_token"):
            offers["audio"] = [ProcessorAudio]
        return offers


def takes_media(processor: Any) -> bool:
    return _takes(processor, "image_processor", "image_token") or _takes(processor, "feature_extractor", "audio_token")


def _takes(processor: Any, part: str, token: str) -> bool:
    return getattr(processor, part, None) is not None and bool(getattr(processor, token, None))
