"""Splitting each score's logit exactly among the user's columns.

A row is compared with a reference row, whose inputs are all 0: its ids are unknown, its numbers are
at their medians, and its history is average. Linear parts are split by their terms. Wherever a
function is applied, as in a ReLU or an ensemble's mean, its inputs' contributions are multiplied by
its slope between the reference and the row. That is DeepLIFT's rescale rule (Shrikumar et al., ICML
2017), and it leaves no remainder.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from esmm.errors import SettingsError
from esmm.explanation.sources import Sources
from esmm.features.encoded import Encoded, chunks
from esmm.features.encoder import UNKNOWN
from esmm.history.features import OUTDATED
from esmm.model.model import SCORING_ROWS, Model
from esmm.stages import forward
from esmm.stages.forward import Blocks
from esmm.stages.numpy_backend import METHODS, tower_names

TINY = 1e-6

Floats = NDArray[np.float64]  # contributions are [..., rows, sources], with the base first


class Explainer:
    def __init__(self, model: Model) -> None:
        if model.settings.method not in METHODS:
            raise SettingsError(
                f"The method {model.settings.method} has a network that can't be explained. These "
                f"methods can be: {', '.join(METHODS)}."
            )
        self.model, self.architecture = model, model.architecture
        self.sources = Sources(self.architecture)

    def contributions(self, encoded: Encoded) -> Iterator[Floats]:
        """Yield [outputs, rows, sources], which add up to a rate's logit or an amount's log."""
        for chunk in chunks(encoded.rows, SCORING_ROWS):
            blocks = self.model.look_up(encoded, np.arange(chunk.start, chunk.stop))
            forward.embeddings(self.model.backend, blocks)
            yield np.stack(self._of_outputs(blocks))

    def _of_outputs(self, blocks: Blocks) -> list[Floats]:
        architecture, additive = self.architecture, self._additive(blocks, hides_ids=True)
        offsets, trees = self._offsets(blocks, additive), self._trees(blocks)
        logits = [
            self._of_goal(blocks, goal, additive, offsets[goal], trees[goal])
            for goal in range(len(architecture.goals))
        ]
        log_rates = [_applied(_log_sigmoid, each) for each in logits]
        products = [
            np.sum([log_rates[goal] for goal in output.factors], axis=0)
            for output in architecture.outputs[len(logits) :]
        ]
        results = logits + [_applied(_logit_of_exp, each) for each in products]
        if (value := architecture.value) is not None:
            factors = value.log_factors(np, blocks.vocabulary_codes, blocks.normal_scores)
            amount = factors @ self.sources["value_terms"]
            amount[:, 0] += value.scale[0]
            results += [amount, amount + products[0]]
        return results

    def _additive(self, blocks: Blocks, *, hides_ids: bool) -> Floats:
        """Each goal's additive logit, less its intercept."""
        architecture, codes, goals = (
            self.architecture,
            blocks.vocabulary_codes,
            len(self.model.goals),
        )
        if (statistics := architecture.statistics) is None:
            return np.zeros((goals, len(codes), len(self.sources.all)))
        if hides_ids and architecture.history:
            is_hidden = np.array(architecture.is_hidden_field, bool) & (
                blocks.history[:, OUTDATED, None] > 0
            )
            codes = np.where(is_hidden, UNKNOWN, codes)
        entries = statistics.terms.codes(codes, blocks.normal_scores) + statistics.terms.starts
        means, variances = np.split(statistics.coefficients[entries, 0].transpose(2, 0, 1), 2)
        variance = variances.sum(axis=2, keepdims=True, dtype=float) + 1e-30
        shrinkage = 1 / np.sqrt(1 + np.pi / 8 * variance)
        # Uncertainty pulls the intercept towards 0, and each term answers for its own variance.
        pull = statistics.intercepts[0, :, None, None] * (shrinkage - 1) * variances / variance
        starts = np.cumsum([0, *(term.source.width(goals) for term in statistics.content)])[:-1]
        content = [shrinkage * blocks.content[:, s : s + goals].T[:, :, None] for s in starts]
        terms = np.concatenate([shrinkage * means + pull, *content], axis=2)
        return np.asarray(terms @ self.sources["terms"])

    def _offsets(self, blocks: Blocks, additive: Floats) -> Floats:
        """The additive model's logits, with the history's linear terms and the position's."""
        architecture, offsets = self.architecture, additive.copy()
        if history := architecture.history:
            outdated = blocks.history[:, OUTDATED, None]
            if blocks.is_blended:
                offsets += (1 - outdated) * (self._additive(blocks, hides_ids=False) - additive)
            shown, hidden = np.split(np.array(history.coefficients).T[:, None], 2)
            terms = (shown + outdated * (hidden - shown)) * blocks.numeric_inputs[
                :, -history.width :
            ]
            offsets += terms @ self.sources["history"]
        if architecture.statistics:
            offsets[:, :, 0] += architecture.statistics.intercepts.T
        offsets[0] += self._position(blocks)
        return offsets

    def _position(self, blocks: Blocks) -> Floats:
        return np.asarray(
            self.model.weights["position_terms"][blocks.slots, None] * self.sources["position"]
        )

    def _trees(self, blocks: Blocks) -> Floats:
        """The trees' leaves, and their share of the position term."""
        shape = len(self.model.goals), len(blocks.slots), len(self.sources.all)
        if (trees := self.architecture.trees) is None:
            return np.zeros(shape)
        by_input, of_reference = trees.leaf_changes(forward.tree_inputs(np, blocks))
        contributions = (by_input @ self.sources["tree_inputs"]).astype(float)
        contributions[:, :, 0] += of_reference[:, None]
        contributions[0] += trees.shares[0] * self._position(blocks)
        return contributions

    def _of_goal(
        self, blocks: Blocks, goal: int, additive: Floats, offsets: Floats, trees: Floats
    ) -> Floats:
        """Follow `stages.forward.probabilities`, from each member's logit to that of their mean."""
        architecture, weights, sources = self.architecture, self.model.weights, self.sources
        of_network, of_offset, bias = weights["calibration"][goal].tolist()
        numbers = blocks.numeric_inputs[None].repeat(architecture.members, axis=0)
        inputs = np.concatenate([*blocks.embeddings, numbers], axis=2)  # [members, rows, width]
        slopes, of_reference = self._tower(goal, inputs)
        first_number = inputs.shape[2] - numbers.shape[2]
        slopes[:, :, first_number - len(weights["list_gains"]) : first_number] += weights[
            "list_gains"
        ][:, goal]
        slopes *= of_network
        if architecture.trees:
            slopes[:, :, first_number:] += architecture.trees.linear[:, goal]
        shared = of_offset * offsets + trees
        if blocks.levels is not None:
            shared += blocks.levels[goal, :, None] * sources["level"]

        references = of_network * of_reference + bias + shared[:, 0]  # [members, rows]
        logits = references + (slopes * inputs).sum(axis=2, dtype=float) + shared[:, 1:].sum(axis=1)
        rate, reference_rate = (_sigmoid(each).mean(axis=0) for each in (logits, references))
        base, mean_logit = _logit(reference_rate), _logit(rate)
        shares = (
            _slope(_sigmoid, logits, references) / _slope(_sigmoid, mean_logit, base) / len(logits)
        )
        slopes *= shares[:, :, None]
        result = (
            shares.sum(axis=0)[:, None] * shared
            + (slopes * inputs).sum(axis=0) @ sources["tower_inputs"]
        )
        for place, of_logit in zip(sources.logit_inputs, additive, strict=False):
            result += slopes[:, :, place].sum(axis=0)[:, None] * of_logit
        result[:, 0] = base
        return np.asarray(result)

    def _tower(self, goal: int, inputs: NDArray[np.float32]) -> tuple[NDArray[np.float32], Floats]:
        """A tower's slope along each input, and each member's output for the reference."""
        name, count = tower_names(self.model.goals)[goal], len(self.model.settings.hidden) + 1
        layers = [
            [self.model.weights[f"{name}.{part}.{n}"] for part in ("weights", "biases")]
            for n in range(count)
        ]
        values, reference, gates = inputs, np.zeros_like(inputs[:, :1]), []
        for weight, bias in layers[:-1]:
            before, reference_before = values @ weight + bias, reference @ weight + bias
            values, reference = np.maximum(before, 0), np.maximum(reference_before, 0)
            change = before - reference_before
            gates.append((values - reference) / np.where(change == 0, 1, change))
        slopes = layers[-1][0].swapaxes(1, 2).repeat(inputs.shape[1], axis=1)
        for gate, (weight, _) in zip(reversed(gates), reversed(layers[:-1]), strict=True):
            slopes = (slopes * gate) @ weight.swapaxes(1, 2)
        return slopes, (reference @ layers[-1][0] + layers[-1][1])[:, :, 0].astype(float)


def _applied(function: Callable[[Floats], Floats], contributions: Floats) -> Floats:
    """The contributions to a function of their sum."""
    base = contributions[:, 0]
    result = contributions * _slope(function, contributions.sum(axis=1), base)[:, None]
    result[:, 0] = function(base)
    return result


def _slope(function: Callable[[Floats], Floats], value: Floats, reference: Floats) -> Floats:
    value = np.where(
        np.abs(value - reference) < TINY * np.abs(reference) + 1e-12,
        reference * (1 + TINY) - 1e-12,
        value,
    )
    return (function(value) - function(reference)) / (value - reference)


def _log_sigmoid(logits: Floats) -> Floats:
    return np.asarray(-np.logaddexp(0, -logits))


def _sigmoid(logits: Floats) -> Floats:
    return np.exp(_log_sigmoid(logits))


def _logit(rates: Floats) -> Floats:
    return _logit_of_exp(np.log(rates))


def _logit_of_exp(log_rates: Floats) -> Floats:
    return np.asarray(log_rates - np.log(-np.expm1(log_rates.clip(max=-1e-15))))
