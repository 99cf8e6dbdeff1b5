"""Every feature drawn together: alignment, once an epoch, and exact resume."""

import dataclasses
import functools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mimo_loader import DatasetConfig, MimoLoader, OrderConfig, WorkerConfig
from support import loading
from support.formats import write_tar
from support.loading import config, joined, layout, rows, take

LAYOUTS = st.sampled_from(
    [layout(2, 3), layout(3, 2), layout(1, 2, pp=2), layout(2, 1, tp=2), loading.colocated(2, 1), loading.ONE]
)
WORKERS = st.sampled_from(
    [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 1, "kind": "process", "start_method": "fork"}]
)
BAD = (3, 17)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    @functools.cache
    def write(spoilt):
        folder, first = tmp_path_factory.mktemp("data"), rows(43, size=(30, 50))
        for number in BAD if spoilt else ():
            first[number]["answer"] = ""
        return loading.write_jsonl(folder, first), write_tar(folder / "b.tar", rows(19, size=(60, 30), start=50))

    return write


@st.composite
def configs(draw, paths):
    order = draw(
        st.sampled_from(
            [
                {},
                {"shuffle": "block", "block_size": 4},
                {"shuffle": "block", "block_size": 2, "keep_lanes": True},
                {"shuffle": "megatron"},
                {"dataloader_type": "single"},
            ]
        )
    )
    blended, skipping = (
        order.get("shuffle", "dataloader_type" not in order) in (True, "block") and draw(st.booleans()),
        draw(st.booleans()),
    )
    return config(
        dataset=[DatasetConfig(path=path) for path in paths(skipping)[: 1 + blended]],
        order=OrderConfig(seed=draw(st.integers(0, 9)), **order),
        global_batch_size=draw(st.sampled_from([6, 12])),
        packing=draw(st.sampled_from(["none", "in_batch", "full"])),
        pack_window=20,
        seq_length=170,
        balance=draw(st.booleans()),
        use_index=draw(st.booleans()),
        on_bad_sample="skip" if skipping else "error",
        workers=WorkerConfig(**draw(WORKERS)),
    )


@pytest.mark.parametrize("examples", [6, pytest.param(16, marks=pytest.mark.slow)])
def test_any_combination_is_aligned_complete_and_resumes_exactly(paths, examples):
    settings(max_examples=examples)(given(data=st.data())(check_combination))(paths)


def check_combination(paths, data):
    before, job, new_job = data.draw(configs(paths)), data.draw(LAYOUTS), data.draw(LAYOUTS)
    each, single = before.global_batch_size // 6, before.order.dataloader_type == "single"
    stream = joined(before, job, 24)

    counts = Counter(i for step in stream for i in step)
    usable = set(range(43 + 19 * (len(before.dataset) - 1))) - set(BAD if before.on_bad_sample == "skip" else ())
    assert set(counts) <= usable
    if single or before.order.shuffle == "megatron":  # these drop what does not fill a batch
        assert len(counts) > len(usable) - (24 if single else 6)
    else:
        assert set(counts) == usable
    # Only the last, unfinished pass (or pack window) can put one sample ahead of another.
    assert max(counts.values()) - min(counts.values()) <= 1 - single + (len(before.dataset) > 1)

    stop = data.draw(st.integers(0, len(stream) - 1))
    stop -= stop % each if before.balance or single else 0
    with MimoLoader(before, job, data.draw(st.integers(0, job.world_size - 1))) as loader:
        take(loader, stop)
        state = loader.state_dict()
    after = dataclasses.replace(
        before, scalable_dp=data.draw(st.booleans()), workers=WorkerConfig(**data.draw(WORKERS))
    )
    resumed = joined(after, new_job, min(4, len(stream) - stop), state=state)
    size = each if before.balance else 1
    arrange = sorted if before.balance else list
    for start in range(0, len(resumed), size):
        ours, theirs = resumed[start : start + size], stream[stop + start : stop + start + size]
        assert arrange(i for step in ours for i in step) == arrange(i for step in theirs for i in step)
