"""The forward pass, from encoded rows to probabilities. Training, scoring and ONNX all run it.

It is a sequence of stages. Each reads some arrays of a `Blocks`, and fills in others. Stages use
only array functions that NumPy and PyTorch share, and leave seven operations to a `Backend`: NumPy
has Numba kernels for them, and PyTorch has differentiable tensor operations.

In shapes, `goals` are the tasks (click, conversion), `members` are the ensemble's networks, and
`outputs` are the scores (pctr, pcvr, pctcvr).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import mul
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Encoded, Rows
from esmm.features.encoder import UNKNOWN
from esmm.history.features import OUTDATED
from esmm.stages.architecture import Architecture

Array = Any  # a NumPy array or a PyTorch tensor, as the backend has them
LOWEST_LOGIT = -700  # so that exp stays finite in double precision


@dataclass(slots=True)
class Blocks:
    """A batch on its way through the stages. Embeddings are [members, rows, width]."""

    # The inputs. The encoder gives all but `folds`.
    codes: Array  # [rows, fields with one id]
    normal_scores: Array  # [rows, numbers], NaN where missing
    slots: Array  # [rows], the display position, from 0
    folds: Array  # [rows], which fold's target statistics each row uses; 0 in scoring
    lists: list[Any]  # for each embedding table of list fields, the codes and their weights
    list_totals: list[Array]  # for each table of lists, each list's total weight, [rows, fields]
    history: Array = None  # [rows, history features], if the model has them
    levels: Array = None  # [goals, rows], each goal's level at the row's time, if the model has one
    request: Array = None  # [rows, request features], if the model has them
    content: Array = None  # [rows, width], the additive model's content terms, if it has any

    is_blended: bool = False  # whether a row may be partly outdated, which none is in training

    # The stages add these.
    statistics: list[Array] = field(default_factory=list)  # each [rows, width]
    offsets: Array = None  # [goals, rows], the additive model's logits plus the position term
    vocabulary_codes: Array = None  # `codes` as given, which then become embedding rows
    numeric_inputs: Array = None  # [rows, width]
    id_embeddings: list[Array] | None = None
    list_embeddings: list[Array] | None = None
    logits: Sequence[Array] = ()  # for each goal, [members, rows]
    extra_head: Array = None  # a further network output, which only some methods' losses use
    tree_logits: Array = None  # [goals, rows], the trees' share of each logit
    probabilities: Array = None  # [outputs, rows]

    # If training sets this to N, the CVR tower runs on only the first N rows, to save time.
    leading_rows: int | None = None
    # If training sets this, only that goal's logits are needed.
    only_goal: int | None = None

    @property
    def embeddings(self) -> list[Array]:
        return [*(self.id_embeddings or ()), *(self.list_embeddings or ())]

    @classmethod
    def of(
        cls,
        encoded: Encoded,
        rows: Rows,
        folds: NDArray[np.uint8] | None = None,
        *,
        mean: bool,
        take: Callable[[NDArray[Any]], Array] | None = None,
    ) -> "Blocks":
        """Make a batch from `rows` of `encoded`.

        Args:
            folds: the fold of every row of `encoded`. Only training gives it.
            mean: whether to scale each list's weights to add up to one, for mean pooling.
            take: selects `rows` from an array, in place of NumPy's `take`.
        """
        take = take or (lambda array: array.take(rows, axis=0))
        taken = [table.take(rows, mean=mean) for table in encoded.lists]
        return cls(
            take(encoded.codes),
            take(encoded.numbers),
            take(encoded.slots),
            np.zeros(len(rows), np.uint8) if folds is None else take(folds),
            [lists for lists, _ in taken],
            [totals for _, totals in taken],
            None if encoded.history is None else take(encoded.history),
            None if encoded.levels is None else take(encoded.levels).T,
            None if encoded.request is None else take(encoded.request),
        )


class Backend(Protocol):
    """An array library, with a model's weights in it."""

    xp: ModuleType  # numpy or torch
    architecture: Architecture

    @property
    def position_terms(self) -> Array:
        """[slots]: what each slot adds to the click's logit."""

    @property
    def calibration(self) -> Array:
        """[goals, 3]: the weights of (logit - offset) and of the offset, and a bias."""

    def look_up_statistics(self, codes: Array, blocks: Blocks) -> tuple[Array, Array, Array]:
        """Return the towers' extra inputs, the additive logits and each id's embedding row."""

    def history_terms(self, features: Array) -> Array:
        """The history features times their coefficients, [2 * goals, rows]."""

    def embed_ids(self, codes: Array) -> list[Array]: ...

    def embed_lists(self, lists: list[Any]) -> list[Array]: ...

    def list_terms(self, embeddings: Array) -> Array:
        """The lists' linear term in each logit, [goals, members, rows]."""

    def towers(self, blocks: Blocks, offsets: Array) -> tuple[Sequence[Array], Array]:
        """The network's logits with `offsets` added, and its extra head if it has one."""

    def trees(self, inputs: Array) -> Array:
        """The trees' leaves and their linear term, [goals, rows], from `tree_inputs`."""


