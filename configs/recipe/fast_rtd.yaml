# Ours: `fast` with replaced-token detection, for GLUE rather than for the masked-LM loss.
extends: fast
train: {detection_weight: 20}
