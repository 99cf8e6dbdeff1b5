"""Sample ids -> micro-batches, and the position among them. No I/O: lengths come from the index."""
