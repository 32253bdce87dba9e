"""The config file, the data converter and the store for large values."""
