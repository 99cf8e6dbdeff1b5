"""Small tools that know no stage: digests, atomic writes, locks, threads, colour modes and finding plug-in files."""
