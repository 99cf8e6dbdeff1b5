"""Which rank runs which module, and which share of a micro-batch it holds.

The canonical grid has lcm(module DP sizes) groups. A micro-batch is that many equal windows, and a
rank owns consecutive ones. So every module's ranks, in DP order, join to the same micro-batch.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from .config.base import Config, setting
from .config.derived import nearest_multiples
from .errors import ConfigError

LANGUAGE = "language"
IMAGES = "images"
_MODALITIES = (IMAGES, "video", "audio")
_TRAVELS_WITH = {"video": IMAGES}  # where it has no module of its own
DIMENSIONS = ("tp", "cp", "dp", "pp")  # fastest first, as in Megatron-Bridge


class ModuleParallelism(Config):
    """One module's parallel sizes. `ep` and `etp` regroup the same ranks, so they change no share."""

    tp: int = setting(1, "the tensor-parallel size", ge=1)
    cp: int = setting(1, "the context-parallel size", ge=1)
    dp: int = setting(1, "the data-parallel size", ge=1)
    pp: int = setting(1, "the pipeline-parallel size", ge=1)
    ep: int = setting(1, "the expert-parallel size", ge=1)
    etp: int = setting(1, "the tensor-parallel size of the experts", ge=1)
    rank_offset: int | None = setting(None, "the module's first rank (after the module before it)", ge=0)

    @property
    def size(self) -> int:
        """How many ranks the module takes."""
        return self.tp * self.cp * self.dp * self.pp


@dataclass(frozen=True)
class Role:
    """One rank's place in one module."""

    rank: int
    module: str
    tp_rank: int
    cp_rank: int
    dp_rank: int
    pp_rank: int
    groups: range
    first_stage: bool
    last_stage: bool
    reads_text: bool
    reads_media: bool

    def fields(self, *, packed: bool = False, mtp: bool = False) -> tuple[str, ...]:
        """The arguments of `MimoModel.forward` that this rank needs."""
        language = self.module == LANGUAGE
        first, last = language and self.first_stage, language and self.last_stage
        wanted = {
            "input_ids": self.first_stage or (last and mtp),
            "position_ids": language,
            **dict.fromkeys(("labels", "loss_mask"), last),
            "modality_inputs": self.reads_media,
            **dict.fromkeys(("cu_seqlens", "cu_seqlens_padded", "max_seqlen"), language and packed),
            "modality_token_indices": first,
            "embedding_indices": first,  # a batch has it only if it uses an embedding twice
        }
        return tuple(name for name, needed in wanted.items() if needed)


