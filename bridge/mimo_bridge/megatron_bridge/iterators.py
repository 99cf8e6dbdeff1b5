"""The loader's batches, as the iterators that Bridge's `pretrain_megatron_mimo` draws from."""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from mimo_loader import Batch, ConfigError, Layout, LoaderConfig, MimoLoader, WorkerConfig
from mimo_loader.layout import LANGUAGE
from mimo_loader.prepare.processor import load_processor
from mimo_loader.prepare.shares import routes_of

from . import checks
from .states import StateWriter, resumed_loader

_PROBED_ROWS = 32
_USE_PRETRAIN = "Call mimo_bridge.pretrain(cfg, forward_step_func, config) instead, which serves any layout."


class Batches(Iterator[Batch]):
    """The `data_iterator` that a forward step receives. Its `loader` has the stats and the state."""

    def __init__(self, loader: MimoLoader, on_move: Callable[[], None] = lambda: None) -> None:
        self.loader, self._on_move = loader, on_move
        self.on_batch: list[Callable[[Batch], None]] = []
        self._stream = loader.stream()

    def __next__(self) -> Batch:
        batch = next(self._stream)
        self._on_move()
        for callback in self.on_batch:
            callback(batch)
        return batch

    def skip(self) -> None:
        """One global batch."""
        self.loader.skip(1)
        self._on_move()


def open_batches(
    cfg: Any, layout: Layout, train_state: Any, config: LoaderConfig, validation: LoaderConfig | None
) -> tuple[Batches, Batches | None]:
    """The training and validation batches, from where `train_state` says that each of them was."""
    step = train_state.step if train_state else 0
    loader = resumed_loader(config, layout, cfg.checkpoint, train_state) if step else MimoLoader(config, layout)
    states = StateWriter(loader, cfg.checkpoint, step)
    states.write_if_due()
    training = Batches(loader, states.write_if_due)
    if validation is None:
        return training, None
    evaluated = getattr(train_state, "consumed_valid_samples", 0)
    return training, Batches(MimoLoader(validation, layout, evaluation=True, consumed_samples=evaluated))


def data_iterators_fn(
    config: LoaderConfig, validation: LoaderConfig | None = None
) -> Callable[..., tuple[Iterator[Batch], Iterator[Batch] | None]]:
    """A `build_data_iterators_fn` for Bridge's loop as it is: no guard, and only layouts that Bridge can route.

    Prefer `pretrain`. Use this as `pretrain_megatron_mimo(cfg, forward_step, data_iterators_fn(config))`.
    """

    def build_data_iterators(cfg: Any, infra: Any, train_state: Any = None) -> tuple[Batches, Batches | None]:
        checks.check_batches(cfg, config, validation)
        if getattr(cfg.train, "iterations_to_skip", None):
            raise ConfigError(f"Bridge's MIMO loop ignores cfg.train.iterations_to_skip. {_USE_PRETRAIN}")
        layout = Layout.from_grids(infra.module_to_grid_map)
        configs = [config, validation] if validation else [config]
        if getattr(cfg, "model", None) is not None:
            for each in configs:
                checks.check_model(cfg.model, each, layout)
            if flaw := checks.training_flaw(cfg):
                warnings.warn(flaw, stacklevel=2)
        fanned_in = [] if _bridge_is_canonical() else _fanned_in(layout, config)
        if fanned_in:  # all ranks stop now for what the first rows show, and later rows are checked as they come
            for each in configs:
                _refuse_ragged(fanned_in, _first_rows(each, layout))
            if validation:
                _refuse_filler(validation)
        opened = open_batches(cfg, layout, train_state, config, validation)
        for batches in filter(None, opened):
            batches.on_batch += [_drop_empty_indices, functools.partial(_refuse_ragged, fanned_in)]
            if batches.loader.role.module != LANGUAGE:
                batches.on_batch.append(_refuse_shared_encoder)
        return opened

    return build_data_iterators


def _bridge_is_canonical() -> bool:
    """Whether the program has put our communicator into Bridge by itself."""
    setup = sys.modules.get("megatron.bridge.training.setup_megatron_mimo")
    ours = sys.modules.get("mimo_bridge.communicator")
    return bool(
        setup and ours and issubclass(setup.MultiModulePipelineCommunicator, ours.CanonicalPipelineCommunicator)
    )


def _fanned_in(layout: Layout, config: LoaderConfig) -> list[str]:
    """The modalities of which several ranks send to one language rank. Sizes that Bridge cannot route are refused."""
    language = layout.modules[LANGUAGE].dp
    for name, module in layout.modules.items():
        if module.dp % language and language % module.dp:
            raise ConfigError(
                f"{name!r} has dp={module.dp} and the language model dp={language}, and Bridge's own communicator "
                f"needs one to divide the other. {_USE_PRETRAIN}"
            )
    modules = routes_of(config, layout, load_processor(config))
    return [modality for modality, module in modules.items() if layout.modules[module].dp > language]


def _first_rows(config: LoaderConfig, layout: Layout) -> Batch:
    """As a language rank sees them, so that nothing is decoded."""
    sizes: dict[str, Any] = {"micro_batch_size": _PROBED_ROWS, "global_batch_size": None}
    inline = dataclasses.replace(config, workers=WorkerConfig(num_workers=0), device="cpu", packing="none", **sizes)
    single_ranks = Layout({name: {"dp": 1} for name in (LANGUAGE, *layout.modules)})
    with MimoLoader(inline, single_ranks, 0, evaluation=True) as loader:
        batch = next(iter(loader))
    for counts in batch.media_tokens.values():
        del counts[len(batch.sample_ids) :]  # a small dataset is completed with filler
    return batch


def _refuse_filler(validation: LoaderConfig) -> None:
    inline = dataclasses.replace(validation, micro_batch_size=1, workers=WorkerConfig(num_workers=0), device="cpu")
    rows = len(MimoLoader(inline, Layout.data_parallel(1), 0, evaluation=True))
    if rows % validation.micro_batch_size:
        raise ConfigError(
            f"The {rows} validation rows do not fill whole micro-batches of {validation.micro_batch_size}. Filler "
            f"has no media, which Bridge's own communicator cannot route at these DP sizes. {_USE_PRETRAIN}"
        )


def _refuse_ragged(modalities: list[str], batch: Batch) -> None:
    for modality in modalities:
        counts = sorted(set(batch.media_tokens[modality]))
        if len(counts) > 1:
            raise ConfigError(
                f"Samples have from {counts[0]} to {counts[-1]} tokens of {modality}, and Bridge's own communicator "
                f"needs equal numbers when the encoder's DP size is above the language model's. {_USE_PRETRAIN}"
            )


def _refuse_shared_encoder(batch: Batch) -> None:
    if batch["modality_token_indices"]:
        raise ConfigError(
            f"One module takes several modalities, and Bridge's own model counts just one. {_USE_PRETRAIN}"
        )


def _drop_empty_indices(batch: Batch) -> None:
    """With indices, the stock model wants even zero rows to have its own width, which a wide encoder's lack."""
    if not any(batch.num_media.values()):
        batch["modality_token_indices"] = None
