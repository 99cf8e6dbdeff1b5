"""Changes to a run in Megatron-LM's loop: other hosts, other models, and mistakes that must be caught."""

import dataclasses

import torch

from mimo_loader import OrderConfig
from support import loading

ROWS, HELD_OUT = 64, 14  # five global batches and a rest; one and a rest


def stock_loop(setup):
    """Megatron-LM's own sampler, on a dataset of sample ids. All of them get the same batch."""
    from megatron.training import pretrain

    (batch,) = loading.read(dataclasses.replace(setup.config, micro_batch_size=1, global_batch_size=1), count=1)

    def entry(cfg, config, model_type, forward_step, model_provider, validation):
        def numbered(data_iterator, model):
            batch.sample_ids = next(data_iterator).tolist()
            output, loss = forward_step(iter([batch]), model)
            total, tokens, report = loss(output)
            return output, lambda _: (total, tokens.int(), report)

        pretrain(cfg, lambda sizes: (range(ROWS), None, None), model_type, numbered, model_provider)

    setup.entry = entry


def rejecting(iteration, is_fatal, setup):
    """The rerun state machine finds fault with one iteration's losses."""
    from megatron.core.rerun_state_machine import get_rerun_state_machine
    from megatron.training.global_vars import get_train_state

    stock = setup.forward_step

    def forward_step(data_iterator, model):
        output, loss = stock(data_iterator, model)
        is_bad = get_train_state().iteration + 1 == iteration
        get_rerun_state_machine().validate_result(output.detach().sum(), lambda _: is_bad, "spike", fatal=is_fatal)
        return output, loss

    setup.forward_step = forward_step


def drawing_twice(is_training, setup):
    stock = setup.forward_step

    def forward_step(data_iterator, model):
        if model.training == is_training:
            next(data_iterator)
        return stock(data_iterator, model)

    setup.forward_step = forward_step


def drawing_in_one_chunk(setup):
    """The other chunk uses its batches, so the loader's count is right."""
    stock, kept = setup.forward_step, []

    def forward_step(data_iterator, model):
        if model.module.vp_stage == 0:
            kept.append(next(data_iterator))
            return stock(iter(kept[-1:]), model)
        return stock(iter([kept.pop(0)]), model)

    setup.forward_step = forward_step


def counting_half(setup):
    """A loss function may tell the loop how many samples to count."""
    stock = setup.forward_step

    def forward_step(data_iterator, model):
        output, loss = stock(data_iterator, model)
        total, tokens, report = loss(output)
        return output, lambda _: (total, tokens, {**report, "_samples_seen": 1})

    setup.forward_step = forward_step


def without_tokens(setup):
    """Megatron-LM's older kind of loss function."""
    stock = setup.forward_step

    def forward_step(data_iterator, model):
        output, loss = stock(data_iterator, model)
        return output, lambda losses: loss(losses)[::2]

    setup.forward_step = forward_step


def weighing(scales, setup):
    """Each step's weights have a scale. At 0.001, a whole global batch or evaluation weighs less than one token."""
    from megatron.training.global_vars import get_train_state

    stock = setup.forward_step

    def forward_step(data_iterator, model):
        batch = next(data_iterator)
        if batch["loss_mask"] is not None:
            batch["loss_mask"] = batch["loss_mask"] * scales[get_train_state().iteration % len(scales)]
        return stock(iter([batch]), model)

    setup.forward_step = forward_step


def frozen_tower(setup):
    stock = setup.model_provider

    def model_provider(**arguments):
        model = stock(**arguments)
        model.tower.requires_grad_(False)
        return model

    setup.model_provider = model_provider


def own_model_config(setup):
    stock = setup.model_provider
    setup.model_provider = lambda config, **stage: stock(
        config=dataclasses.replace(config, calculate_per_token_loss=False), **stage
    )


def another_seed(setup):
    if torch.distributed.get_rank():
        setup.config = dataclasses.replace(setup.config, order=OrderConfig(seed=7))


def own_groups(setup):
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)


def split(images, language, setup):
    from support import lm_mimo

    lm_mimo.split(setup, images, language)
    weighing([1, 0.07, 0.001], setup)
