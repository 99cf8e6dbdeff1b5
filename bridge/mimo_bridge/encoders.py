"""How the loader's batches address each encoder of a layout."""

from typing import NamedTuple

from mimo_loader import Layout, LoaderConfig
from mimo_loader.batch.routing import routes_of
from mimo_loader.models.processor import encoder_key, load_processor


class EncoderInput(NamedTuple):
    modalities: list[str]  # the first gives the other two
    placeholder: int
    key: str


def encoder_inputs(config: LoaderConfig, layout: Layout) -> dict[str, EncoderInput]:
    """For each module that takes media."""
    processor = load_processor(config)
    inputs: dict[str, EncoderInput] = {}
    for modality, module in routes_of(config, layout, processor).items():
        placeholder, key = processor.builder.placeholder_ids[modality], encoder_key(config, processor, modality)
        inputs.setdefault(module, EncoderInput([], placeholder, key)).modalities.append(modality)
    return inputs
