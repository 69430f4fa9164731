"""The forward pass's operations in PyTorch: for training, for ONNX, and for the rarer networks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from esmm.features.encoded import Ragged
from esmm.nn.defaults import pytorch_defaults
from esmm.nn.embeddings import Bags, Embeddings
from esmm.nn.goals import GoalTowers
from esmm.nn.methods import METHODS
from esmm.nn.network import ESMMNetwork
from esmm.stages.architecture import Architecture
from esmm.stages.forward import SCORE, Blocks, run
from esmm.stages.statistics import TABLES, TargetStatistics
from esmm.stages.terms import EDGES, crossed_codes
from esmm.stages.trees import Trees

Floats = NDArray[np.float32]
ToTensor = Callable[[NDArray[Any]], Tensor]


class TorchBackend(nn.Module):
    """It starts from a copy of `weights` or, if there are none yet, from random ones.

    Its `state_dict` has the names under which a model file stores the weights.
    """

    xp: ModuleType = torch
    calibration: Tensor  # fitted after training, on held-out rows
    list_gains: (
        Tensor  # [the lists' embeddings side by side, goals]; 0 unless a stored model has them
    )
    history_coefficients: Tensor

    @pytorch_defaults()
    def __init__(self, architecture: Architecture, weights: Mapping[str, Floats]) -> None:
        super().__init__()
        self.architecture = architecture
        settings, encoder, goals = architecture.settings, architecture.encoder, architecture.goals
        self.statistics = architecture.statistics and TensorStatistics(architecture.statistics)
        self.forest = architecture.trees and TensorTrees(architecture.trees)
        self.position_terms = nn.Parameter(torch.zeros(encoder.slots), encoder.slots > 1)
        self.register_buffer("calibration", torch.tensor([[1.0, 1.0, 0.0]] * len(goals)))
        self.register_buffer("list_gains", torch.zeros(encoder.list_width, len(goals)))
        coefficients = architecture.history.coefficients if architecture.history else []
        self.register_buffer("history_coefficients", torch.tensor(coefficients), persistent=False)

        network = METHODS[settings.method].network
        sizes = [size for table in architecture.tables for size in table.sizes]
        dims, keys = [f.dim for f in encoder.fields], [f.table for f in encoder.fields]
        with torch.random.fork_rng(devices=[]):  # this leaves the caller's own seed alone
            torch.default_generator.manual_seed(settings.seed)
            embeddings = Embeddings(sizes, dims, architecture.members * network.COPIES, keys)
            self.network = network(
                embeddings, architecture.numeric_width, settings.hidden, settings.dropout
            )
            widths = [embeddings.width + architecture.numeric_width, *settings.hidden]
            self.goal_towers = GoalTowers(goals, widths, architecture.members, settings.dropout)
        self.id_tables = embeddings.tables[: architecture.id_tables]
        self.list_tables = embeddings.tables[architecture.id_tables :]
        if weights:
            self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        self.eval()

    @pytorch_defaults()
    @torch.inference_mode()
    def score(self, blocks: Blocks) -> Floats:
        """Finish the forward pass for rows that NumPy has looked up. Returns [outputs, rows]."""
        return np.asarray(run(SCORE, self, as_tensors(blocks)).probabilities.numpy())

    def look_up_statistics(self, codes: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor, Tensor]:
        assert self.statistics is not None
        return self.statistics.forward(codes, blocks.normal_scores, blocks.folds, blocks.content)

    def history_terms(self, features: Tensor) -> Tensor:
        return (features @ self.history_coefficients).T

    def id_bags(self, codes: Tensor) -> list[Bags]:
        """The codes that each table of single ids looks up."""
        return [Bags(part) for part in codes.split([t.fields for t in self.id_tables], dim=1)]

    def embed_ids(self, codes: Tensor) -> list[Tensor]:
        pairs = zip(self.id_tables, self.id_bags(codes), strict=True)
        return [table.embed(bags) for table, bags in pairs]

    def embed_lists(self, lists: list[Bags]) -> list[Tensor]:
        return [table.embed(bags) for table, bags in zip(self.list_tables, lists, strict=True)]

    def list_terms(self, embeddings: Tensor) -> Tensor:
        # Where each tower has embeddings of its own, each goal reads its own copy.
        copies = (embeddings @ self.list_gains).split(self.architecture.members)
        goals = range(len(self.architecture.goals))
        return torch.stack([copies[goal % len(copies)][:, :, goal] for goal in goals])

    def towers(self, blocks: Blocks, offsets: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
        parts = self.network.parts(blocks.embeddings, blocks.numeric_inputs)
        if blocks.only_goal is not None and type(self.network) is ESMMNetwork:
            towers = [self.network.ctr_tower, self.network.cvr_tower, *self.goal_towers.towers]
            return list(towers[blocks.only_goal].forward(parts) + offsets), None
        logits, extra_head = self.network.heads(parts, offsets, blocks.leading_rows)
        return [*logits, *self.goal_towers.forward(parts, offsets, blocks.leading_rows)], extra_head

    def trees(self, inputs: Tensor) -> Tensor:
        assert self.forest is not None
        return self.forest.forward(inputs)


def as_tensors(blocks: Blocks) -> Blocks:
    """Convert the blocks that the stages after the look-up read."""
    names = (
        "codes",
        "vocabulary_codes",
        "slots",
        "offsets",
        "numeric_inputs",
        "levels",
        "normal_scores",
    )
    arrays = {name: array for name in names if (array := getattr(blocks, name)) is not None}
    to_tensor = torch.from_numpy
    tensors: dict[str, Any] = {name: to_tensor(array) for name, array in arrays.items()}
    return replace(blocks, **tensors, lists=[as_bags(lists, to_tensor) for lists in blocks.lists])


def as_bags(lists: Ragged, to_tensor: ToTensor) -> Bags:
    arrays = lists.codes, lists.offsets, lists.weights, lists.owners
    return Bags._make(None if array is None else to_tensor(array) for array in arrays)


class TensorStatistics(nn.Module):
    """`TargetStatistics.look_up` in tensor operations, for a GPU and for ONNX.

    On the CPU its tensors share their memory with the arrays.
    """

    edges: Tensor
    binned: Tensor
    pairs: Tensor
    starts: Tensor
    intercepts: Tensor
    coefficients: Tensor
    target_encodings: Tensor
    embedding_index: Tensor

    def __init__(self, statistics: TargetStatistics) -> None:
        super().__init__()
        self.content_logits = statistics.content_logits
        arrays = {name: getattr(statistics, name) for name in TABLES} | {"edges": EDGES}
        arrays |= {name: getattr(statistics.terms, name) for name in ("binned", "pairs", "starts")}
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def forward(
        self, codes: Tensor, scores: Tensor, folds: Tensor, content: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        folds, (fold_tables, goals) = folds.long(), self.intercepts.shape
        entries = (self._term_codes(codes, scores) + self.starts) * fold_tables + folds[:, None]
        field_entries = entries[:, : codes.shape[1]]
        coefficients, intercepts = self.coefficients.flatten(0, 1)[entries], self.intercepts[folds]
        mean, variance = coefficients.sum(dim=1).chunk(2, dim=1)
        logits = (intercepts + mean + self.content_logits(content)) * (
            1 + math.pi / 8 * variance
        ).rsqrt()
        encodings = self.target_encodings.flatten(0, 1)[field_entries].flatten(1)
        inputs = [coefficients[:, :, :goals].flatten(1), encodings, logits - intercepts]
        return torch.cat(inputs, dim=1), logits.T, self.embedding_index.flatten()[field_entries]

    def _term_codes(self, codes: Tensor, scores: Tensor) -> Tensor:
        edges_below = (scores[:, :, None] > self.edges).sum(dim=2)
        bins = self.binned[edges_below.masked_fill(scores.isnan(), len(self.edges))]
        simple = torch.cat([codes.long(), bins.flatten(1)], dim=1)
        if not len(self.pairs):
            return simple
        first, second, buckets, stride = self.pairs.T
        one, other = simple.index_select(1, first), simple.index_select(1, second)
        return torch.cat([simple, crossed_codes(one, other, stride, buckets)], dim=1)


class TensorTrees(nn.Module):
    """`Trees` in tensor operations. All rows descend all trees together."""

    roots: Tensor
    goals: Tensor  # [trees, goals], one-hot
    tested: Tensor
    first_child: Tensor
    low: Tensor
    high: Tensor
    values: Tensor
    linear: Tensor

    def __init__(self, trees: Trees) -> None:
        super().__init__()
        roots, depths, goals = trees.roots.T.astype(np.int64)
        (tested, first_child), (low, high) = trees.links.T.astype(np.int64), trees.bounds.T
        arrays = {"roots": roots, "goals": np.eye(len(trees.shares), dtype=np.float32)[goals]}
        arrays |= {"tested": tested, "first_child": first_child, "low": low, "high": high}
        for name, array in (arrays | {"values": trees.values, "linear": trees.linear}).items():
            self.register_buffer(name, torch.tensor(array), persistent=False)
        self.depth = int(depths.max(initial=0))

    def forward(self, inputs: Tensor) -> Tensor:
        nodes = self.roots.expand(inputs.shape[0], -1)
        for _ in range(self.depth):
            value = inputs.gather(1, self.tested[nodes])
            is_outside = (value <= self.low[nodes]) | (value > self.high[nodes])
            nodes = self.first_child[nodes] + is_outside.long()
        return (self.values[nodes] @ self.goals + inputs[:, : len(self.linear)] @ self.linear).T
