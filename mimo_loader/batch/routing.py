"""Which module takes each modality, and so what the modules of one rank need in their batch."""

from dataclasses import dataclass
from typing import Self

from ..config import LoaderConfig
from ..errors import ConfigError
from ..layout import LANGUAGE, Layout, encoders, input_key, route_media, shards_weights
from ..models.processor import Processor
from .formats import format_of


@dataclass(frozen=True)
class RankInputs:
    """What one rank's modules take, and what it must know of the others."""

    fields: tuple[str, ...]  # that the stage of its main module takes; none if it reads nothing
    decodes: dict[str, tuple[str, ...]]  # the modalities of each of its modules
    input_keys: dict[str, str]  # where the model takes each modality's inputs; those that it cannot take are absent
    hosts: dict[str, str]  # for each, the modality among whose items it is joined: its own, or that of a shared encoder
    encoders: tuple[str, ...]
    multiple: int  # of every sequence's padded length
    has_peers: bool  # whether the language model has several DP ranks
    voids_blanks: bool  # whether a sample with a blank loses its loss; all who hold its labels must then know of it
    verifies: tuple[str, ...]  # the modalities that it decodes in its main module's share only to know that
    is_sharded: bool = False  # whether a trainer or a mesh has said that ranks gather an unsplit model's weights
    cuts_rows: bool = False  # whether the language model has several CP ranks
    drops_idle_pairs: bool = False  # whether a trainer has asked for no rows of pairs without loss

    @classmethod
    def of(cls, config: LoaderConfig, layout: Layout, rank: int, processor: Processor) -> Self:
        routes, language = routes_of(config, layout, processor), layout.modules[LANGUAGE]
        keys = {name: input_key(name, module) for name, module in routes.items()}
        fields = layout.role(rank).fields(packed=config.packing != "none", mtp=config.mtp)
        voids = not encoders(layout) or (layout.colocated and not config.verify_index)
        must_verify = voids and config.on_bad_sample == "skip" and not config.verify_index
        return cls(
            fields=fields,
            decodes={
                role.module: tuple(name for name in routes if routes[name] == role.module and role.reads_media)
                for role in layout.roles(rank)
            },
            input_keys=keys,
            hosts={name: _host(config, processor, name, keys) for name in keys},
            encoders=tuple(encoders(layout)),
            # CP cuts a sequence into 2 x CP pieces, and sequence parallelism cuts each by TP.
            multiple=language.tp * (2 * language.cp if language.cp > 1 else 1),
            has_peers=language.dp > 1,
            voids_blanks=voids,
            verifies=tuple(routes) if must_verify and "labels" in fields else (),
            is_sharded=shards_weights(layout),
            cuts_rows=language.cp > 1,
        )


def routes_of(config: LoaderConfig, layout: Layout, processor: Processor) -> dict[str, str]:
    """The module of each modality. Megatron fills a module's placeholders from one tensor, so a modality that cannot
    be joined with the images has none until the layout gives it its own."""
    modules, routes = route_media(layout, processor.modalities), {}
    ids, taken = processor.builder.placeholder_ids, set()
    for name, module in modules.items():
        key, host = input_key(name, module), processor.family.adapters[name].host
        if key not in taken or host in routes or not format_of(config).one_tensor_per_module:
            routes[name] = module
        if alike := [other for other in routes if ids[other] == ids[name] and routes[other] != module]:
            raise ConfigError(
                f"{processor.name} marks {alike[0]} and {name} with the same token, so they cannot go to two modules; "
                f"leave out the module {module!r}."
            )
        taken.add(key)
    return routes


def _host(config: LoaderConfig, processor: Processor, modality: str, keys: dict[str, str]) -> str:
    adapter = processor.family.adapters[modality]
    shares_encoder = adapter.host is not None and keys.get(adapter.host) == keys[modality]
    is_joined = adapter.needs_host or format_of(config).one_tensor_per_module
    return str(adapter.host) if shares_encoder and is_joined else modality
