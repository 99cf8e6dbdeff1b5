"""What a rank's batches hold. A rank has a share of each micro-batch for each module that it runs."""

from dataclasses import dataclass

from ..config import LoaderConfig
from ..errors import ConfigError
from ..layout import LANGUAGE, Layout, encoders, input_key, route_media, share
from ..models.processor import Processor


@dataclass(frozen=True)
class Share:
    module: str
    places: range  # its slots of the micro-batch
    fields: tuple[str, ...]  # that its pipeline stage takes; none if it reads nothing
    decodes: tuple[str, ...]  # modalities


@dataclass(frozen=True)
class Holding:
    """One rank's shares, and what it must know of the other modules."""

    rank: int
    shares: tuple[Share, ...]
    input_keys: dict[str, str]  # where the model takes each modality's inputs; those that it cannot take are absent
    hosts: dict[str, str]  # for each, the modality among whose items it is joined: its own, or that of a shared encoder
    encoders: tuple[str, ...]
    multiple: int  # of every sequence's padded length
    has_peers: bool  # whether the language model has several DP ranks
    voids_blanks: bool  # whether a sample with a blank loses its loss; all who hold its labels must then know of it
    verifies: tuple[str, ...]  # the modalities that it decodes in its text share only to know that
    is_sharded: bool = False  # whether a trainer has said that they gather an unsplit model's weights from each other

    @classmethod
    def of(cls, config: LoaderConfig, layout: Layout, rank: int, processor: Processor) -> "Holding":
        modules, language = routes_of(config, layout, processor), layout.modules[LANGUAGE]
        keys = {name: input_key(name, module) for name, module in modules.items()}
        shares = tuple(
            Share(
                module=role.module,
                places=share(config.micro_batch_size, layout.modules[role.module].dp, role.dp_rank),
                fields=role.fields(packed=config.packing != "none", mtp=config.mtp),
                decodes=tuple(name for name, module in modules.items() if module == role.module and role.reads_media),
            )
            for role in layout.roles(rank)
        )
        voids = not encoders(layout) or (layout.colocated and not config.verify_index)
        must_verify = voids and config.on_bad_sample == "skip" and not config.verify_index
        return cls(
            rank=rank,
            shares=shares,
            input_keys=keys,
            hosts={name: _host(config, processor, name, keys) for name in keys},
            encoders=tuple(encoders(layout)),
            # CP cuts a sequence into 2 x CP pieces, and sequence parallelism cuts each by TP.
            multiple=language.tp * (2 * language.cp if language.cp > 1 else 1),
            has_peers=language.dp > 1,
            voids_blanks=voids,
            verifies=tuple(modules) if must_verify and "labels" in shares[-1].fields else (),
        )

    @property
    def text_share(self) -> Share:
        """The one that gives a batch its text and its sample ids: the language model's, if the rank runs that."""
        return self.shares[-1]

    @property
    def places(self) -> list[int]:
        return sorted({place for share in self.shares for place in share.places})

    @property
    def decodes(self) -> set[str]:
        return {name for share in self.shares for name in share.decodes}


def routes_of(config: LoaderConfig, layout: Layout, processor: Processor) -> dict[str, str]:
    """The module of each modality. Megatron fills a module's placeholders from one tensor, so a modality that cannot
    be joined with the images has none until the layout gives it its own."""
    modules, routes = route_media(layout, processor.modalities), {}
    ids, taken = processor.builder.placeholder_ids, set()
    for name, module in modules.items():
        key, host = input_key(name, module), processor.family.adapters[name].host
        if key not in taken or host in routes or config.batch_format == "transformers":
            routes[name] = module
        if alike := [other for other in routes if ids[other] == ids[name] and routes[other] != module]:
            raise ConfigError(
                f"{processor.name} marks {alike[0]} and {name} with the same token, so they cannot go to two modules; "
                f"leave out the module {module!r}."
            )
        taken.add(key)
    return routes


def first_modalities(config: LoaderConfig, layout: Layout, processor: Processor) -> dict[str, str]:
    """For each module that takes media, the modality that gives it its placeholder and its encoder's key."""
    firsts: dict[str, str] = {}
    for modality, module in routes_of(config, layout, processor).items():
        firsts.setdefault(module, modality)
    return firsts


def _host(config: LoaderConfig, processor: Processor, modality: str, keys: dict[str, str]) -> str:
    adapter = processor.family.adapters[modality]
    shares_encoder = adapter.host is not None and keys.get(adapter.host) == keys[modality]
    return (
        str(adapter.host) if shares_encoder and (adapter.needs_host or config.batch_format == "megatron") else modality
    )
