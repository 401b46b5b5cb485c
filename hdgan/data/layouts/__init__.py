"""One reader per published dataset, `custom` for all other directories, and the registry of both and of plugins."""
