"""A family of your own, for a LLaVA that was trained with one position for each whole image.

python examples/own_family.py PROCESSOR train.jsonl
"""

import sys

import numpy as np

from mimo_loader import DatasetConfig, ImageFamily, Layout, LoaderConfig, MimoLoader


class OnePositionAnImage(ImageFamily):
    """Tokens and pixels are the processor's, so only the positions need code."""

    def positions(self, input_ids, sizes):
        is_image = input_ids == self.processor.tokenizer.convert_tokens_to_ids(self.processor.image_token)
        continues_an_image = is_image & np.concatenate([[False], is_image[:-1]])
        return np.cumsum(~continues_an_image) - 1


if __name__ == "__main__":
    processor, path = sys.argv[1:]
    config = LoaderConfig(
        dataset=DatasetConfig(path=path), processor=processor, family=OnePositionAnImage, micro_batch_size=2
    )
    with MimoLoader(config, Layout.parse(["images=dp=1", "language=dp=1"]), rank=1) as loader:
        batch = next(iter(loader))
    print(f"{batch['input_ids'].shape[1]} tokens take up {batch['position_ids'].max() + 1} positions")
