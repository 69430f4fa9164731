"""What surrounds the network's logits: the slot's and the lists' terms, and the last correction."""

import torch
from torch import Tensor, nn

from esmm.nn.network import Logits
from esmm.nn.towers import Parts


class Correction(nn.Module):
    """The network adds to offsets: the additive model's logits, and the slot's term on the click.

    `blend` is [2, 3]: for click and for conversion, the weights of what the network adds, of the
    offsets and of a constant. Training doesn't use it; it is fitted afterwards, on held-out rows.
    """

    blend: Tensor
    of_lists: Tensor  # [width, 2]: what takes the lists' embeddings straight to the logits

    def __init__(self, slots: int, list_width: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.zeros(slots), requires_grad=slots > 1)
        self.register_buffer("blend", torch.tensor([[1.0, 1.0, 0.0]] * 2))
        self.register_buffer("of_lists", torch.zeros(list_width, 2))

    def offsets(self, additive: Tensor, slot: Tensor) -> Tensor:
        """[2, rows]."""
        if len(self.slots) == 1:
            return additive
        return torch.stack([additive[0] + self.slots[slot.long()], additive[1]])

    def with_lists(self, offsets: Tensor, pooled: Parts, members: int) -> Tensor:
        """[2, members, rows]. Where each tower has its own embeddings, the click's come first."""
        terms = torch.cat(list(pooled), dim=2) @ self.of_lists
        return offsets[:, None] + torch.stack([terms[:members, :, 0], terms[-members:, :, 1]])

    def forward(self, logits: Logits, offsets: Tensor) -> Tensor:
        """[2, members, rows]."""
        of_network, of_offsets, constant = self.blend[:, :, None, None].unbind(1)
        rest = torch.addcmul(constant, of_offsets - of_network, offsets[:, None])
        return torch.addcmul(rest, of_network, torch.stack(logits))
