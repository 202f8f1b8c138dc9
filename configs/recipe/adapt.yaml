# For `init=` with another project's masked LM, which selects it: a low rate, a short warmup and a linear decay.
train:
  lr: 1.0e-4
  lr_start: 0
  lr_peak_at: 0.06
  eps: 1.0e-6
  weight_decay: 0.01
  clip: 1.0
  mask_rate: 0.15
per_size:
  base: {train.batch_size: 128, train.batch_step: 32}
