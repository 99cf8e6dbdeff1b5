"""Sample id -> conversation, from storage formats and row schemas. Images stay encoded.

`locate` turns a path into shards, a `formats` module fetches a shard's rows by number, and a `schemas`
module turns a row into a `Conversation`. `dataset.Dataset` ties them together.
"""
