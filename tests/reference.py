"""Each method's scores in plain NumPy, from the papers' formulas and a model file's arrays.

It shares no code with the package. It knows one shape of log: the categories `SINGLES`, the list
`history`, the number `price`, which has missing values, and the slot `position`, with no crosses
and no history.
"""

from statistics import NormalDist

import numpy as np
import pyarrow as pa
from synthetic_logs import sigmoid

SINGLES = ["device", "user_id"]
FEATURES = [*SINGLES, "history", "price"]
BINS = (4, 16, 64)
SEPARATE_EMBEDDINGS = "base", "aman", "oversampling", "unbias", "division", "esmm-ns"


def reference_scores(arrays, settings, rows, level):
    """pCTR, pCVR and pCTCVR, [rows, 3]. `level` is what each goal's logit gets for the time."""
    singles = np.column_stack([codes(arrays, n, rows[name]) for n, name in enumerate(SINGLES)])
    histories = [codes(arrays, len(SINGLES), map(str, ids)) for ids in rows.history]
    sizes = [len(vocabulary(arrays, field)) + 1 for field in range(len(SINGLES))]
    price = np.interp(rows.price, *arrays["scale.0"])
    numbers, offsets = [np.nan_to_num(price), np.isnan(price)], np.zeros((2, len(rows)))
    if settings.statistics:
        offsets, inputs = additive_model(arrays, singles, sizes, price)
        numbers.append(inputs)
        # A rare id has no embedding, so each field has fewer embeddings than ids.
        places = np.split(arrays["statistics.embedding_index"][:, 0], np.cumsum(sizes[:-1]))
        singles = np.column_stack(
            [field[ids] for field, ids in zip(places, singles.T, strict=True)]
        )
        sizes = [field.max() + 1 for field in places]
    offsets[0] += arrays["position_terms"][rows.position - 1]

    embedding_index = arrays["network.embeddings.0.weight"][singles + np.cumsum([0, *sizes[:-1]])]
    pooled = np.array([arrays["network.embeddings.1.weight"][ids].sum(0) for ids in histories])
    if settings.pooling == "mean":
        lengths = np.array(list(map(len, histories)))
        pooled = pooled / np.maximum(lengths, 1)[:, None]
        numbers.append(np.log1p(lengths))

    # An embedding holds every member's in turn. Where towers share none, the CVR towers' follow.
    members = settings.members
    copies = 2 * members if settings.method in SEPARATE_EMBEDDINGS else members
    embedding_index, pooled = (
        np.split(embedding_index, copies, axis=2),
        np.split(pooled, copies, axis=1),
    )
    rates = []
    for member in range(members):
        inputs, starts = [], []
        for task, copy in enumerate([member, copies - members + member]):
            fields = embedding_index[copy].reshape(len(rows), -1)
            inputs.append(np.column_stack([fields, pooled[copy], *numbers]))
            starts.append(
                offsets[task] + level[task] + pooled[copy] @ arrays["list_gains"][:, task]
            )
        logits = network_logits(Member(arrays, member), settings.method, inputs, starts)
        network_weight, offset_weight, intercept = arrays["calibration"].T[:, :, None]
        of_network = logits - offsets - level[:, None]
        calibrated = network_weight * of_network + offset_weight * offsets + intercept
        calibrated += level[:, None]
        rates.append(sigmoid(calibrated))
    pctr, pcvr = np.mean(rates, axis=0)
    return np.column_stack([pctr, pcvr, pctr * pcvr])


def vocabulary(arrays, field):
    return pa.ipc.open_stream(arrays[f"vocabulary.{field}"].tobytes()).read_all()[0].to_pylist()


def codes(arrays, field, values):
    known = {value: code for code, value in enumerate(vocabulary(arrays, field), 1)}
    return np.array([known.get(value, 0) for value in values], int)


