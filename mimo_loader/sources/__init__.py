"""Row -> conversation. Its media are found, and stay encoded.

A `Catalog` joins a run's datasets, and each `Dataset` has an `Adapter`. That tells which column is what (`columns`),
has a module of `schemas` give the turns, reads those in any dialect (`turns`, `parts`), puts the media in their
places (`placing`), reads their times (`clips`), and judges whatever none of these has read (`leftovers`).
"""
