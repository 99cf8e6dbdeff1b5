"""Small tools that every stage uses: digests, atomic writes, locks, deadlines and the discovery of plug-in files."""
