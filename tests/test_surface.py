"""The names, parameters, config keys and flags that the user docs show. The fixture may grow, but no line may change.

Only the defaults of `WorkerConfig` may move, since they change no batch.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import mimo_bridge
import mimo_loader
from mimo_bridge.sft import main as sft
from mimo_loader.cli import main as cli
from mimo_loader.trainers import weighted_loss
from mimo_loader.trainers.lightning import MimoDataModule
from mimo_loader.trainers.transformers import MimoTrainer

ROOT = Path(__file__).parents[1]
USER_PAGES = [
    ROOT / "README.md",
    *(p for p in ROOT.glob("docs/*.md") if p.stem not in ("architecture", "contributing")),
]
CONFIG_METHODS = ("from_dict", "from_yaml", "to_dict", "to_yaml")

# Each of these yields pairs: a word that the docs would show, and its line in the fixture.


def parameters(name, function):
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "self" and p.kind != p.VAR_KEYWORD]
    for place, parameter in enumerate(own):
        where = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else place
        yield parameter.name, f"{name} [{where}] {parameter.replace(annotation=parameter.empty)}"


def members(kind):
    for member, item in inspect.getmembers(kind):
        if not member.startswith("_") and (inspect.isroutine(item) or isinstance(item, property)):
            yield member, f"{kind.__name__}.{member}"
            if inspect.isroutine(item):
                yield from parameters(f"{kind.__name__}.{member}", item)


def keys(config):
    for field in dataclasses.fields(config):
        default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
        yield field.name, f"{config.__name__} [keyword] {field.name}{default}"


def flags():
    commands = {"mimo-sft": sft.make_parser(), **cli.make_parser()._subparsers._group_actions[0].choices}
    by_command = {name: set(parser._option_string_actions) - {"-h", "--help"} for name, parser in commands.items()}
    shared = set.intersection(*by_command.values())
    yield from ((flag, f"every command {flag}") for flag in shared)
    for name, own in by_command.items():
        yield from ((flag, f"{name} {flag}") for flag in own - shared)


def surface():
    for name in mimo_loader.__all__:
        value = getattr(mimo_loader, name)
        yield name, name
        if inspect.isfunction(value):
            yield from parameters(name, value)
        elif issubclass(value, mimo_loader.MimoLoaderError):
            yield name, f"{name} is a MimoLoaderError"
        elif name == "Batch":
            attributes = [*value.__annotations__, *vars(value)]
            yield from ((word, f"Batch.{word}") for word in attributes if not word.startswith("_"))
        elif name == "ModuleParallelism":
            yield from keys(value)
        elif name.endswith("Config"):
            yield from keys(value)
            yield from ((word, f"{name}.{word}") for word in CONFIG_METHODS if hasattr(value, word))
        else:
            yield from parameters(name, value.__init__)
            yield from members(value)
    yield from ((name, f"mimo_bridge.{name}") for name in mimo_bridge.__all__)
    yield from parameters("mimo_bridge.pretrain", mimo_bridge.pretrain)  # the others have Megatron's own
    for adapter in (weighted_loss, MimoTrainer, MimoDataModule):
        yield adapter.__name__, adapter.__name__
        yield from parameters(adapter.__name__, adapter.__init__ if inspect.isclass(adapter) else adapter)
    yield from flags()


def test_the_fixture_pins_what_the_user_docs_show():
    words = {word for page in USER_PAGES for word in re.findall(r"--[\w-]+|\w+", page.read_text())}
    shown = {line for word, line in surface() if word in words}
    pinned = set((ROOT / "tests" / "fixtures" / "surface.txt").read_text().splitlines())
    assert sorted(pinned - shown) == [], "programs rely on these; keep them in the code and in the docs"
    assert sorted(shown - pinned) == [], "add these to the fixture, if they are meant to be kept for good"


def test_the_packages_have_few_names_and_ship_their_types():
    assert len(mimo_loader.__all__) <= 20
    assert all(Path(package.__file__).with_name("py.typed").exists() for package in (mimo_loader, mimo_bridge))


def test_the_reference_has_every_name():
    page = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in mimo_loader.__all__ + mimo_bridge.__all__ if f"`{name}" not in page] == []


def test_every_public_class_and_method_has_a_docstring():
    values = [getattr(mimo_loader, name) for name in mimo_loader.__all__]
    members = [item for value in values for name, item in vars(value).items() if not name.startswith("_")]
    members = [item for item in members if inspect.isroutine(item) or isinstance(item, property)]
    assert [item for item in values + members if not item.__doc__] == []


def test_no_test_file_imports_another():
    imports_a_test = re.compile(r"^\s*(from|import) .*\btest_", re.MULTILINE)
    importers = [path.name for path in ROOT.glob("tests/**/*.py") if imports_a_test.search(path.read_text())]
    assert importers == [], "move what they share into tests/support"
