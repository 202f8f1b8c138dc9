import torch

from cramming_sas.model import SasP


class Scaled(SasP, name="scaled"):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.scale = torch.linspace(0.5, 1.5, config.hidden_size)

    def forward(self, x, context):
        return super().forward(x, context) * self.scale
