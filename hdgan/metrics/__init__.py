"""One file per metric: features or pixels in, numbers out."""