Stage = Callable[[Backend, Blocks], None]


def additive_model(backend: Backend, blocks: Blocks) -> None:
    """Look up each value's coefficients and target encodings, and add the coefficients up.

    Where events have put a row's ids out of date, the towers get them as unknown, and the logit
    moves towards the one without them.
    """
    xp, architecture, codes = backend.xp, backend.architecture, blocks.codes
    blocks.vocabulary_codes = codes
    if architecture.history:
        is_hidden = xp.asarray(architecture.is_hidden_field, dtype=xp.bool, device=codes.device)
        blocks.codes = xp.where(is_hidden & (blocks.history[:, OUTDATED, None] > 0), UNKNOWN, codes)
    if architecture.statistics is None:
        shape = len(architecture.goals), codes.shape[0]
        blocks.offsets = xp.zeros(shape, dtype=xp.float32, device=codes.device)
        return
    # This replaces each vocabulary code by an embedding row, since rare ids have none of their own.
    inputs, blocks.offsets, blocks.codes = backend.look_up_statistics(blocks.codes, blocks)
    blocks.statistics += [blocks.content, inputs] if architecture.statistics.content else [inputs]
    if blocks.is_blended:
        _, with_ids, _ = backend.look_up_statistics(codes, blocks)
        blocks.offsets = with_ids + blocks.history[:, OUTDATED] * (blocks.offsets - with_ids)


def numeric_inputs(backend: Backend, blocks: Blocks) -> None:
    """Put the towers' numeric inputs side by side."""
    xp, architecture = backend.xp, backend.architecture
    is_missing = xp.isnan(blocks.normal_scores)
    parts = [xp.where(is_missing, 0, blocks.normal_scores)]  # a missing number is at the median
    if architecture.flagged_numbers:
        parts.append(xp.asarray(is_missing[:, architecture.flagged_numbers], dtype=xp.float32))
    parts += blocks.statistics
    if architecture.pools_by_mean:  # a mean loses the list's length, so that is an input too
        parts += [xp.log1p(totals) for totals in blocks.list_totals]
    if architecture.request:
        parts.append(xp.asarray(blocks.request, dtype=xp.float32))
    if architecture.history:
        # The towers get only whether the ids are hidden, since training has nothing in between.
        history = xp.asarray(blocks.history, dtype=xp.float32)
        parts += [
            history[:, :OUTDATED],
            xp.sign(history[:, OUTDATED, None]),
            history[:, OUTDATED + 1 :],
        ]
    blocks.numeric_inputs = xp.concatenate(parts, axis=1)


def history_terms(backend: Backend, blocks: Blocks) -> None:
    """Add the history's linear terms, which are larger where ids are hidden."""
    if (history := backend.architecture.history) and history.coefficients:
        features, goals = (
            blocks.numeric_inputs[:, -history.width :],
            len(backend.architecture.goals),
        )
        terms = backend.history_terms(features)
        shown, hidden = terms[:goals], terms[goals:]
        blocks.offsets = blocks.offsets + shown + blocks.history[:, OUTDATED] * (hidden - shown)


def position(backend: Backend, blocks: Blocks) -> None:
    """Add the slot's term to the click's offset."""
    if backend.architecture.encoder.slots > 1:
        xp, offsets = backend.xp, blocks.offsets
        terms = backend.position_terms[xp.asarray(blocks.slots, dtype=xp.int64)]
        blocks.offsets = xp.concatenate([offsets[:1] + terms, offsets[1:]])


