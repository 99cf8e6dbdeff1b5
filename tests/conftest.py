import functools
import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import processors, ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, print_blob=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MIMO_LOADER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_logger():
    """A command sets the package's logger up for the rest of its process, which here runs other tests too."""
    logger = logging.getLogger("mimo_loader")
    level, handlers, propagate = logger.level, list(logger.handlers), logger.propagate
    yield
    logger.setLevel(level)
    logger.handlers, logger.propagate = handlers, propagate


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved("qwen", max_pixels=...) is the folder of a processor from `support.processors`."""

    @functools.cache
    def save(name, *arguments, **options):
        folder = tmp_path_factory.mktemp(name)
        getattr(processors, name)(*arguments, **options).save_pretrained(folder)
        return str(folder)

    return save


def pytest_runtest_setup(item):
    if item.get_closest_marker("megatron") and not ranks.HAS_MEGATRON:
        pytest.skip("needs the extra `megatron`, and so Python 3.12")
