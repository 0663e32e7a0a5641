"""The prepared set and the cache, on disk.

A prepared set is the directory that `m2fpa-bench prepare` writes: the aligned face crops of a dataset (`shard`), a
table with a row for each image (`prepared`), and the settings that produced them (`manifest`). `migrations` reads
earlier formats. `copies` and `signatures` detect duplicate photographs, and `cache` stores computed arrays.
"""
