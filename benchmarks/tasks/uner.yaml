# Universal NER, English EWT (Mayhew et al., 2024), in data/tasks/ under the working directory.
task:
  name: uner
  type: token_classification
  train_file: data/tasks/uner/en_ewt-ud-train.iob2
  validation_file: data/tasks/uner/en_ewt-ud-dev.iob2
