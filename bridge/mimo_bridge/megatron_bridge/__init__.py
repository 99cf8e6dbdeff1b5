"""The loader inside Megatron-Bridge's own training loops.

`loop` has `pretrain`, and runs the MIMO loop with the canonical communicator. `unsplit` runs the ordinary loop.
`checks` and `unsplit_checks` compare Bridge's config with the loader's, and `losses` keeps the mean loss exact in both.
Nothing imports Bridge until `pretrain` is called.
"""
