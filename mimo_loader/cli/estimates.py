"""Estimates how idle and how full a layout's GPUs would be, from the model's sizes and some samples' tokens."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..layout import LANGUAGE, Layout, encoders
from ..models.model_parts import model_class, towers_of

TP_LOSS = 0.05  # of a rank's time, for each doubling of TP
_TP, _PP = (1, 2, 4, 8), (1, 2, 4, 8, 16)
_ACTIVATION_BYTES = 34  # for each position, layer and unit of width (Korthikanti et al., 2022)
_DRAWN_SLOTS = 8192
_NEAR = 4  # ranks around an encoder's fair share that are tried where there are several


class ModuleSize(NamedTuple):
    weights: int
    active: int  # that one position is multiplied by: without embeddings and idle experts
    layers: int
    width: int
    heads: int  # of keys and values, which TP must divide
    patch_values: int  # the numbers in one of an image's patches


class Demand(NamedTuple):
    """What each of the sampled slots asks of one module."""

    size: ModuleSize
    positions: np.ndarray
    flops: np.ndarray
    is_padded: bool


class Estimate(NamedTuple):
    layout: Layout
    micro_batch_size: int
    idle: float
    gigabytes: float  # on the fullest GPU


def module_sizes(name: str) -> dict[str, ModuleSize]:
    """From the model's config alone: the language model's, and each tower's under its modality, without connectors."""
    kind, config = model_class(name)
    with torch.device("meta"):
        model = kind(config)
    sizes = {modality: _size(tower, tower.config) for modality, tower in towers_of(model).items()}
    whole = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    return {**sizes, LANGUAGE: _size(whole, config.get_text_config())}


def _size(module: torch.nn.Module, config: Any) -> ModuleSize:
    def setting(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 1)

    experts, chosen = setting("num_local_experts", "num_experts", "n_routed_experts"), setting("num_experts_per_tok")
    active = sum(
        weight.numel() * chosen // experts if ".experts." in f".{path}." else weight.numel()
        for path, part in module.named_modules()
        if not isinstance(part, torch.nn.Embedding)
        for weight in part.parameters(recurse=False)
    )
    return ModuleSize(
        weights=sum(weight.numel() for weight in module.parameters()),
        active=active,
        layers=setting("num_hidden_layers", "depth", "encoder_layers"),
        width=setting("embed_dim", "hidden_size", "d_model"),
        heads=setting("num_key_value_heads", "num_attention_heads", "num_heads"),
        patch_values=3 * setting("patch_size") ** 2 * setting("temporal_patch_size"),
    )


def candidates(gpus: int, demands: Mapping[str, Demand], largest_grid: int) -> Iterator[Layout]:
    """Encoders get DP alone, since they are small."""
    language, work = demands[LANGUAGE].size, {name: own.flops.sum() for name, own in demands.items()}
    del work[LANGUAGE]
    for tp in (tp for tp in _TP if language.heads % tp == 0):
        if gpus % tp == 0 and gpus <= largest_grid:
            modules = {**{name: {"dp": gpus} for name in work}, LANGUAGE: {"tp": tp, "dp": gpus // tp}}
            yield Layout({name: {**sizes, "rank_offset": 0} for name, sizes in modules.items()})
        for pp in (pp for pp in _PP if pp <= language.layers):
            for dp in range(1, gpus // (tp * pp) + 1):
                for split in _splits(gpus - tp * pp * dp, work):
                    if math.lcm(dp, *split.values()) <= largest_grid:
                        modules = {name: {"dp": ranks} for name, ranks in split.items()}
                        yield Layout({**modules, LANGUAGE: {"tp": tp, "pp": pp, "dp": dp}})


def _splits(ranks: int, work: Mapping[str, float]) -> Iterator[dict[str, int]]:
    first, *others = work
    if not others:
        yield from [{first: ranks}] if ranks > 0 else []
        return
    fair = round(ranks * work[first] / sum(work.values()))
    for own in range(max(1, fair - _NEAR), min(ranks, fair + _NEAR + 1)):
        yield from ({first: own, **rest} for rest in _splits(ranks - own, {name: work[name] for name in others}))


def estimate(layout: Layout, demands: Mapping[str, Demand], micro_batch_size: int, global_batch: int) -> Estimate:
    """A module takes as long over a micro-batch as its heaviest rank."""
    count, known = max(4, _DRAWN_SLOTS // micro_batch_size), len(demands[LANGUAGE].flops)
    drawn = np.random.default_rng(0).integers(known, size=(count, micro_batch_size))
    depth = layout.modules[LANGUAGE].pp + (not layout.colocated)
    times, memory = [], []
    for name, demand in demands.items():
        module = layout.modules[name]
        heaviest = _heaviest(demand.flops[drawn], module.dp, demand.is_padded)
        times.append(heaviest / (module.tp * module.pp) * (1 + TP_LOSS * math.log2(module.tp)))
        # bfloat16 weights, float32 gradients, and a distributed Adam. An early stage holds several micro-batches.
        weights = demand.size.weights * (6 + 12 / module.dp)
        held = depth if name in encoders(layout) else module.pp
        positions = _heaviest(demand.positions[drawn], module.dp, demand.is_padded).max() * held
        activations = _ACTIVATION_BYTES * positions * demand.size.layers * demand.size.width
        memory.append((weights + activations) / (module.tp * module.pp) / 1e9)
    # Colocated modules take turns. Separate ones are a pipeline, which must fill and drain in each global batch.
    each = np.sum(times, 0).mean() if layout.colocated else np.max(times, 0).mean()
    micro_batches = max(1, global_batch // micro_batch_size)
    filling = sum(own.mean() * layout.modules[name].pp for name, own in zip(demands, times, strict=True)) - each
    step = micro_batches * each + max(0, filling)
    work = micro_batches * sum(demand.flops[drawn].sum() for demand in demands.values()) / count
    gigabytes = sum(memory) if layout.colocated else max(memory)
    return Estimate(layout, micro_batch_size, float(1 - work / (layout.world_size * step)), float(gigabytes))


def _heaviest(costs: np.ndarray, dp: int, is_padded: bool) -> np.ndarray:
    """The highest load on a rank, in each micro-batch."""
    shares = costs.reshape(len(costs), dp, -1)
    return (shares.max(axis=2) * shares.shape[2] if is_padded else shares.sum(axis=2)).max(axis=1)
