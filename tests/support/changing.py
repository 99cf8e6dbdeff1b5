"""Datasets that a test changes between launches. Each row's answer names the row, whatever becomes of its file."""

import itertools
import json
import re
from pathlib import Path

from mimo_loader import MimoLoader
from support import loading
from support.loading import ONE


class Files:
    """`rows[dataset][file]` lists the rows that `write` stores."""

    def __init__(self, folder, **sizes):
        self.folder, self._names, self.rows = Path(folder), itertools.count(), {}
        for dataset, counts in sizes.items():
            self.rows[dataset] = {f"{10 * number + 10}.jsonl": self.new(count) for number, count in enumerate(counts)}
        self.write()

    def new(self, count):
        names = itertools.islice(self._names, count)
        return [{"question": "Q" * (1 + n * 7 % 13), "answer": f"#{n}#", "keep": n % 7 > 0} for n in names]

    def write(self):
        for path in self.folder.glob("*/*.jsonl"):
            if path.name not in self.rows.get(path.parent.name, ()):
                path.unlink()
        for dataset, files in self.rows.items():
            (self.folder / dataset).mkdir(parents=True, exist_ok=True)
            for name, rows in files.items():
                path, text = self.folder / dataset / name, "".join(json.dumps(row) + "\n" for row in rows)
                if not path.exists() or path.read_text() != text:
                    path.write_text(text)

    def config(self, dataset=(), **options):
        datasets = [{"path": f"{self.folder}/{name}/*.jsonl", "label": name, **dict(dataset)} for name in self.rows]
        return loading.config(dataset=datasets, **options)

    def by_id(self):
        """Each sample's dataset and row."""
        return [(name, row) for name, files in self.rows.items() for file in sorted(files) for row in files[file]]

    def launch(self, count, state=None, accept_changes=False, **options):
        """The names in the text that the model gets, and the state after them."""
        self.write()
        with MimoLoader(self.config(**options), ONE) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)), accept_changes=accept_changes)
            batches = loading.take(loader, count) if count is not None else list(loader)
            return [name for batch in batches for name in names_in(batch)], loader.state_dict()


def name_of(row):
    return int(row["answer"].split("#")[1])


def names_in(batch):
    return [int(name) for name in re.findall(r"#(\d+)#", loading.text(batch))]
