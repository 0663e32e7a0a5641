"""The architectures of the published face recognizers in torch, and the functions that load their weight files."""
