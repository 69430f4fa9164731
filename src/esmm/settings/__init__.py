"""Every setting, defined once for Python, flags and TOML."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from esmm.errors import SettingsError, excerpt, suggest_names
from esmm.goals import Goal, goals_of
from esmm.settings.combinations import NOT_WITH_COUNTS, check_combination
from esmm.settings.values import (
    Flag,
    Keyed,
    Names,
    Share,
    as_text,
    comma_separated,
    dims,
    keyed_tables,
    many,
    named_columns,
)

EVERY_COLUMN = ""  # the key in `dim` for columns that it doesn't name
DEFAULT_DIM = 8
PAPER = {
    "method": "esmm",
    "hidden": (200, 80),
    "pooling": "sum",
    "members": 1,
    "statistics": False,
    "unseen_rate": 0,
    "averaging": False,
    "trees": False,
    "calibrate": False,
    "history_features": False,
}
PAPER_DIM = 18
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

# The settings that a trained model's `predict` and `evaluate` accept.
_READING_SETTINGS = ("join", "encoding", "date_order", "scratch", "quiet")
_HISTORY_SETTINGS = ("history", "lag", "conversion_lag")
PREDICT_SETTINGS = (
    *_HISTORY_SETTINGS,
    "clicks",
    "conversions",
    *_READING_SETTINGS,
    "workers",
    "explain",
)
_LABEL_SETTINGS = (
    "click", "conversion", "clicks", "conversions", "converted_at", "window", "as_of",
    "value", "counts", "events", "impression",
)  # fmt: skip
EVALUATE_SETTINGS = (
    *_LABEL_SETTINGS, "weight", "unclicked_kept", "group", *_HISTORY_SETTINGS, *_READING_SETTINGS,
    "against_scores",
)  # fmt: skip
OBSERVE_SETTINGS = (
    "click", "conversion", "clicks", "conversions", "converted_at", "weight", "unclicked_kept",
    "events", "impression", *_READING_SETTINGS,
)  # fmt: skip

# These are for other commands than train.
NOT_FOR_TRAINING = {
    "history": "predict and evaluate",
    "explain": "predict",
    "against_scores": "evaluate",
    "every": "backtest",
}
# These apply to one run, so later calls on the model don't inherit them.
_PER_RUN = (
    "join", "valid", "encoding", "date_order", "as_of", "init", "checkpoints", "workers", "history",
)  # fmt: skip
# These determine a model's columns and shapes, so an update can't change them.
_FIXED = (
    "feature", "categorical", "numeric", "list", "text", "vector",
    "time", "group", "request", "position", "window",
    "method", "preset", "dim", "hidden", "members", "pooling", "statistics", "crosses",
    "id", "history_key", "trees", "goal",
)  # fmt: skip

MethodName = Literal[
    "esmm-plus", "esmm", "likelihood",
    "base", "aman", "oversampling", "unbias", "division", "esmm-ns",
    "esm2", "escm2-ips", "escm2-dr", "mmoe", "ple",
]  # fmt: skip
METHOD_NAMES: tuple[str, ...] = get_args(MethodName)
# The default values of `strength`. Where a method has several, validation chooses one.
STRENGTHS: dict[str, tuple[float, ...]] = {
    "aman": (0.1, 0.2, 0.5, 1),
    "oversampling": (2, 3, 5, 10),
    "escm2-ips": (0.1,),
    "escm2-dr": (0.1,),
}
_LAG = r"^\d+(\.\d+)?[smhdw]$"
_POSITIVE_DURATION = r"^(\d*[1-9]\d*(\.\d+)?|0\.\d*[1-9]\d*)[smhdw]$"
MOST_EXPLAINED = 100
DateOrder = Literal["dmy", "mdy", "ymd"]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    click: Annotated[str, Flag("Labels", "COL")] = Field(
        "click", description="The column of click labels."
    )
    conversion: Annotated[str, Flag("Labels", "COL")] = Field(
        "conversion", description="The column of conversion labels."
    )
    clicks: Annotated[Keyed | None, Flag("Labels", "TABLE:KEY[,KEY]")] = Field(
        None, description="Take the clicks from this event table, matched on the key columns."
    )
    conversions: Annotated[Keyed | None, Flag("Labels", "TABLE:KEY[,KEY]")] = Field(
        None, description="Take the conversions from this event table, matched on the key columns."
    )
    goal: Annotated[Names, Flag("Labels", "COL[:PARENT]", repeats=True)] = Field(
        (),
        description="Also predict this 0/1 outcome, as pcvr_COL and pctcvr_COL. Its parent is the "
        "click, unless it is given as impression, conversion or another goal.",
    )
    value: Annotated[str | None, Flag("Labels", "COL")] = Field(
        None,
        description="The amount of a conversion, in the log or the --conversions table. It adds "
        "the scores conversion_value and expected_value.",
    )
    counts: Annotated[str | None, Flag("Labels", "COL")] = Field(
        None,
        description="Each row stands for this column's number of impressions, and its labels are "
        "counts too.",
    )
    events: Annotated[Keyed | None, Flag("Labels", "COL:KEY[,KEY]")] = Field(
        None,
        description="The data is one long log of events. COL says what each is, and the key "
        "columns match it to its impression. --impression, --click, --conversion and --goal then "
        "name values of COL, several with commas.",
    )
    impression: Annotated[str, Flag("Labels", "VALUE")] = Field(
        "impression", description="With --events, the value that marks an impression."
    )
    action: Annotated[str | None, Flag("Labels", "COL")] = Field(
        None,
        description="The label of a step between click and conversion, such as add-to-cart. Only "
        "esm2 uses it.",
    )
    converted_at: Annotated[str | None, Flag("Labels", "COL")] = Field(
        None,
        description="The column of conversion times. With it, recent clicks that may still "
        "convert are not treated as negatives.",
    )
    window: Annotated[str, Field(pattern=_POSITIVE_DURATION), Flag("Labels", "7d")] = Field(
        "7d",
        description="The attribution window: a conversion that comes later than this counts as "
        "none. The unit is s, m, h, d or w.",
    )
    as_of: Annotated[str | None, BeforeValidator(as_text), Flag("Labels", "TIME")] = Field(
        None,
        exclude=True,
        description="The time at which the labels were extracted. By default it is the log's last "
        "time.",
    )

    feature: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Use only these columns as features."
    )
    ignore: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Don't use this column as a feature."
    )
    categorical: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Treat this column as categorical."
    )
    numeric: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Treat this column as numeric."
    )
    list: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Treat this column as lists of ids."
    )
    text: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Treat this column as free text, such as a title."
    )
    vector: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Treat this column as vectors of numbers, such as embeddings."
    )
    trust: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (),
        description="Use this column even though a data check, such as the leak check, rejects it.",
    )
    time: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None,
        description="The column of impression times. By default it is detected.",
    )
    group: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None,
        description="The column whose rows belong together, such as a search id. A group is never "
        "split between folds, and evaluate reports AUC, NDCG and MRR within groups.",
    )
    request: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None,
        description="The column whose rows were ranked together, such as a search id. Each row is "
        "then also described against the others of its request. It implies --group.",
    )
    id: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None,
        description="The column of each impression's own id, by which a row that is sent again is "
        "recognised. Without it, rows are recognised by their content.",
    )
    position: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None,
        description="The column of display positions, which is then modelled as position bias and "
        "is not a feature. A scored row that lacks it gets the first position.",
    )
    weight: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None, description="The column of sample weights. A weight of 2 counts the row twice."
    )
    unclicked_kept: Annotated[float, Field(ge=1e-6, le=1), Flag("Columns", "X")] = Field(
        1,
        description="For a log with down-sampled negatives, the share of unclicked rows that was "
        "kept.",
    )
    join: Annotated[
        tuple[Keyed, ...],
        BeforeValidator(keyed_tables),
        Flag("Columns", "TABLE:KEY[@TIME]", repeats=True),
    ] = Field(
        (),
        exclude=True,
        description="Join this side table of features on the key column. With @TIME, the table has "
        "versions, and each impression gets the latest at or before its time. The model stores "
        "the table.",
    )
    encoding: Annotated[str | None, Flag("Columns", "NAME")] = Field(
        None,
        exclude=True,
        description="The character encoding of text files, in case it is not detected.",
    )
    date_order: Annotated[DateOrder | None, Flag("Columns", "dmy|mdy|ymd")] = Field(
        None,
        exclude=True,
        description="The order of day, month and year in dates such as 01/02/24.",
    )

    history_features: Annotated[bool | None, Flag("History", "true|false")] = Field(
        None,
        description="Keep a running history of ids and pairs of ids, and score each row from the "
        "history before its time. By default it is on where the log has a time.",
    )
    history_key: Annotated[
        tuple[Annotated[Names, BeforeValidator(comma_separated)], ...],
        BeforeValidator(many),
        Flag("History", "COL[,COL]", repeats=True),
    ] = Field((), description="Keep a history of this column or pair, beside the chosen ones.")
    lag: Annotated[str, Field(pattern=_LAG), Flag("History", "5m")] = Field(
        "5m",
        description="How long an impression and its click take to be known. A row sees only the "
        "events that are at least this much older.",
    )
    conversion_lag: Annotated[str | None, Field(pattern=_LAG), Flag("History", "1d")] = Field(
        None,
        description="How long a conversion with no time of its own takes to be known. It is "
        "never less than --lag, which is its default.",
    )
    history: Annotated[Any, Flag("History", "DATA")] = Field(
        None,
        exclude=True,
        description="Labelled impressions since training, in any order, for predict and evaluate. "
        "It may be the scored data itself.",
    )

    method: Annotated[MethodName, Flag("Model", "NAME")] = Field(
        "esmm-plus", description=f"The method to train: {', '.join(METHOD_NAMES)}."
    )
    strength: Annotated[PositiveFloat | None, Flag("Model", "X")] = Field(
        None,
        description="The sampling rate of aman or the factor of oversampling, both chosen by "
        "validation by default; or the weight of escm2's debiasing loss, 0.1 by default.",
    )
    objective: Callable[..., Any] | None = Field(None, exclude=True)  # a custom loss function
    preset: Annotated[Literal["paper"] | None, Flag("Model", "paper")] = Field(
        None,
        description="Train the ESMM paper's network and loss, with none of the added stages. The "
        "CVR tower's gradient on the shared embeddings is scaled up.",
    )
    dim: Annotated[
        dict[str, PositiveInt], BeforeValidator(dims), Flag("Model", "N|COL=N", repeats=True)
    ] = Field(
        {},
        description=f"The embedding size of all columns ({DEFAULT_DIM} by default), or of one "
        "column.",
    )
    hidden: Annotated[
        tuple[PositiveInt, ...], BeforeValidator(comma_separated), Flag("Model", "N,N")
    ] = Field((64, 32), description="The sizes of each tower's hidden layers.")
    members: Annotated[PositiveInt | None, Flag("Model", "N")] = Field(
        None,
        description="The number of networks in the ensemble. By default it is 5 on a log of up to "
        "20,000 rows, and otherwise 1.",
    )
    loss_weights: Annotated[
        tuple[NonNegativeFloat, PositiveFloat],
        BeforeValidator(comma_separated),
        Flag("Model", "X,X"),
    ] = Field((1, 1), description="The weights of the CTR loss and the CTCVR loss.")
    pooling: Annotated[Literal["mean", "sum"], Flag("Model", "mean|sum")] = Field(
        "mean", description="How the weighted embeddings of a list's ids are pooled."
    )
    min_count: Annotated[PositiveInt | None, Flag("Model", "N")] = Field(
        None,
        description="Values that occur fewer times than this are treated as unseen. By default it "
        "is 2, or 1 for single ids with target statistics on up to 1M rows.",
    )
    statistics: Annotated[bool, Flag("Model", "true|false")] = Field(
        True,
        description="Use out-of-fold target statistics: target encodings and an additive model.",
    )
    crosses: Annotated[int, Field(ge=0, le=32), Flag("Model", "N")] = Field(
        6,
        description="The largest number of feature crosses (pairs of columns) for each label.",
    )
    trees: Annotated[bool, Flag("Model", "true|false")] = Field(
        True,
        description="Blend the network with gradient-boosted trees, if validation shows a gain.",
    )
    calibrate: Annotated[bool, Flag("Model", "true|false")] = Field(
        True, description="Calibrate the probabilities on held-out rows."
    )

    epochs: Annotated[PositiveInt, Flag("Training", "N")] = Field(
        30,
        description="The largest number of epochs. Training stops early once the validation loss "
        "stops improving.",
    )
    batch_size: Annotated[PositiveInt | None, Flag("Training", "N")] = Field(
        None,
        description="The number of rows in each training step. By default it is 64 to 2,048, "
        "depending on the log's size.",
    )
    learning_rate: Annotated[PositiveFloat, Flag("Training", "X")] = Field(
        0.002,
        description="Adam's learning rate for the towers. The embeddings' rate is scaled with it.",
    )
    dropout: Annotated[Share, Flag("Training", "X")] = Field(
        0, description="The dropout rate of the hidden layers."
    )
    unseen_rate: Annotated[Share, Flag("Training", "X")] = Field(
        0.1,
        description="How often training replaces an id with the unknown id, to learn how to score "
        "unseen ids.",
    )
    averaging: Annotated[bool, Flag("Training", "true|false")] = Field(
        True, description="Use a moving average of the towers' weights."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63), Flag("Training", "N")] = Field(
        0, description="The random seed. The same seed gives the same model."
    )
    valid: Annotated[Any, Flag("Training", "DATA")] = Field(
        None, exclude=True, description="Validate on this data, and train on the whole log."
    )
    init: Annotated[Any, Flag("Training", "MODEL")] = Field(
        None,
        exclude=True,
        description="Update this model with the rows that it has not been trained on.",
    )
    forget_after: Annotated[int, Field(ge=1, le=60_000), Flag("Training", "N")] = Field(
        90, description="An update drops the ids that were absent from this many updates in a row."
    )
    against_scores: Annotated[
        dict[str, str], BeforeValidator(named_columns), Flag("Deciding", "pctr=COL,pcvr=COL")
    ] = Field(
        {},
        exclude=True,
        description="For evaluate and backtest: also report paired differences from the scores in "
        "these columns. Any of pctr, pcvr and pctcvr may be given.",
    )
    explain: Annotated[int, Field(ge=0, le=MOST_EXPLAINED), Flag("Deciding", "N")] = Field(
        0,
        exclude=True,
        description="For predict: add each row's N largest contributions to pctcvr.",
    )
    every: Annotated[str | None, Field(pattern=_POSITIVE_DURATION), Flag("Deciding", "7d")] = Field(
        None, exclude=True, description="For backtest: the length of each period."
    )
    checkpoints: Annotated[Path | None, Flag("Running", "DIR")] = Field(
        None,
        exclude=True,
        description="Save checkpoints in this folder. Running the same command again resumes from "
        "them.",
    )
    device: Annotated[
        str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), Flag("Running", "auto|cpu|cuda")
    ] = Field("auto", exclude=True, description="The device to train on.")
    workers: Annotated[int, Field(ge=1, le=256), Flag("Running", "N")] = Field(
        1,
        exclude=True,
        description="The number of worker processes. They share this machine's cores.",
    )
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"], Flag("Running", "auto|float32|bfloat16")
    ] = Field(
        "auto",
        exclude=True,
        description="The precision of the hidden layers in training. auto uses bfloat16 for "
        "layers of 128 units or more, on a CPU that supports it.",
    )
    scratch: Annotated[Path | None, Flag("Running", "DIR")] = Field(
        None,
        exclude=True,
        description="The folder for temporary files, such as encoded rows. By default it is the "
        "system's temporary folder.",
    )
    quiet: Annotated[bool, Flag("Running", "")] = Field(
        False, exclude=True, description="Hide progress and notices. Warnings are still shown."
    )

    _given: frozenset[str] = PrivateAttr(frozenset())

    @model_validator(mode="before")
    @classmethod
    def _add_implied(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if given.get("request") and not given.get("group"):
            given = {**given, "group": given["request"]}
        return {**PAPER, **given} if given.get("preset") == "paper" else given

    @classmethod
    def parsed(cls, given: Mapping[str, Any]) -> Self:
        """Validate each setting by itself. An invalid one raises a readable `SettingsError`."""
        try:
            return cls(**given)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = str(first_error["loc"][0])
            if first_error["type"] == "extra_forbidden":
                message = (
                    f"Unknown setting {name!r}. {suggest_names(name, cls.model_fields, limit=100)}"
                )
            else:
                reason = first_error["msg"].removeprefix("Value error, ")
                message = f"The setting {name!r} can't be {excerpt(given[name])}: {reason}."
            raise SettingsError(message) from None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Validate the settings, and check that the method has the settings that it needs."""
        settings = cls.parsed(given)
        if settings.init is not None:  # `for_update` checks them with the old model's settings
            return settings
        if settings.strength and settings.method not in STRENGTHS:
            raise SettingsError(f"--strength is for the methods {', '.join(STRENGTHS)}.")
        if settings.method in ("mmoe", "ple") and not settings.hidden:
            raise SettingsError(
                f"The method {settings.method} needs a hidden layer, for its experts."
            )
        defaults = {name: field.default for name, field in cls.model_fields.items()}
        used = {
            name
            for name, value in settings
            if value is not None and (defaults[name] is None or value != defaults[name])
        }
        check_combination(settings.method, used)
        _ = settings.goals  # this checks their names and parents
        return settings

    @property
    def goals(self) -> tuple[Goal, ...]:
        """The goals of a model that is trained with these settings."""
        return goals_of(self.goal, self.click, self.conversion)

    @property
    def default_dim(self) -> int:
        return self.dim.get(EVERY_COLUMN, PAPER_DIM if self.preset == "paper" else DEFAULT_DIM)

    @property
    def window_seconds(self) -> float:
        return duration_seconds(self.window)

    @property
    def lag_seconds(self) -> tuple[float, float]:
        """--lag and --conversion-lag. Even a lag of 0 hides the events of a row's own time."""
        lag = max(duration_seconds(self.lag), 0.001)
        return lag, max(lag, duration_seconds(self.conversion_lag or self.lag))

    def for_other_rows(self, given: Mapping[str, Any]) -> Self:
        """Return a trained model's settings for a later call, which overrides those in `given`."""
        # The model's goals stay as they are, whatever the labels are called in these rows.
        of_training = {"action": None, "goal": (), "method": "esmm", "objective": None}
        settings = self._overridden(dict(given) | of_training | {"strength": None})
        kept = {name: getattr(self, name) for name in ("goal", "method", "objective", "strength")}
        settings = settings.model_copy(update=kept)
        settings._given = frozenset(given)
        return settings

    @property
    def given(self) -> frozenset[str]:
        """In a later call on a model, the names of the settings that are not inherited from it."""
        return self._given

    def for_update(self, given: Mapping[str, Any]) -> Self:
        """Return a trained model's settings for an update, which overrides those in `given`.

        The result's `model_fields_set` holds the names in `given`, and `window` if the model's is
        not the default.
        """
        updated = self._overridden({"quiet": False, **given, "init": None})
        unchanged = {name: getattr(updated, name) == getattr(self, name) for name in _FIXED}
        for name in "converted_at", "value", "counts":  # their columns may be renamed
            unchanged[name] = bool(getattr(updated, name)) == bool(getattr(self, name))
        for name in (name for name, same in unchanged.items() if not same):
            raise SettingsError(
                f"An update can't change --{name.replace('_', '-')}, which the model has as "
                f"{getattr(self, name)!r}. Leave it out, or train without --init."
            )
        has_window = self.window != type(self).model_fields["window"].default
        names = {*given, "window"} if has_window else set(given)
        return self.model_construct(names, **dict(updated) | {"init": True})

    def _overridden(self, given: Mapping[str, Any]) -> Self:
        # A label column named now takes the place of the event table used in training.
        replaced = {f"{label}s": None for label in ("click", "conversion") if label in given}
        dropped = {
            *_PER_RUN,
            *(NOT_WITH_COUNTS.keys() - {"request"} if given.get("counts") else ()),
        }
        inherited = {name: value for name, value in self if name not in dropped}
        return self.of(inherited | replaced | dict(given))


def duration_seconds(duration: str) -> float:
    return float(duration[:-1]) * _SECONDS[duration[-1]]
