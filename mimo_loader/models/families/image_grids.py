"""GLM-4V, and the other models whose images have Qwen-VL's positions."""

from typing import Any

import numpy as np

from ..bare_images import general_images
from ..family import AdapterFactory, Family, is_a

_PROCESSORS = (
    "Glm4vProcessor",
    "Glm46VProcessor",
    "PaddleOCRVLProcessor",
    "Ernie4_5_VLMoeProcessor",
    "CohereCompassProcessor",
    "Cosmos3EdgeProcessor",
)


def family_for(processor: Any) -> type[Family] | None:
    return ImageGrids if is_a(processor, *_PROCESSORS) else None


class ImageGrids(Family):
    """It offers no video, whose positions differ from model to model."""

    position_type = np.int64
    position_models = (
        "glm4v",
        "glm4v_moe",
        "glm46v",
        "glm_ocr",
        "paddleocr_vl",
        "ernie4_5_vl_moe",
        "cohere_compass",
        "cosmos3_edge",
    )

    def offers(self) -> dict[str, list[AdapterFactory]]:
        return {"images": [general_images]}
