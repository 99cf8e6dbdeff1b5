"""Storage formats. Each module here has `SUFFIXES` and `open_shard(file, cache)`."""
