"""What a rank's batches hold. A rank has a share of each micro-batch for each module that it runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..config import LoaderConfig
from ..layout import LANGUAGE, Layout, Role, encoders, input_key, route_media, share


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
    encoders: tuple[str, ...]
    multiple: int  # of every sequence's padded length

    @classmethod
    def of(cls, config: LoaderConfig, layout: Layout, role: Role, modalities: Sequence[str]) -> "Holding":
        modules, language = route_media(layout, modalities), layout.modules[LANGUAGE]
        own = Share(
            module=role.module,
            places=share(config.micro_batch_size, layout.modules[role.module].dp, role.dp_rank),
            fields=role.fields(packed=config.packing != "none", mtp=config.mtp),
            decodes=tuple(name for name, module in modules.items() if module == role.module and role.reads_media),
        )
        return cls(
            rank=role.rank,
            shares=(own,),
            input_keys={name: input_key(name, module) for name, module in modules.items()},
            encoders=tuple(encoders(layout)),
            # CP cuts a sequence into 2 x CP pieces, and sequence parallelism cuts each by TP.
            multiple=language.tp * (2 * language.cp if language.cp > 1 else 1),
        )

    @property
    def text_share(self) -> Share:
        """The one that gives a batch its text and its sample ids: the language model's, if the rank runs that."""
        return next((share for share in self.shares if share.module == LANGUAGE), self.shares[0])

    @property
    def decodes(self) -> set[str]:
        return {name for share in self.shares for name in share.decodes}
