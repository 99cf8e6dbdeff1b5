"""What `mimo_bridge` may import from `mimo_loader` besides its public names. Think twice before a list grows."""

import ast
from pathlib import Path

import mimo_bridge
import mimo_loader

INNER_NAMES = {
    "batch.routing": {"routes_of"},
    "common": {"patched"},
    "config.derived": {"datasets_of", "global_batch_size"},
    "config.secrets": {"hide"},
    "layout": {"LANGUAGE", "colocated_pairs", "routes"},
    "loader.internals": {"Request", "fill_passes", "restore", "truncate_like"},
    "loader.saved_states": {"BRIDGE_SUBFOLDER", "read_state", "saved_iterations"},
    "manifests": {"expand"},
    "models.processor": {"Processor", "encoder_key", "load_processor"},
    "workers.pool": {"START_UP_SECONDS"},
}
# `mimo-sft` is one of the project's commands. It may also use these, and all that the commands' flags are made of.
SFT_NAMES = {
    "common.atomic": {"atomic_write"},
    "common.hashing": {"digest"},
    "config.derived": {"has_holdout"},
    "config.secrets": {"bare"},
    "errors": {"MissingSplit"},
    "layout": {"DIMENSIONS", "IMAGES", "Role", "check_micro_batch", "encoders", "leads"},
    "loader.internals": {"schedule_of", "source_of"},
    "loader.saved_states": {"iteration_name"},
    "manifests.metadataset": {"is_metadataset"},
    "models.model_config": {"model_class", "towers_of"},
    "plan.past": {"Past"},
    "plan.state": {"upgrade"},
    "sample_source": {"distinct_labels"},
    "storage.splits": {"split_name"},
    "workers.process": {"exit_with_parent"},
}
SFT_MODULES = ("mimo_loader.cli.", "mimo_loader.config.base.")


def dotted(names):
    return {f"mimo_loader.{module}.{name}" for module, own in names.items() for name in own}


def imported_by(paths):
    names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    public = {f"mimo_loader.{name}" for name in mimo_loader.__all__}
    return {name for name in names if name.startswith("mimo_loader")} - public


def test_the_bridge_imports_only_public_names_and_the_listed_ones():
    package = Path(mimo_bridge.__file__).parent
    command = set(package.glob("sft/**/*.py"))
    assert imported_by(set(package.rglob("*.py")) - command) == dotted(INNER_NAMES)
    further = imported_by(command) - dotted(INNER_NAMES)
    assert {name for name in further if not name.startswith(SFT_MODULES)} == dotted(SFT_NAMES)
