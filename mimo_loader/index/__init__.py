"""The index: each sample's token counts, media shapes and usability, measured once and memory-mapped.

`scan` measures rows, `build` has that done once for each dataset, and `store` is the format on disk.
`selection` finds, before that, the rows that a filter and a `holdout` leave. All three read rows through `chunks`,
which keeps results by part.
"""
