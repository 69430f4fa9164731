"""What surrounds the network's logits: the slot's term, and the last correction."""

import torch
from torch import Tensor, nn

from esmm.nn.network import Logits


class Correction(nn.Module):
    """The network adds to offsets: the additive model's logits, and the slot's term on the click.

    `blend` is [2, 3]: for click and for conversion, the weights of what the network adds, of the
    offsets and of a constant. Training doesn't use it; it is fitted afterwards, on held-out rows.
    """

    blend: Tensor

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.zeros(slots), requires_grad=slots > 1)
        self.register_buffer("blend", torch.tensor([[1.0, 1.0, 0.0]] * 2))

    def offsets(self, additive: Tensor, slot: Tensor) -> Tensor:
        """[2, rows]."""
        if len(self.slots) == 1:
            return additive
        return torch.stack([additive[0] + self.slots[slot.long()], additive[1]])

    def forward(self, logits: Logits, offsets: Tensor) -> Tensor:
        """[2, members, rows]."""
        of_network, of_offsets, constant = self.blend[:, :, None, None].unbind(1)
        rest = torch.addcmul(constant, of_offsets - of_network, offsets[:, None])
        return torch.addcmul(rest, of_network, torch.stack(logits))
