"""The loader inside Megatron-LM's own training loop, `megatron.training.pretrain`.

`loop` runs it with the guard on, `checks` compares its config with the loader's, `ranks` finds the layout, `chunks`
serves a virtual pipeline, and `mimo` prepares a model whose modules have ranks of their own. `on_cpu` is that loop's
part of `cpu_mode()`.
"""
