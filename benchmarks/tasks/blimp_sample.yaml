# A fixed sample of BLiMP, in data/tasks/ under the working directory: 100 pairs from each of its 67 files.
task:
  name: blimp
  type: minimal_pairs
  validation_file: data/tasks/blimp
  pairs_per_file: 100
