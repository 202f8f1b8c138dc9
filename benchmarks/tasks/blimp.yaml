# BLiMP (Warstadt et al., 2020), in data/tasks/ under the working directory.
task:
  name: blimp
  type: minimal_pairs
  validation_file: data/tasks/blimp
