"""From the towers' logits to the model's."""

import torch
from torch import Tensor, nn

from esmm.nn.network import Logits


class Correction(nn.Module):
    """The towers add to the additive model's logits, and the slot to the click's.

    `blend` is [2, 3]: for click and for conversion, the weights of the towers, of the rest and of
    a constant. It is (1, 1, 0) in training, and is then fitted on held-out rows.
    """

    blend: Tensor

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.zeros(slots), requires_grad=slots > 1)
        self.register_buffer("blend", torch.tensor([[1.0, 1.0, 0.0]] * 2))

    def rest(self, additive: Tensor, slot: Tensor) -> Tensor:
        """All but the towers' part, [2, rows]."""
        if len(self.slots) == 1:
            return additive
        return torch.stack([additive[0] + self.slots[slot], additive[1]])

    def forward(self, towers: Logits, additive: Tensor, slot: Tensor) -> Logits:
        of_towers, of_rest, constant = self.blend.T[:, :, None]
        rest = torch.addcmul(constant, of_rest, self.rest(additive, slot))
        return Logits(*torch.addcmul(rest[:, None], of_towers[:, None], torch.stack(towers)))
