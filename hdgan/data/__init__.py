"""Dataset readers, split assignment, the memory-mapped dataset and batch sampling."""
