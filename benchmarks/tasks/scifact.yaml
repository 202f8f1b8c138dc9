# SciFact (Wadden et al., 2020) in BEIR's layout, in data/tasks/ under the working directory.
# It trains on qrels/train.tsv, and scores on qrels/test.tsv.
task:
  name: scifact
  type: embedding
  train_file: data/tasks/scifact
  validation_file: data/tasks/scifact
  max_length: 256