class Layout:
    """The modules of a job: `language`, and any number of encoders. Ranks follow each other in the order given.

        Layout({"images": {"dp": 2}, "language": {"pp": 2, "dp": 3}})
        Layout.parse(["images=dp=2", "language=pp=2,dp=3"])
        Layout.parse(["images=dp=6,rank_offset=0", "language=tp=2,dp=3,rank_offset=0"])  # on the same six ranks

    `modules` has each one's sizes, `world_size` counts the ranks, and `grid_size` the canonical groups. Where
    `colocated` is true, every rank runs every module.
    """

    def __init__(self, modules: Mapping[str, ModuleParallelism | Mapping[str, int]]) -> None:
        if LANGUAGE not in modules:
            raise ConfigError(f"The modules are {list(modules)}; name the language model {LANGUAGE!r}.")
        self.modules: dict[str, ModuleParallelism] = {}
        self._ranks: dict[str, range] = {}
        self._dimensions = dict.fromkeys(modules, DIMENSIONS)
        self._places: dict[int, int] = {}  # of ranks that a device mesh has put elsewhere
        self._shards_weights = False
        following = 0
        for name, given in modules.items():
            module = _as_parallelism(name, given)
            offset = following if module.rank_offset is None else module.rank_offset
            following = offset + module.size
            self.modules[name] = dataclasses.replace(module, rank_offset=offset)
            self._ranks[name] = range(offset, following)
        self.colocated = len(modules) > 1 and all(ranks.start == 0 for ranks in self._ranks.values())
        if self.colocated:
            self._check_shared_ranks()
        else:
            self._check_separate_ranks()
        self.grid_size = math.lcm(*dp_sizes(self))
        self.world_size = max(ranks.stop for ranks in self._ranks.values())

    @classmethod
    def parse(cls, components: Iterable[str]) -> Self:
        """From Megatron-Bridge's `--component` strings, such as `language=tp=2,dp=3,rank_offset=2`."""
        modules: dict[str, ModuleParallelism] = {}
        for text in [components] if isinstance(components, str) else components:
            name, _, rest = (part.strip() for part in str(text).partition("="))
            pairs = [[side.strip() for side in item.split("=")] for item in rest.split(",")]
            valid = name and all(len(pair) == 2 and pair[1].isdecimal() for pair in pairs)
            if not valid or len({pair[0] for pair in pairs}) < len(pairs):
                raise ConfigError(
                    f"Cannot read the component {text!r}; write NAME=key=number,... with each key once, "
                    "as in 'language=tp=1,pp=2,dp=3'."
                )
            if name in modules:
                raise ConfigError(f"The module {name!r} is given twice; give each module once.")
            modules[name] = ModuleParallelism.from_dict({key: int(value) for key, value in pairs})
        return cls(modules)

    @classmethod
    def data_parallel(cls, size: int) -> Self:
        """Plain DDP: each rank gets its text and its pixels."""
        return cls({LANGUAGE: ModuleParallelism(dp=size)})

    @classmethod
    def from_grids(cls, grids: Mapping[str, Any]) -> Self:
        """From a job's `HyperCommGrid`s by module name, whatever the order of their dimensions."""
        modules, orders = {}, {}
        for name, grid in grids.items():
            sizes = {dim: size for dim, size in zip(grid.dim_names, grid.shape, strict=True) if size > 1}
            if unknown := sorted(sizes.keys() - set(DIMENSIONS)):
                dim = unknown[0]
                raise ConfigError(
                    f"The grid of {name!r} has {dim}={sizes[dim]}, and it is not known which samples such "
                    f"ranks share. Build grids on {', '.join(DIMENSIONS)}, and register others as views."
                )
            modules[name] = ModuleParallelism(rank_offset=grid.rank_offset, **sizes)
            orders[name] = (*sizes, *(dim for dim in DIMENSIONS if dim not in sizes))
        layout = cls(modules)
        layout._dimensions.update(orders)  # type: ignore[arg-type]
        return layout

    def role(self, rank: int) -> Role:
        """Which module a global rank runs, its place in each dimension, and the canonical groups that it owns.

        For a colocated rank, this is its role in the language model.
        """
        return self.roles(rank)[-1]

    def roles(self, rank: int) -> list[Role]:
        """A global rank's role in each module that it runs, with the language model last."""
        names = [name for name in (*encoders(self), LANGUAGE) if rank in self._ranks[name]]
        if not names:
            raise ConfigError(
                f"rank={rank!r} is outside the layout, whose ranks are 0 to {self.world_size - 1}; "
                f"launch {self.world_size} ranks or change the layout."
            )
        return [self._role_in(name, rank) for name in names]

    def _role_in(self, name: str, rank: int) -> Role:
        module, rest, at = self.modules[name], self._places.get(rank, rank) - self._ranks[name].start, {}
        for dim in self._dimensions[name]:
            rest, at[dim] = divmod(rest, getattr(module, dim))
        first = at["pp"] == 0
        return Role(
            rank=rank,
            module=name,
            tp_rank=at["tp"],
            cp_rank=at["cp"],
            dp_rank=at["dp"],
            pp_rank=at["pp"],
            groups=share(self.grid_size, module.dp, at["dp"]),
            first_stage=first,
            last_stage=at["pp"] == module.pp - 1,
            reads_text=first or name == LANGUAGE,
            reads_media=first and name in (encoders(self) or [LANGUAGE]),
        )

    def _check_shared_ranks(self) -> None:
        sizes = {name: module.size for name, module in self.modules.items()}
        if len(set(sizes.values())) > 1:
            raise ConfigError(
                f"All modules start at rank 0, so they are colocated, but their numbers of ranks are {sizes}. Make "
                "tp x dp equal in all of them, or leave the offsets out."
            )
        for name, module in self.modules.items():
            if module.pp > 1 or module.cp > 1:
                raise ConfigError(
                    f"Module {name!r} has pp={module.pp} and cp={module.cp}, and Megatron colocates modules only "
                    "with both at 1. Use tp and dp, or leave the offsets out to give each module its own ranks."
                )

    def _check_separate_ranks(self) -> None:
        expected = 0
        for name, ranks in sorted(self._ranks.items(), key=lambda item: item[1].start):
            if ranks.start != expected:
                fault = "leaves a gap" if ranks.start > expected else "overlaps the module before it"
                raise ConfigError(
                    f"Module {name!r} at rank_offset={ranks.start} {fault}. Every rank must belong to "
                    f"one module or to all; set its rank_offset to {expected}, leave the offsets out, or give every "
                    "module rank_offset=0."
                )
            expected = ranks.stop

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and vars(self) == vars(other)

    def __repr__(self) -> str:
        def text(module: ModuleParallelism) -> str:
            shown = {k: v for k, v in module.to_dict().items() if v != 1 or k in ("dp", "rank_offset")}
            return ",".join(f"{key}={value}" for key, value in shown.items())

        return f"Layout.parse({[f'{name}={text(module)}' for name, module in self.modules.items()]})"


