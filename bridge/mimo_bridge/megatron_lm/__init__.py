"""The loader inside Megatron-LM's own training loop, `megatron.training.pretrain`.

`loop` runs it with the guard on, `checks` compares its config with the loader's, `chunks` serves a virtual pipeline,
`mimo` prepares a model whose modules have ranks of their own, and `takeover` checks the order of a job that began on
Megatron-LM's sampler. `on_cpu` is that loop's part of `cpu_mode()`.
"""
