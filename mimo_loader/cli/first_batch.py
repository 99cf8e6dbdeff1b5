"""For `plan`: the data's size, and the samples that a loader would serve first."""

from typing import cast

from ..chat_source.source import ChatSource
from ..config import datasets_of, uses_index
from ..errors import TOO_LONG, EveryRankFault
from ..loader.opening import open_for_planning
from ..order.blend import Draw
from ..plan import resume
from ..plan.history import Stream
from ..plan.schedule import Schedule
from .flags import Settings
from .run_config import config_of_run, for_scanning


def first_batch(settings: Settings) -> tuple[list[list[int]], dict[str, int]]:
    """The sample ids in each slot of the first micro-batch, and the sizes."""
    config, layout = settings.config, settings.layout
    source = cast(ChatSource, open_for_planning(for_scanning(config, settings), None))
    leaves_out = config.on_bad_sample == "skip" or any(own.overlong == "drop" for own in datasets_of(source.config))
    if config.processor is None and (leaves_out or uses_index(config)):  # only then do tokens matter
        source = ChatSource(for_scanning(config_of_run(settings), settings))
    for sample_id in config.exclude_samples:
        source.check_id(sample_id)
    dp_sizes = [module.dp for module in layout.modules.values()]
    schedule = resume.start(Stream.of(source.config, source.entries(False), dp_sizes, source.measure(layout)))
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
        return source.config.on_bad_sample == "skip" or (fault.cause == TOO_LONG and dataset.config.overlong == "drop")
    return False
