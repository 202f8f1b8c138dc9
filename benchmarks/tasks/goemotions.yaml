# GoEmotions (Demszky et al., 2020), in data/tasks/ under the working directory.
task:
  name: goemotions
  type: multi_label
  train_file: data/tasks/goemotions/train.tsv
  validation_file: data/tasks/goemotions/test.tsv
  column_names: [text, label, id]
  label_separator: ","
