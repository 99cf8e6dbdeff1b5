"""Prepares a `MimoModel` for Megatron-LM's loop, which leaves routing and the modules' gradients to the application."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.mimo import MimoModel
from megatron.core.utils import unwrap_model

from mimo_loader import ConfigError, Layout
from mimo_loader.common import patched
from mimo_loader.layout import LANGUAGE

from ..model import make_canonical


@contextlib.contextmanager
def prepared(chunk: Any, layout: Layout) -> Iterator[None]:
    """All ranks must enter it together. Other models are left as they are."""
    model = unwrap_model(chunk)
    with contextlib.ExitStack() as stack:
        if isinstance(model, MimoModel):
            grids = model.mimo_config.module_to_grid_map
            if grids and (theirs := Layout.from_grids(grids)) != layout:
                raise ConfigError(
                    f"The MimoModel has {theirs}, and the job has {layout}. Give each module ranks of its own, and pass "
                    "p2p_communicator=CanonicalPipelineCommunicator(...) on the model's grids."
                )
            make_canonical(model)
            if grids and model.config.finalize_model_grads_func is None:
                finalize = functools.partial(_finalize_gradients, model, layout)
                stack.enter_context(patched(model.config, "finalize_model_grads_func", finalize))
        yield


def _finalize_gradients(
    model: Any, layout: Layout, chunks: Any, tokens: torch.Tensor, pg_collection: Any, **options: Any
) -> None:
    """Divide every module's gradients by the global batch's tokens, which only the language model has counted."""
    role = layout.role(dist.get_rank())
    module = model.language_model if role.module == LANGUAGE else model.modality_submodules[role.module]
    groups = pg_collection.module_pgs[role.module]
    if role.module == LANGUAGE:
        finalize_model_grads([module], tokens, groups, **options)  # which sums the tokens over its ranks, in place
    dist.broadcast(tokens, layout.modules[LANGUAGE].rank_offset)
    if role.module != LANGUAGE and any(weight.requires_grad for weight in module.parameters()):
        finalize_model_grads([module], None, groups, **options)
        module.scale_gradients(1 / tokens.clamp(min=1))
