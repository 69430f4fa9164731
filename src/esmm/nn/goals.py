"""ESMM for a tree of goals: each further goal has a tower on the same shared embeddings.

A goal is trained as the conversion is. Its parent's rate per impression takes the place of pCTR.
"""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn

from esmm.goals import FUNNEL, Goal, follows_click
from esmm.nn.losses import Losses, Targets, cross_entropy, logit_of_product
from esmm.nn.network import Heads, Logits, on_leading
from esmm.nn.towers import Parts, Tower


class GoalTowers(nn.Module):
    """The towers of the goals beyond the click and the conversion."""

    def __init__(
        self, goals: Sequence[Goal], widths: Sequence[int], members: int, dropout: float
    ) -> None:
        super().__init__()
        self.further = range(len(FUNNEL), len(goals))
        self.follow_click = [follows_click(goals, index) for index in self.further]
        self.towers = [Tower(widths, members, dropout) for _ in self.further]
        for index, tower in zip(self.further, self.towers, strict=True):
            self.add_module(str(index), tower)

    def forward(self, parts: Parts, offsets: Tensor, leading: int | None) -> list[Tensor]:
        """As `ESMMNetwork.heads`. A goal that needs no click gets a true logit for every row."""
        return [
            on_leading(tower, parts, leading if follows else None) + offsets[index]
            for index, tower, follows in zip(
                self.further, self.towers, self.follow_click, strict=True
            )
        ]


def further_losses(
    objective: Callable[[Heads, Targets], Losses],
    goals: Sequence[Goal],
    logits: Sequence[Tensor],
    labels: Sequence[Tensor],
) -> Iterator[Tensor]:
    """Each further goal's loss, [members, rows], from all goals' logits given their parents."""
    per_impression: list[Tensor] = []
    for index, (goal, logit) in enumerate(zip(goals, logits, strict=True)):
        if (parent := goal.parent) is None:
            per_impression.append(logit)
            if index >= len(FUNNEL):
                yield cross_entropy(logit, labels[index])
            continue
        is_parent = any(other.parent == index for other in goals)
        per_impression.append(
            logit_of_product(per_impression[parent], logit) if is_parent else logit
        )
        if index >= len(FUNNEL):
            heads = Heads(Logits(per_impression[parent], logit))
            losses = objective(heads, Targets(labels[parent], labels[index]))
            yield losses.conversion + losses.added
