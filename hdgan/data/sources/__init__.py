"""Caption sources. Each module reads one file format and yields rows; `hdgan.data.join` matches them to images."""
