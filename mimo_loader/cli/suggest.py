"""`plan --gpus`: estimates how idle and how full each layout's GPUs would be, and suggests the best."""

import argparse
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..config import LoaderConfig, WorkerConfig
from ..config.derived import micro_batches
from ..device import tensors_in
from ..errors import ConfigError
from ..layout import IMAGES, LANGUAGE, Layout, encoders
from ..loader.iteration import MimoLoader
from ..models.model_config import model_class, towers_of
from ..plan.packs import fill_packs
from ..plan.timing import Pipeline
from ..plan.workload import Work
from .console import table, warnings_only
from .flags import Settings, names_no_data, read_settings, with_demo_parts

TP_LOSS = 0.05  # of a rank's time, for each doubling of TP
_TP, _PP = (1, 2, 4, 8), (1, 2, 4, 8, 16)
_ACTIVATION_BYTES = 34  # for each position, layer and unit of width (Korthikanti et al., 2022)
_DRAWN_SLOTS = 8192
_MOST_MICRO_BATCHES = 256  # of a step, that are simulated
_NEAR = 4  # ranks around an encoder's fair share that are tried where there are several
_SAMPLES, _DECODED = 256, 8
_SLOTS_PER_GPU = 8  # in a global batch, unless its size is given
_MOST_GPUS = 16_384
_SHOWN = {False: 5, True: 3}  # separate, and colocated
_SOUND_POSITIONS = 2  # for each token, as in Whisper's encoder with pooling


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


