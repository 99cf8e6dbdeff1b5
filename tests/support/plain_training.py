"""One plain torch loop, to which the trainers are held."""

import dataclasses

import pytest
import torch
from transformers import AutoModelForImageTextToText

from support import frameworks
from support.frameworks import EPOCHS, RATE
from support.loading import read

STEPS = 3 * EPOCHS  # 41 training rows hold three global batches of 12, and five rows are left over


def plain_loop(settings):
    """Each step's ids and loss, the held-out loss, and the weights."""
    model, ids, losses = AutoModelForImageTextToText.from_pretrained(settings.processor), [], []
    whole = dataclasses.replace(settings, micro_batch_size=12, batch_format="transformers")
    for step, batch in enumerate(read(whole, count=STEPS)):
        (loss := model(**batch).loss).backward()
        torch.optim.SGD(model.parameters(), RATE * (1 - step / STEPS)).step()
        model.zero_grad()
        ids, losses = ids + batch.sample_ids, [*losses, loss.item()]
    (held_out,) = read(whole, evaluation=True)
    assert len(held_out.sample_ids) == 7
    return ids, losses, model(**held_out).loss.item(), frameworks.flat(model)


def check(launches, expected):
    """`launches` has every rank's outcome for each launch of one run."""
    ids, losses, held_out, weights = expected
    by_step = [step for ranks in launches for step in zip(*(rank.ids for rank in ranks), strict=True)]
    assert [i for step in by_step for share in step for i in share] == ids
    steps = [step for ranks in launches for step in ranks[0].steps]
    assert [(number, epoch) for number, epoch, _ in steps] == [(n, round(n / 3, 6)) for n in range(1, STEPS + 1)]
    assert [loss for ranks in launches for loss in ranks[0].losses] == pytest.approx(losses, abs=2e-4)
    assert launches[-1][0].held_out == pytest.approx(held_out, abs=1e-4)
    torch.testing.assert_close(launches[-1][0].weights, weights, atol=1e-4, rtol=0)
