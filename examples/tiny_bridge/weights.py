"""Starting weights that no layout changes."""

import re
import zlib

import torch


def seed_by_name(model, scale, decoder=None):
    """Seed each weight by its name in the unsplit model. `decoder` is the `GPTModel` in it, if this rank has one."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            torch.nn.init.constant_(weight, float(name.endswith("weight")))
            continue
        first = decoder.decoder.layers[0].layer_number - 1 if decoder else 0
        name = re.sub(r"(?<=layers\.)\d+", lambda number, first=first: str(first + int(number[0])), name)
        tp = decoder.pg_collection.tp if getattr(weight, "tensor_model_parallel", False) else None
        dim, parts, part = (weight.partition_dim, tp.size(), tp.rank()) if tp else (0, 1, 0)
        shape = [size * parts if number == dim else size for number, size in enumerate(weight.shape)]
        whole = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        weight.data.copy_(scale * whole.chunk(parts, dim)[part])
    return model