def embeddings(backend: Backend, blocks: Blocks) -> None:
    """Look up and pool the embeddings, unless a training step has already filled them in."""
    if blocks.id_embeddings is None:
        blocks.id_embeddings = backend.embed_ids(blocks.codes)
    if blocks.list_embeddings is None:
        blocks.list_embeddings = backend.embed_lists(blocks.lists)


def network(backend: Backend, blocks: Blocks) -> None:
    """Run the towers, which learn what the offsets and the lists' linear term miss."""
    offsets = blocks.offsets[:, None]  # [goals, 1, rows], the same for all members
    if blocks.levels is not None:
        offsets = offsets + blocks.levels[:, None]
    if blocks.list_embeddings:
        pooled = backend.xp.concatenate(blocks.list_embeddings, axis=2)
        offsets = offsets + backend.list_terms(pooled)
    blocks.logits, blocks.extra_head = backend.towers(blocks, offsets)


def trees(backend: Backend, blocks: Blocks) -> None:
    """Run the trees, if validation kept any. They take their share of the position term too."""
    if (fitted := backend.architecture.trees) is None:
        return
    xp = backend.xp
    blocks.tree_logits = logits = backend.trees(tree_inputs(xp, blocks))
    if backend.architecture.encoder.slots > 1:
        terms = backend.position_terms[xp.asarray(blocks.slots, dtype=xp.int64)]
        blocks.tree_logits = xp.concatenate(
            [logits[:1] + float(fitted.shares[0]) * terms, logits[1:]]
        )


def tree_inputs(xp: ModuleType, blocks: Blocks) -> Array:
    codes = xp.asarray(blocks.vocabulary_codes, dtype=xp.float32)
    return xp.concatenate([blocks.numeric_inputs, codes], axis=1)


def probabilities(backend: Backend, blocks: Blocks) -> None:
    """Calibrate and blend the logits, average the rates over the ensemble, and form pCTR * pCVR."""
    xp, architecture = backend.xp, backend.architecture
    # In double precision, equal logits give equal scores wherever in a batch they stand.
    logits = xp.asarray(xp.stack(blocks.logits), dtype=xp.float64)  # [goals, members, rows]
    offsets, weights = blocks.offsets[:, None], backend.calibration[:, :, None, None]
    # A change of level must come through in full, so calibration doesn't weigh it.
    levels = 0 if blocks.levels is None else blocks.levels[:, None]
    of_network = logits - offsets - levels
    logits = weights[:, 0] * of_network + weights[:, 1] * offsets + weights[:, 2] + levels
    if blocks.tree_logits is not None:  # the weights above have left room for them
        logits = logits + blocks.tree_logits[:, None]
    rates = (1 / (1 + xp.exp(-logits.clip(LOWEST_LOGIT)))).sum(axis=1) / architecture.members
    products = [reduce(mul, (rates[goal] for goal in out.factors)) for out in architecture.outputs]
    blocks.probabilities = xp.asarray(xp.stack(products), dtype=xp.float32)


def value(backend: Backend, blocks: Blocks) -> None:
    """Add two outputs: a conversion's mean amount, and that times pCTCVR."""
    if (model := backend.architecture.value) is not None:
        xp, rates = backend.xp, blocks.probabilities
        amounts = model.amounts(xp, blocks.vocabulary_codes, blocks.normal_scores)
        amounts = xp.asarray(amounts, dtype=xp.float32)
        pctcvr = rates[len(backend.architecture.goals)]
        blocks.probabilities = xp.concatenate([rates, xp.stack([amounts, amounts * pctcvr])])


# These stages need no gradients, so on a CPU they run in NumPy even during training.
LOOK_UP: tuple[Stage, ...] = (additive_model, numeric_inputs, history_terms)
# These follow LOOK_UP. Training computes the loss from their logits.
LOGITS: tuple[Stage, ...] = (position, embeddings, network)
# Scoring runs LOOK_UP and then these.
SCORE: tuple[Stage, ...] = (*LOGITS, trees, probabilities, value)


def run(stages: Iterable[Stage], backend: Backend, blocks: Blocks) -> Blocks:
    for stage in stages:
        stage(backend, blocks)
    return blocks
