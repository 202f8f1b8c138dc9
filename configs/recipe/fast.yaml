# Ours: more from the same budget, with one setting for every block. docs/results.md has the evidence.
model: {positions: rotary, rotary_base: 100000, neighbours: 2}
train:
  lr: 5.0e-3
  muon_factor: 2.2
  lr_start: 0
  lr_peak_at: 0.02
  lr_hold: 0.25
  mask_rate: 0.3
  batch_full_at: 0.3
glue: {pooling: mean}
per_size:
  tiny: {train.batch_step: 32, glue.lr: 1.0e-3}
  small: {glue.lr: 4.0e-4}  # between tiny's and the paper's, not tuned
