"""Device selection, coordination of a torchrun job's processes (ranks), and thread and process pools."""
