"""Samples -> a rank's tensors.

`SampleReader.read`, in `sample`, is a sample's way from its row to its tokens. `routing` says what a rank's modules
take, and `collate` lays samples out in `rows`, under the names of one of the `formats`.
"""
