"""One reader for each file format, which corpora, tasks and `predict` share."""
