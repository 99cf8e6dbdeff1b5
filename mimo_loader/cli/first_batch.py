"""For `plan`: the data's size, and the samples that a loader would serve first."""

from ..chat_source.source import ChatSource
from ..chat_source.task import is_dropped
from ..config.derived import datasets_of, uses_index
from ..errors import EveryRankFault
from ..loader.opening import training_stream
from ..order.blend import Draw
from ..plan import resume
from ..plan.schedule import Schedule
from .flags import Settings
from .run_config import config_of_run, for_scanning


def first_batch(settings: Settings) -> tuple[list[list[int]], dict[str, int]]:
    """The sample ids in each slot of the first micro-batch, and the sizes."""
    config = settings.config
    source = ChatSource(for_scanning(config, settings))
    leaves_out = config.on_bad_sample == "skip" or any(own.overlong == "drop" for own in datasets_of(source.config))
    if config.processor is None and (leaves_out or uses_index(config)):  # only then do tokens matter
        source = ChatSource(for_scanning(config_of_run(settings), settings))
    schedule = resume.start(training_stream(source, settings.layout))
    slots = [
        [draw.sample_id for draw in slot if not (leaves_out and _is_left_out(source, schedule, draw))]
        for slot in next(schedule.steps()).slots
    ]
    epoch = schedule.slots.blend.epoch_start(1)
    return slots, {"num_samples": source.rows, "epoch_samples": epoch, "datasets": len(source.datasets)}


def _is_left_out(source: ChatSource, schedule: Schedule, draw: Draw) -> bool:
    """Without an index, only reading a row shows that it is dropped or skipped."""
    reader, (dataset, row) = source.reader, source.reader.catalog.locate(draw.sample_id)
    truncate, seed = dataset.config.overlong == "truncate", reader.seed(draw, schedule.salts)
    try:
        reader.read(draw.sample_id, dataset.stored.get(row), truncate=truncate, seed=seed)
    except EveryRankFault as fault:
        return source.config.on_bad_sample == "skip" or is_dropped(fault, dataset)
    return False
