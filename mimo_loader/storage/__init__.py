"""Bytes -> rows, as their format gives them. Nothing here knows what a row means.

`locate` turns a path into files, `file_set` opens them, a `formats` module fetches a file's rows by number, and `cache`
keeps what is derived from a file. All reads go through `files`.
"""