def estimate(layout: Layout, demands: Mapping[str, Demand], config: LoaderConfig) -> Estimate:
    """Simulates steps on drawn slots. The config gives the batch sizes, and what is frozen or sharded."""
    size, pipeline = config.micro_batch_size, Pipeline(config, layout, list(demands))
    count = min(micro_batches(config), _MOST_MICRO_BATCHES)
    steps = max(2, _DRAWN_SLOTS // (count * size))
    drawn = np.random.default_rng(0).integers(len(demands[LANGUAGE].flops), size=steps * count * size)

    def loads(costs: np.ndarray, dp: int, is_padded: bool) -> np.ndarray:
        work = Work(np.ones(len(drawn)), dp, costs[drawn]) if is_padded else Work(costs[drawn], dp)
        return work.loads(size).reshape(steps, count, dp).transpose(1, 2, 0)

    depth = layout.modules[LANGUAGE].pp + (not layout.colocated)
    times, useful, memory = [], [], []
    for name, demand in demands.items():
        module = layout.modules[name]
        flops = demand.flops / (module.tp * module.pp)
        times.append(loads(flops, module.dp, demand.is_padded) * (1 + TP_LOSS * math.log2(module.tp)))
        useful.append(loads(flops, module.dp, False))
        # bfloat16 weights, float32 gradients, and a distributed Adam. An early stage holds several micro-batches.
        weights = demand.size.weights * (6 + 12 / module.dp)
        held = depth if name in encoders(layout) else module.pp
        positions = loads(demand.positions, module.dp, demand.is_padded).max() * held
        activations = _ACTIVATION_BYTES * positions * demand.size.layers * demand.size.width
        memory.append((weights + activations) / (module.tp * module.pp) / 1e9)
    idle = 1 - pipeline.time_without_idling(useful).sum() / pipeline.step_time(times).sum()
    return Estimate(layout, size, float(idle), float(sum(memory) if layout.colocated else max(memory)))


@warnings_only()
def run(args: argparse.Namespace) -> None:
    if not (args.gpus and args.hf_model) or args.component:
        raise ConfigError(
            "To get layouts suggested, pass both --gpus N and --hf-model MODEL, and no --component. To look at one "
            "layout, give its --component flags, and the model as --processor-path."
        )
    if not 1 <= args.gpus <= _MOST_GPUS or not args.gpu_memory > 0:
        raise ConfigError(f"--gpus {args.gpus} must be from 1 to {_MOST_GPUS:,}, and --gpu-memory above 0.")
    args.component = [f"{LANGUAGE}=dp=1"]  # in the place of the config file's layout
    settings = read_settings(args)
    config = dataclasses.replace(settings.config, processor=settings.config.processor or args.hf_model)
    sizes = module_sizes(args.hf_model)
    demands, samples = _demands(with_demo_parts(config, settings.layout), sizes)
    global_batch = config.global_batch_size or _SLOTS_PER_GPU * args.gpus
    report = {
        "gpus": args.gpus,
        "gpu_memory": args.gpu_memory,
        "samples": samples,
        "global_batch_size": global_batch,
        "packing": config.packing,
        "modules": {
            name: {"weights": own.size.weights, "work": own.flops.sum() / sum(d.flops.sum() for d in demands.values())}
            for name, own in demands.items()
        },
        "encoder_work": {
            name: own.flops.sum() / demands[LANGUAGE].flops.sum() for name, own in demands.items() if name != LANGUAGE
        },
        "layouts": list(map(_described, _best(args, settings, demands, global_batch))),
    }
    data = "the drawn demo set" if names_no_data(config) else "your data"
    print(json.dumps(report, indent=1) if args.json else _as_text(report, data))


def _demands(config: LoaderConfig, sizes: dict[str, ModuleSize]) -> tuple[dict[str, Demand], int]:
    """For each module that the data gives work to; and how many samples were read."""
    plain: dict[str, Any] = {"packing": "none", "balance": False, "use_index": False, "verify_index": False}
    plain |= {"micro_batch_size": 1, "global_batch_size": None, "batch_format": "megatron", "device": "cpu"}
    sampled = dataclasses.replace(config, workers=WorkerConfig(num_workers=0), scalable_dp=True, **plain)
    job = Layout({name: {"dp": 1} for name in (LANGUAGE, *sizes)})
    with MimoLoader(sampled, job, 0) as loader:
        batches = [batch for batch in itertools.islice(loader, _SAMPLES) if batch.sample_ids]
    tokens = np.array([batch.num_tokens for batch in batches], float)
    media = {name: np.zeros(len(batches)) for name in sizes if name != LANGUAGE}
    for number, batch in enumerate(batches):
        for modality, (count,) in batch.media_tokens.items():
            media[modality if modality in media else IMAGES][number] += count
    positions = {
        name: own * (_patches_per_token(sampled, job, sizes[name]) if name == IMAGES else _SOUND_POSITIONS)
        for name, own in media.items()
        if own.any()
    }
    if not positions:
        raise ConfigError(f"None of the {len(batches)} samples read has media, so there is no encoder to lay out.")
    flops = {name: 2.0 * sizes[name].active * own for name, own in positions.items()}
    language, positions[LANGUAGE] = sizes[LANGUAGE], tokens
    flops[LANGUAGE] = 2 * tokens * (language.active + language.layers * language.width * tokens)

    slots = [[number] for number in range(len(batches))]
    if config.packing == "full":
        slots = fill_packs(tokens.astype(int).tolist(), config.seq_length)

    def demand(name: str) -> Demand:
        by_slot = (np.array([own[name][slot].sum() for slot in slots]) for own in (positions, flops))
        return Demand(sizes[name], next(by_slot), next(by_slot), name == LANGUAGE and config.packing == "none")

    return {name: demand(name) for name in positions}, len(batches)


def _patches_per_token(config: LoaderConfig, job: Layout, size: ModuleSize) -> float:
    """From a few decoded samples, since each family names its merging otherwise."""
    with MimoLoader(config, job, list(job.modules).index(IMAGES)) as loader:
        batches = list(itertools.islice((batch for batch in loader if batch["modality_inputs"]), _DECODED))
    values = sum(max(tensor.numel() for tensor in tensors_in(batch["modality_inputs"])) for batch in batches)
    tokens = sum(sum(own) for batch in batches for name, own in batch.media_tokens.items() if name != "audio")
    return values / size.patch_values / tokens


def _best(
    args: argparse.Namespace, settings: Settings, demands: dict[str, Demand], global_batch: int
) -> list[Estimate]:
    config, found = settings.config, []
    # The grid must divide the sizes that the user has fixed.
    micro_batch_size = config.micro_batch_size if "micro_batch_size" in settings.given else None
    fixed = micro_batch_size or config.global_batch_size
    for layout in candidates(args.gpus, demands, fixed or global_batch):
        if not fixed or fixed % layout.grid_size == 0:
            size = micro_batch_size or layout.grid_size
            sized = dataclasses.replace(
                config, micro_batch_size=size, global_batch_size=max(1, global_batch // size) * size
            )
            found.append(estimate(layout, demands, sized))
    if not found:
        raise ConfigError(
            f"No layout on {args.gpus} GPUs has a grid that divides the batch size of {fixed}; choose a size with "
            "more divisors, or leave it out."
        )
    fitting = sorted((own for own in found if own.gigabytes <= args.gpu_memory), key=lambda own: own.idle)
    if not fitting:
        raise ConfigError(
            f"No layout on {args.gpus} GPUs of {args.gpu_memory:g} GB is estimated to fit; the smallest needs "
            f"{min(own.gigabytes for own in found):,.0f} GB. Use more GPUs or a lower --seq-length. If you recompute "
            "activations or freeze weights, raise --gpu-memory."
        )
    kinds = ([own for own in fitting if own.layout.colocated == kind][:count] for kind, count in _SHOWN.items())
    return sorted(itertools.chain(*kinds), key=lambda own: own.idle)


def _described(own: Estimate) -> dict[str, Any]:
    components = []
    for name, module in own.layout.modules.items():
        sizes = [f"{key}={size}" for key in ("tp", "pp", "dp") if (size := getattr(module, key)) > 1 or key == "dp"]
        components.append(f"{name}={','.join(sizes)}" + (",rank_offset=0" if own.layout.colocated else ""))
    facts = {"colocated": own.layout.colocated, "grid_size": own.layout.grid_size}
    numbers = {"micro_batch_size": own.micro_batch_size, "idle": own.idle, "gigabytes": own.gigabytes}
    return {"components": components, **facts, **numbers}


def _as_text(report: dict[str, Any], data: str) -> str:
    def row(own: dict[str, Any]) -> list[Any]:
        kind, modules = "colocated" if own["colocated"] else "separate", " ".join(own["components"])
        sizes = own["grid_size"], own["micro_batch_size"], f"{own['idle']:.0%}", f"{own['gigabytes']:.0f}"
        return [kind, modules.replace(",rank_offset=0", ""), *sizes]

    def flags(own: dict[str, Any]) -> str:
        components = " ".join(f"--component {text}" for text in own["components"])
        micro = own["micro_batch_size"]
        whole = max(1, report["global_batch_size"] // micro) * micro
        sizes = f"--micro-batch-size {micro} --global-batch-size {whole} --packing {report['packing']}"
        work = ",".join(f"{name}={ratio:.3g}" for name, ratio in report["encoder_work"].items())
        return f"{sizes} {components} --balance --encoder-work {work}"

    layouts = report["layouts"]
    shares = (f"{name} {own['weights'] / 1e6:,.0f}M, {own['work']:.0%}" for name, own in report["modules"].items())
    parts = [
        f"Weights, and share of the work: {'; '.join(shares)}.",
        table(["ranks", "modules", "grid", "micro-batch", "idle", "GB a GPU"], map(row, layouts)),
        f"These are estimates, and nothing was timed. They come from the model's config and {report['samples']} "
        f"samples of {data},\nfor a global batch of about {report['global_batch_size']} with packing="
        f"{report['packing']!r} and no balancing. Idle time is waiting for other ranks,\npadding, filling the pipeline "
        f"and {TP_LOSS:.0%} for each doubling of TP. Memory is for bfloat16 and a distributed Adam, with\nall weights "
        f"learning and nothing recomputed; layouts above {report['gpu_memory']:g} GB are left out.",
    ]
    separate = next((own for own in layouts if not own["colocated"]), None)
    if layouts[0]["colocated"] and separate:
        parts.append(f"For Megatron-Bridge's loop, which cannot colocate:\n{flags(separate)}")
    return "\n\n".join([*parts, f"The best:\n{flags(layouts[0])}"])
