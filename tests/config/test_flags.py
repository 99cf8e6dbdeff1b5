"""Flags come from the configs' fields, and override the config file."""

import argparse
import shlex

import pytest

from mimo_bridge.sft.main import make_parser
from mimo_bridge.sft.options import TRAIN_FLAGS
from mimo_loader import ConfigError
from mimo_loader.cli.flags import add_config_flags, flags_of, read_settings
from mimo_loader.config.base import Config, flag


def settings(line):
    return read_settings(make_parser().parse_args(shlex.split(line)), TRAIN_FLAGS)


def test_a_field_gives_its_flag_a_name_a_type_and_help():
    class Section(Config):
        top_share: float = flag(0.5, "such as 5%")
        unflagged: int = 0

    parser = argparse.ArgumentParser()
    add_config_flags(parser, flags_of(Section, "section."))
    assert vars(parser.parse_args(["--top-share", "1e-2"])) == {"section.top_share": 0.01}
    assert "--top-share X such as 5% (0.5)" in " ".join(parser.format_help().split())


def test_each_type_of_field_is_read_from_its_flag():
    found = settings(
        "--dataset-subset 7 --columns image=photo --ignore a,b --filter 'n!=1|2' --exclude-samples 1 2 --seed 3 "
        "--no-scalable-dp --pack-sequences-in-batch --load-checkpoint --bf16"
    )
    config, dataset = found.config, found.config.dataset
    assert (dataset.subset, dataset.columns, dataset.ignore) == ("7", {"image": "photo"}, ("a", "b"))
    assert (dataset.filter, config.exclude_samples, config.order.seed) == ({"n": {"not": ["1", "2"]}}, (1, 2), 3)
    assert (config.scalable_dp, config.packing) == (False, "in_batch")
    assert found.train == {"load_checkpoint": True, "bf16": True}


def test_a_refused_choice_gets_the_configs_reason():
    with pytest.raises(ConfigError, match="modules would hold different samples"):
        settings("--dataloader-type batch")


def test_the_keys_that_the_user_gave_in_any_way_are_known(tmp_path):
    (tmp_path / "a.yaml").write_text("workers: {kind: thread}")
    given = settings(f"--config {tmp_path}/a.yaml --num-workers 2 --set mtp=true").given
    assert given == {"workers", "workers.kind", "workers.num_workers", "mtp"}


def test_set_reaches_one_entry_of_a_blend(tmp_path):
    (tmp_path / "a.yaml").write_text("dataset: [&same {path: a, fps: 1}, *same]")
    first, second = settings(f"--config {tmp_path}/a.yaml --set dataset.1.fps=3").config.dataset
    assert (first.fps, second.fps, second.path) == (1, 3, "a")
    for wrong in ("--fps 3", "--set dataset.2.fps=3", "--set dataset.-1.fps=3"):
        with pytest.raises(ConfigError, match=r"dataset is a list of 2.*--set dataset\.0\.fps="):
            settings(f"--config {tmp_path}/a.yaml {wrong}")


@pytest.mark.parametrize(("key", "ours"), [("max_pixels", "max_image_tokens"), ("nframes", "max_frames")])
def test_other_tools_keys_get_a_hint_to_ours(key, ours):
    with pytest.raises(ConfigError, match=f"no key '{key}'. Set {ours}"):
        settings(f"--set dataset.{key}=8")
