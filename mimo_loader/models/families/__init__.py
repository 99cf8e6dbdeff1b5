"""One file a family. Each has `family_for(processor)`, which gives its `Family` class, or None for another model."""