def _as_parallelism(name: str, given: object) -> ModuleParallelism:
    module = ModuleParallelism.from_dict(given) if isinstance(given, Mapping) else given
    if not isinstance(module, ModuleParallelism):
        raise ConfigError(f"Module {name!r} is {given!r}; give its sizes, as in ModuleParallelism(dp=2).")
    if name != LANGUAGE and module.cp > 1:
        raise ConfigError(
            f"Encoder {name!r} has cp={module.cp}, but Megatron's bridge cannot send from an encoder with "
            "context parallelism; set its cp to 1 and raise its dp instead."
        )
    return module


def unsplit_layout(sizes: Mapping[str, int], is_sharded: bool, ranks: Sequence[int] = ()) -> Layout:
    """For a model without encoder modules. `ranks` are the global ones in the order of `DIMENSIONS`, if they differ."""
    layout = Layout({LANGUAGE: sizes})
    layout._places = {rank: place for place, rank in enumerate(ranks) if rank != place}
    layout._shards_weights = is_sharded
    return layout


def shards_weights(layout: Layout) -> bool:
    """Whether its ranks may gather an unsplit model's weights from each other, as under FSDP and ZeRO-3."""
    return layout._shards_weights


def encoders(layout: Layout) -> list[str]:
    """The names of the modules that send embeddings to the language model."""
    return [name for name in layout.modules if name != LANGUAGE]


def dp_sizes(layout: Layout) -> list[int]:
    return [module.dp for module in layout.modules.values()]


def route_media(layout: Layout, modalities: Sequence[str]) -> dict[str, str]:
    """The module that takes each of a model's modalities. Those that no module takes are left out.

    A modality goes to the module of its name, and without encoders all go to the language model. A lone
    encoder whose name is no modality's takes the first one.
    """
    names = encoders(layout)
    if not names:
        return dict.fromkeys(modalities, LANGUAGE)
    modules = {modality: modality for modality in modalities if modality in names}
    if not modules and len(names) == 1:
        if names[0] in _MODALITIES:
            raise ConfigError(
                f"The only encoder is named {names[0]!r}, but the model takes only {' and '.join(modalities)}. Name it "
                f"{modalities[0]!r}, or use a processor that takes {names[0]}."
            )
        modules[modalities[0]] = names[0]
    for modality, companion in _TRAVELS_WITH.items():
        if modality in modalities and companion in modules:
            modules.setdefault(modality, modules[companion])
    if not modules:
        raise ConfigError(f"The encoders are {names}; name the one that takes the {modalities[0]} {modalities[0]!r}.")
    return {modality: modules[modality] for modality in modalities if modality in modules}


def input_key(modality: str, module: str) -> str:
    """Where a batch holds a modality's inputs: under its encoder's name, or in an unsplit model under its own."""
    return _TRAVELS_WITH.get(modality, modality) if module == LANGUAGE else module


def share(total: int, dp_size: int, dp_rank: int) -> range:
    """The consecutive groups, or slots, that a DP rank owns out of `total`."""
    each = total // dp_size
    return range(dp_rank * each, (dp_rank + 1) * each)


def routes(source_dp: int, destination_dp: int) -> dict[tuple[int, int], int]:
    """For each (source, destination) pair of DP ranks that hold common groups, how many they do."""
    grid = math.lcm(source_dp, destination_dp)
    return dict(Counter((group * source_dp // grid, group * destination_dp // grid) for group in range(grid)))


def colocated_pairs(
    sources: Sequence[Sequence[int]], destinations: Sequence[Sequence[int]]
) -> dict[tuple[int, int], tuple[int, int]]:
    """Which rank hands rows to which, between two modules on the same ranks, and both ranks' DP ranks.

    Each module is given as its ranks by DP rank. TP peers hold the same rows and all need theirs, so a rank takes
    what it has itself, and the rest from one peer in each source.
    """
    pairs = {}
    for source, destination in routes(len(sources), len(destinations)):
        peers = sources[source]
        for number, receiver in enumerate(destinations[destination]):
            sender = receiver if receiver in peers else peers[number % len(peers)]
            pairs[sender, receiver] = source, destination
    return pairs


def check_micro_batch(size: int, module_dp_sizes: Iterable[int]) -> None:
    sizes = list(module_dp_sizes)
    grid = math.lcm(*sizes)
    if size % grid:
        raise ConfigError(
            f"micro_batch_size={size} must be a multiple of {grid}, the canonical grid of DP sizes "
            f"{sizes}, so that every rank holds whole groups; use {nearest_multiples(size, grid)}."
        )


def leads(role: Role) -> bool:
    """Whether it is the first of the ranks that hold one share of its module."""
    return role.tp_rank == role.cp_rank == role.pp_rank == 0
