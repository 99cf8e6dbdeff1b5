"""Modules on the same ranks: their batches, the guard, and the exchange of embeddings."""

import dataclasses
import itertools

import pytest
import torch

from mimo_loader import AlignmentError, ConfigError, Layout, MimoLoader
from mimo_loader.cli.main import main
from mimo_loader.layout import share
from mimo_loader.plan.arrange import Arranger
from support import loading
from support.clips import mixed_rows, omni_config
from support.loading import assert_same, colocated, config, layout, read, rows, state_after
from support.ranks import grid, needs_megatron, on_ranks


@pytest.mark.parametrize("dp_sizes", [(6, 3), (2, 3), (1, 2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"packing": "full", "seq_length": 300, "balance": True}], ids=str)
def test_a_rank_gets_the_media_of_its_encoder_share_and_the_text_of_its_language_share(dp_sizes, options, monkeypatch):
    monkeypatch.setattr(Arranger, "order", Arranger.evened)  # separate ranks would be balanced for their pipeline
    job, source = colocated(*dp_sizes), rows(60)
    apart = layout(*dp_sizes, tp=job.modules["language"].tp)
    for rank in range(job.world_size):
        images, language = job.roles(rank)
        twins = images.dp_rank, dp_sizes[0] + rank
        ours = read(config(**options), job, rank, 3, source=source)
        for batch, media, text in zip(
            ours, *(read(config(**options), apart, r, 3, source=source) for r in twins), strict=True
        ):
            text["modality_inputs"] = media["modality_inputs"]
            assert_same(batch, text)
        assert job.role(rank) == language


def test_each_of_several_encoders_decodes_only_its_own_share():
    job, source = colocated(6, 3, audio=2), mixed_rows(12)
    settings, decoded = omni_config(micro_batch_size=12), []
    for rank in range(6):
        with MimoLoader(settings, job, rank, source=source) as loader:
            next(iter(loader))
            decoded.append([loader.stats()[f"{name}_decoded"] for name in ("images", "video", "audio")])
    whole = read(settings, source=source)[0].num_media
    assert torch.tensor(decoded).sum(dim=0).tolist() == [whole["images"], whole["video"], 3 * whole["audio"]]


def test_a_state_goes_from_separate_ranks_to_colocated_ones():
    state, source = state_after(2, config(), layout(), source=rows(30)), rows(30)
    expected = read(config(), layout(), 3, source=source)[2:]
    assert loading.ids(read(config(), colocated(6, 3), 2, state=state, source=source)) == loading.ids(expected)


def guarded(rank, odd_row):
    """On rank 0, one row differs. That rank holds rows 0 to 2 for the encoder, and 0 and 1 for the language model."""
    source = rows(6)
    if rank == 0 and odd_row is not None:
        source[odd_row]["images"] = source[4]["images"]
    settings = dataclasses.replace(config(), order=dataclasses.replace(config().order, dataloader_type="single"))
    with MimoLoader(settings, colocated(2, 3), source=source) as loader:
        next(iter(loader))
        loader._shared_claims = dict  # the data's digest would show it first
        try:
            return loader.check_alignment()
        except AlignmentError as error:
            return str(error)


def test_the_guard_also_compares_what_a_rank_holds_only_for_its_encoder():
    assert on_ranks(6, guarded, None) == [None] * 6
    assert all("group 2 images placeholder counts: rank 0 has" in message for message in on_ranks(6, guarded, 2))


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ("images=dp=4,rank_offset=0 language=dp=3,rank_offset=0", "Make tp x dp equal"),
        ("images=dp=4,rank_offset=0 language=pp=2,dp=2,rank_offset=0", "pp=2 and cp=1"),
        ("images=dp=2,rank_offset=0 audio=dp=2,rank_offset=0 language=dp=2", "one module or to all"),
    ],
)
def test_layouts_that_megatron_cannot_colocate_are_refused(components, message):
    with pytest.raises(ConfigError, match=message):
        Layout.parse(components.split())


def test_plan_and_dry_run_take_them(capsys):
    flags = ["--component", "images=dp=2,rank_offset=0", "--component", "language=tp=2,dp=1,rank_offset=0"]
    assert main(["plan", *flags]) == main(["dry-run", *flags, "--steps", "1"]) == 0
    shown = capsys.readouterr().out
    assert "images  1 -> 0  1" in shown and "All 2 ranks hold the same samples" in shown and "images+language" in shown


def exchanged(rank, cases):
    """Each row holds its own number, and its gradient is twice that. The encoder `frozen` wants none."""
    from mimo_bridge.colocated import ColocatedExchange

    for dp_sizes, dimensions in cases:
        grids = {}
        for name, dp in zip(("images", "frozen", "language"), dp_sizes, strict=True):
            order = dimensions if name == "images" else ("tp", "dp")
            grids[name] = grid([{"dp": dp, "tp": 6 // dp}[dimension] for dimension in order], order)
        exchange, roles = ColocatedExchange(grids), {r.module: r for r in Layout.from_grids(grids).roles(rank)}
        for sizes in ([(slot * 7) % 4 for slot in range(12)], [0] * 11 + [3], [0] * 12):

            def own(name, sizes=sizes, grids=grids, roles=roles):
                slots = share(12, len(grids[name].get_rank_enum("tp")), roles[name].dp_rank)
                return torch.arange(sum(sizes[: slots.start]), sum(sizes[: slots.stop])).float()[:, None].repeat(1, 5)

            images = own("images").requires_grad_() if len(own("images")) else torch.empty(0, 99)
            found = exchange({"images": images, "frozen": own("frozen")}, dict.fromkeys(roles, len(own("language"))))
            assert found["images"].tolist() == found["frozen"].tolist() == own("language").tolist()
            if found["images"].requires_grad:
                found["images"].backward(2 * own("language"))
            assert not len(images) or torch.equal(images.grad, 2 * images)
    with pytest.raises(AlignmentError, match="gave"):  # the right number in all, but in other shares
        exchange({"images": torch.ones(3 * (roles["images"].dp_rank == 0), 5)}, {"images": 3 * (rank > 3)})


@needs_megatron
def test_ragged_rows_and_their_gradients_reach_the_right_ranks_at_any_dp_sizes():
    pairs = itertools.product((1, 2, 3, 6), repeat=2)
    cases = [((images, 6, language), ("tp", "dp")) for images, language in pairs]
    on_ranks(6, exchanged, [*cases, ((3, 3, 3), ("dp", "tp")), ((2, 3, 3), ("dp", "tp"))])
