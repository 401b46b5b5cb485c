"""Infrastructure for every package: hardware, errors, settings, files, the cache, progress."""