def additive_model(arrays, singles, sizes, price):
    """Its logits, [2, rows], and the inputs that it gives the network."""
    terms = list(singles.T)
    for count in BINS:  # code 1 is a missing number, and the bins are equally likely
        edges = [NormalDist().inv_cdf(edge / count) for edge in range(1, count)]
        terms.append(np.where(np.isnan(price), 1, 2 + np.searchsorted(edges, price)))
    starts = np.cumsum([0, *sizes, *(count + 2 for count in BINS[:-1])])
    entries = np.column_stack(terms) + starts
    means, variances = np.split(arrays["statistics.coefficients"][entries, 0], 2, axis=2)
    intercepts = arrays["statistics.intercepts"][0]
    # MacKay's approximation of the mean of a sigmoid under a Gaussian.
    logits = (intercepts + means.sum(1)) / np.sqrt(1 + np.pi / 8 * variances.sum(1))
    target_encodings = arrays["statistics.target_encodings"][entries[:, : len(sizes)], 0]
    inputs = [part.reshape(len(price), -1) for part in (means, target_encodings)]
    return logits.T.astype(float), np.column_stack([*inputs, logits - intercepts])


class Member:
    """The layers of one member of the ensemble."""

    def __init__(self, arrays, index):
        self.arrays, self.index = arrays, index

    def affine(self, x, weight, bias):
        weight, bias = (self.arrays[f"network.{name}"][self.index] for name in (weight, bias))
        return x @ weight + bias

    def tower(self, name, x):
        """ReLU layers, and then a linear one down to a logit."""
        layers = sum(key.startswith(f"network.{name}_tower.weights.") for key in self.arrays)
        for layer in range(layers):
            x = np.maximum(x, 0) if layer else x
            x = self.affine(x, f"{name}_tower.weights.{layer}", f"{name}_tower.biases.{layer}")
        return x[:, 0]

    def experts(self, name, x, count):
        """Each expert is one ReLU layer, and they are stored side by side."""
        return np.split(np.maximum(self.affine(x, f"{name}.weight", f"{name}.bias"), 0), count, 1)

    def gate(self, name, x, experts):
        """The experts' sum, weighted by a softmax of the input."""
        weights = np.exp(self.affine(x, f"{name}.weight", f"{name}.bias"))
        weights /= weights.sum(axis=1, keepdims=True)
        return sum(w[:, None] * expert for w, expert in zip(weights.T, experts, strict=True))


def network_logits(member, method, inputs, offsets):
    """The logits of pCTR and pCVR. `inputs` and `offsets` each hold one entry for either task."""
    if method == "mmoe":  # Ma et al., KDD 2018
        experts = member.experts("experts", inputs[0], 4)
        inputs = [member.gate(f"gates.{task}", inputs[0], experts) for task in range(2)]
    if method == "ple":  # Tang et al., RecSys 2020
        inputs = extraction(member, "upper", *extraction(member, "lower", *[inputs[0]] * 3))
    click = member.tower("ctr", inputs[0]) + offsets[0]
    conversion = member.tower("cvr", inputs[1]) + offsets[1]
    if method == "division":  # the second tower predicts pCTCVR
        pcvr = np.minimum(sigmoid(conversion + offsets[0]) / sigmoid(click), 1 - 1e-6)
    elif method == "esm2":  # Wen et al., SIGIR 2020
        action = sigmoid(member.tower("action", inputs[1]))
        direct = sigmoid(member.tower("direct", inputs[1]) + offsets[1])
        pcvr = action * sigmoid(conversion) + (1 - action) * direct
    else:
        return np.array([click, conversion])
    return np.array([click, np.log(pcvr / (1 - pcvr))])


def extraction(member, level, click_input, conversion_input, shared_input):
    """A level of PLE. A task's gate sees its own expert and the two shared ones."""
    click = member.experts(f"{level}.experts.0", click_input, 1)
    conversion = member.experts(f"{level}.experts.1", conversion_input, 1)
    shared = member.experts(f"{level}.experts.2", shared_input, 2)
    outputs = [
        member.gate(f"{level}.gates.0", click_input, click + shared),
        member.gate(f"{level}.gates.1", conversion_input, conversion + shared),
    ]
    if level == "lower":
        outputs.append(member.gate(f"{level}.gates.2", shared_input, click + conversion + shared))
    return outputs
