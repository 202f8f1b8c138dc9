# A fixed sample of BLiMP: 100 pairs from each of its 67 files. Pass its directory as task.validation_file.
task: {name: blimp, type: minimal_pairs, pairs_per_file: 100}
