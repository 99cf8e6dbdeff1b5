"""Runs that meet random changes of data, layouts, batch sizes and skips, over many resumes."""

import json
import re
import tempfile
from collections import Counter, defaultdict

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mimo_loader import ConfigError, MimoLoader, StateError
from mimo_loader.loader.internals import schedule_of
from support.changing import Files, name_of, names_in
from support.loading import ONE, layout

ORDERS = [{}, {"shuffle": "block", "block_size": 3}, {"shuffle": "block", "block_size": 2, "keep_lanes": True}]
PLANS = [{}, {"use_index": True}, {"balance": True}, {"packing": "full"}, {"packing": "full", "balance": True}]
LAYOUTS = [ONE, layout(1, 2), layout(2, 1), layout(2, 2)]


def change(files, data, removed):
    """One of the things that a team does to its data."""
    dataset = data.draw(st.sampled_from(sorted(files.rows)))
    own = files.rows[dataset]
    name = data.draw(st.sampled_from(sorted(own)))
    row = data.draw(st.sampled_from(own[name]))
    match data.draw(
        st.sampled_from(["append", "add", "remove", "restore", "edit", "filter", "move", "retire", "join"])
    ):
        case "append":
            own[name] += files.new(data.draw(st.integers(1, 9)))
        case "add":
            rows = files.new(data.draw(st.integers(1, 12)))
            own[f"{data.draw(st.integers(0, 9))}-{name_of(rows[0])}.jsonl"] = rows
        case "remove" if sum(map(len, own.values())) - len(own[name]) >= 20:
            removed.append((dataset, name, own.pop(name)))
        case "restore" if removed and removed[-1][0] in files.rows:
            dataset, name, rows = removed.pop()
            files.rows[dataset][name] = rows
        case "edit":
            row["question"] += "?" * data.draw(st.integers(1, 9))
        case "filter":
            row["keep"] = not row["keep"]
        case "move":
            own[f"{data.draw(st.integers(0, 9))}-{name}"] = own.pop(name)
        case "retire" if len(files.rows) > 1:
            del files.rows[dataset]
        case "join":
            rows = files.new(24)
            files.rows = {f"new{name_of(rows[0])}": {f"n{name_of(rows[0])}.jsonl": rows}, **files.rows}


class Run:
    def __init__(self, files, options):
        self.files, self.options, self.state, self.excluded = files, options, None, set()
        self.passes = defaultdict(Counter)  # the names that each pass over a dataset has had
        self.last_rows = {}  # that a dataset had to train on when each of its passes was last drawn from
        self.iterations, self.samples, self.held_out = defaultdict(list), Counter(), set()
        self.micro_batches, self.done = 0, 0  # of the iteration that is under way, and whole iterations

    def open(self, job, rank=0, accept_changes=False, **more):
        ids = [i for i, (_, row) in enumerate(self.files.by_id()) if name_of(row) in self.excluded]
        loader = MimoLoader(self.files.config(**self.options, exclude_samples=ids), job, rank, **more)
        if self.state and not more:
            loader.load_state_dict(json.loads(self.state), accept_changes=accept_changes)
        return loader

    def resume(self, job, rank):
        try:
            return self.open(job, rank, accept_changes=True)
        except ConfigError as error:
            assume("fewer than one global batch" not in str(error))
            raise
        except StateError as error:  # an edit has given a row the other side's hash
            crossing = json.loads(re.search(r"across the holdout.*(\[.*\])", str(error))[1])
            self.excluded |= {name_of(self.files.by_id()[i][1]) for i in crossing}
            return self.open(job, rank, accept_changes=True)

    def train(self, loader, count):
        rows, held_out, filters = self.files.by_id(), set(), "filter" in self.options["dataset"]
        if "holdout" in self.options["dataset"]:
            held_out = {name for batch in self.open(ONE, evaluation=True) for name in names_in(batch)}
        self.held_out |= held_out
        wanted = defaultdict(set)
        for dataset, row in rows:
            if (row["keep"] or not filters) and name_of(row) not in held_out | self.excluded:
                wanted[dataset].add(name_of(row))
        steps, batches = schedule_of(loader).steps(), loader.stream()
        for _ in range(count):
            step, batch = next(steps), next(batches)
            assert self.excluded or all(step.slots)
            if loader.role.module == "language":
                assert names_in(batch) == [name_of(rows[i][1]) for i in batch.sample_ids]
            for draw in (draw for slot in step.slots for draw in slot):
                dataset, name = rows[draw.sample_id][0], name_of(rows[draw.sample_id][1])
                assert name in wanted[dataset]
                self.passes[dataset, draw.pass_number][name] += 1
                self.last_rows[dataset, draw.pass_number] = wanted[dataset]
                self.iterations[name].append(self.done + 1)
                self.samples[dataset] += 1
            self.micro_batches += 1
            if self.micro_batches * 2 == self.options["global_batch_size"]:
                self.micro_batches, self.done = 0, self.done + 1
        self.state = json.dumps(loader.state_dict())


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
def test_each_pass_serves_each_row_that_stayed_once_and_none_that_is_held_out(data):
    dataset = {
        **data.draw(st.sampled_from([{}, {"filter": {"keep": True}}])),
        **data.draw(st.sampled_from([{}, {"holdout": 0.3}])),
        **data.draw(st.sampled_from([{}, {"weight": 1}])),
    }
    options = {"order": data.draw(st.sampled_from(ORDERS)), **data.draw(st.sampled_from(PLANS)), "dataset": dataset}
    options |= {"micro_batch_size": 2, "global_batch_size": 4, "pack_window": data.draw(st.integers(3, 40))}
    sizes = data.draw(st.sampled_from([{"a": [30]}, {"a": [14, 9, 12]}, {"a": [20, 11], "b": [24]}]))
    with tempfile.TemporaryDirectory() as folder:
        run, removed = Run(Files(folder, **sizes), {**options, "seq_length": 110, "cache_dir": f"{folder}/cache"}), []
        for _ in range(data.draw(st.integers(2, 5))):
            job = data.draw(st.sampled_from(LAYOUTS))
            run.train(run.resume(job, job.world_size - 1), data.draw(st.integers(0, 9)))
            # A file that is both edited and appended to, or moved, would count as a new one.
            for _ in range(data.draw(st.integers(0, 2))):
                change(run.files, data, removed)
                run.files.write()
                run.train(run.resume(ONE, 0), 0)
            if (size := data.draw(st.sampled_from([None, None, 2, 6]))) not in (None, run.options["global_batch_size"]):
                run.options["global_batch_size"], run.micro_batches = size, 0
                run.train(run.resume(ONE, 0), 0)
            run.options["seq_length"] += data.draw(st.sampled_from([0, 0, 9]))

        run.train(run.resume(ONE, 0), 1)
        finished = {name: max(p for own, p in [*run.passes, (name, 0)] if own == name) for name in run.files.rows}
        loader = run.open(ONE)  # which needs no flag
        while any(loader.stats()["run"][name]["passes"] < number + 2.5 for name, number in finished.items()):
            run.train(loader, 12)

        assert all(count == 1 for own in run.passes.values() for count in own.values())
        for name, last in finished.items():
            for number in range(last + 2):
                assert run.last_rows[name, number] <= set(run.passes[name, number])
            assert loader.stats()["run"][name]["samples"] == run.samples[name]
        assert not run.held_out & set(run.iterations)
        rows = run.files.by_id()
        for sample_id in data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=3, max_size=3)):
            assert loader.iterations_of(sample_id) == run.iterations[name_of(rows[sample_id][1])]
