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
    ValidationError,
    model_validator,
)

from esmm.errors import SettingsError, choices, excerpt
from esmm.settings.values import Flag, Keyed, Names, Share, as_text, comma_separated, dims, many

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
    "calibrate": False,
}
PAPER_DIM = 18
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

# What the calls on a trained model take.
_OF_READING = ("join", "encoding", "date_order", "scratch", "quiet")
OF_PREDICT = (*_OF_READING, "workers")
_OF_LABELS = ("click", "conversion", "clicks", "conversions", "converted_at", "window", "as_of")
OF_EVALUATE = (*_OF_LABELS, "weight", "unclicked_kept", "group", *_OF_READING)

# What a later call never takes over.
_OF_ONE_RUN = "join", "valid", "encoding", "date_order", "as_of", "init", "checkpoints", "workers"
# What a model's columns and shapes follow from.
_FIXED = (
    "feature", "categorical", "numeric", "list", "time", "group", "position", "window",
    "method", "preset", "dim", "hidden", "members", "pooling", "statistics", "crosses",
)  # fmt: skip

MethodName = Literal[
    "esmm-plus", "esmm", "likelihood",
    "base", "aman", "oversampling", "unbias", "division", "esmm-ns",
    "esm2", "escm2-ips", "escm2-dr", "mmoe", "ple",
]  # fmt: skip
METHOD_NAMES: tuple[str, ...] = get_args(MethodName)
# Of several, validation chooses.
STRENGTHS: dict[str, tuple[float, ...]] = {
    "aman": (0.1, 0.2, 0.5, 1),
    "oversampling": (2, 3, 5, 10),
    "escm2-ips": (0.1,),
    "escm2-dr": (0.1,),
}
DateOrder = Literal["dmy", "mdy", "ymd"]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    click: Annotated[str, Flag("Labels", "COL")] = Field("click", description="The click label.")
    conversion: Annotated[str, Flag("Labels", "COL")] = Field(
        "conversion", description="The conversion label."
    )
    clicks: Annotated[Keyed | None, Flag("Labels", "TABLE:KEY[,KEY]")] = Field(
        None, description="Take clicks from this table of events."
    )
    conversions: Annotated[Keyed | None, Flag("Labels", "TABLE:KEY[,KEY]")] = Field(
        None, description="Take conversions from this table of events."
    )
    action: Annotated[str | None, Flag("Labels", "COL")] = Field(
        None, description="A stage between click and conversion, such as add-to-cart, for esm2."
    )
    converted_at: Annotated[str | None, Flag("Labels", "COL")] = Field(
        None, description="When the conversion came, so that fresh clicks aren't taken as failures."
    )
    window: Annotated[
        str, Field(pattern=r"^(\d*[1-9]\d*(\.\d+)?|0\.\d*[1-9]\d*)[smhdw]$"), Flag("Labels", "7d")
    ] = Field("7d", description="A later conversion counts as none. In s, m, h, d or w.")
    as_of: Annotated[str | None, BeforeValidator(as_text), Flag("Labels", "TIME")] = Field(
        None,
        exclude=True,
        description="When the labels were taken. By default the log's last time.",
    )

    feature: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Use only these columns as features."
    )
    ignore: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Leave this column out."
    )
    categorical: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Take this column as ids."
    )
    numeric: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Take this column as amounts."
    )
    list: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Take this column as lists of ids."
    )
    trust: Annotated[Names, Flag("Columns", "COL", repeats=True)] = Field(
        (), description="Keep a column that a check on the data stopped."
    )
    time: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None,
        description="When the impression happened. By default the column that the log's times "
        "make evident.",
    )
    group: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None,
        description="Rows that belong together, such as a search: never split apart. "
        "evaluate gives the AUC within them.",
    )
    position: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None, description="The slot shown. Scoring takes the first slot where it is absent."
    )
    weight: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None, description="Row weights: 2 counts as the row written twice."
    )
    unclicked_kept: Annotated[float, Field(ge=1e-6, le=1), Flag("Columns", "X")] = Field(
        1, description="The share of unclicked rows that a down-sampled log kept."
    )
    join: Annotated[
        tuple[Keyed, ...], BeforeValidator(many), Flag("Columns", "TABLE:KEY", repeats=True)
    ] = Field((), exclude=True, description="A side table of features, which the model keeps.")
    encoding: Annotated[str | None, Flag("Columns", "NAME")] = Field(
        None, exclude=True, description="The text files' encoding, where it is not recognised."
    )
    date_order: Annotated[DateOrder | None, Flag("Columns", "dmy|mdy|ymd")] = Field(
        None, exclude=True, description="How to read dates such as 01/02/24."
    )

    method: Annotated[MethodName, Flag("Model", "NAME")] = Field(
        "esmm-plus", description=f"What is trained: {', '.join(METHOD_NAMES)}."
    )
    strength: Annotated[PositiveFloat | None, Flag("Model", "X")] = Field(
        None,
        description="The rate of aman or the factor of oversampling, which validation chooses by "
        "default; or the weight of escm2's term (0.1).",
    )
    objective: Callable[..., Any] | None = Field(None, exclude=True)  # a loss of the user's own
    preset: Annotated[Literal["paper"] | None, Flag("Model", "paper")] = Field(
        None, description="The paper's model, with nothing added."
    )
    dim: Annotated[
        dict[str, PositiveInt], BeforeValidator(dims), Flag("Model", "N|COL=N", repeats=True)
    ] = Field({}, description=f"Embedding width of all columns ({DEFAULT_DIM}), or of one.")
    hidden: Annotated[
        tuple[PositiveInt, ...], BeforeValidator(comma_separated), Flag("Model", "N,N")
    ] = Field((64, 32), description="Widths of each tower's hidden layers.")
    members: Annotated[PositiveInt | None, Flag("Model", "N")] = Field(
        None, description="Networks that are averaged. By default 5, or 1 on a large log."
    )
    loss_weights: Annotated[
        tuple[NonNegativeFloat, PositiveFloat],
        BeforeValidator(comma_separated),
        Flag("Model", "X,X"),
    ] = Field((1, 1), description="Weights of the CTR and CTCVR terms.")
    pooling: Annotated[Literal["mean", "sum"], Flag("Model", "mean|sum")] = Field(
        "mean", description="How a list's weighted embeddings become one."
    )
    min_count: Annotated[PositiveInt | None, Flag("Model", "N")] = Field(
        None, description="A rarer value counts as unseen. By default 2, or 1 on a small log."
    )
    statistics: Annotated[bool, Flag("Model", "true|false")] = Field(
        True, description="Give the towers each value's rates and effects, from other folds."
    )
    crosses: Annotated[int, Field(ge=0, le=32), Flag("Model", "N")] = Field(
        6, description="At most this many pairs of columns get effects, for each label."
    )
    calibrate: Annotated[bool, Flag("Model", "true|false")] = Field(
        True, description="Fit a last correction on held-out rows."
    )

    epochs: Annotated[PositiveInt, Flag("Training", "N")] = Field(
        30, description="At most this many passes; training stops once validation does not gain."
    )
    batch_size: Annotated[PositiveInt | None, Flag("Training", "N")] = Field(
        None, description="Rows per step. By default 64 to 2,048, by the log's size."
    )
    learning_rate: Annotated[PositiveFloat, Flag("Training", "X")] = Field(
        0.002, description="Adam's rate for the towers. The embeddings' rate follows it."
    )
    dropout: Annotated[Share, Flag("Training", "X")] = Field(
        0, description="Share of hidden units dropped at each step."
    )
    unseen_rate: Annotated[Share, Flag("Training", "X")] = Field(
        0.1, description="How often an id is hidden, to learn how unseen ids score."
    )
    averaging: Annotated[bool, Flag("Training", "true|false")] = Field(
        True, description="Keep a running average of the towers' weights."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63), Flag("Training", "N")] = Field(
        0, description="The same seed gives the same model."
    )
    valid: Annotated[Any, Flag("Training", "DATA")] = Field(
        None, exclude=True, description="Validate on these rows, and train on the whole log."
    )
    init: Annotated[Any, Flag("Training", "MODEL")] = Field(
        None, exclude=True, description="Go on from this model, with the rows that are new to it."
    )
    forget_after: Annotated[int, Field(ge=1, le=60_000), Flag("Training", "N")] = Field(
        90, description="An update drops the ids that so many updates in a row have not seen."
    )
    checkpoints: Annotated[Path | None, Flag("Running", "DIR")] = Field(
        None, exclude=True, description="Save progress here. The same command then resumes."
    )
    device: Annotated[
        str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), Flag("Running", "auto|cpu|cuda")
    ] = Field("auto", exclude=True, description="Where to train.")
    workers: Annotated[int, Field(ge=1, le=256), Flag("Running", "N")] = Field(
        1, exclude=True, description="Processes that share the work, and this machine's cores."
    )
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"], Flag("Running", "auto|float32|bfloat16")
    ] = Field(
        "auto",
        exclude=True,
        description="Of the hidden layers in training. auto is bfloat16 for layers of 128 or more, "
        "on a CPU that has it.",
    )
    scratch: Annotated[Path | None, Flag("Running", "DIR")] = Field(
        None, exclude=True, description="Where encoded rows go. By default the temporary folder."
    )
    quiet: Annotated[bool, Flag("Running", "")] = Field(
        False, exclude=True, description="Show no progress or notices, only warnings."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**PAPER, **given} if given.get("preset") == "paper" else given

    @classmethod
    def parsed(cls, given: Mapping[str, Any]) -> Self:
        """Check each of `given` by itself, and word what is wrong for a user."""
        try:
            return cls(**given)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            if fault["type"] == "extra_forbidden":
                message = f"Unknown setting {name!r}. {choices(name, cls.model_fields)}"
            else:
                reason = fault["msg"].removeprefix("Value error, ")
                message = f"The setting {name!r} can't be {excerpt(given[name])}: {reason}."
            raise SettingsError(message) from None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """As `parsed`, and check that the method has what it needs."""
        settings = cls.parsed(given)
        if settings.init is not None:  # the rest is checked beside that model's settings
            return settings
        if settings.method == "esm2" and not settings.action:
            raise SettingsError(
                "The method esm2 needs --action, the column of a stage between click and "
                "conversion, such as add-to-cart."
            )
        if settings.strength and settings.method not in STRENGTHS:
            raise SettingsError(f"--strength is for the methods {', '.join(STRENGTHS)}.")
        if settings.method in ("mmoe", "ple") and not settings.hidden:
            raise SettingsError(
                f"The method {settings.method} needs a hidden layer, for its experts."
            )
        return settings

    @property
    def default_dim(self) -> int:
        return self.dim.get(EVERY_COLUMN, PAPER_DIM if self.preset == "paper" else DEFAULT_DIM)

    @property
    def window_seconds(self) -> float:
        return float(self.window[:-1]) * _SECONDS[self.window[-1]]

    def for_other_rows(self, given: Mapping[str, Any]) -> Self:
        """A trained model's settings, with those that a later call gives laid over them."""
        return self._under(given).model_copy(update={"action": None})

    def for_update(self, given: Mapping[str, Any]) -> Self:
        """Its `model_fields_set` has the names in `given`, and a window that is not the default."""
        own = self._under({"quiet": False, **given, "init": None})
        fixed = {name: getattr(own, name) == getattr(self, name) for name in _FIXED}
        fixed["converted_at"] = bool(own.converted_at) == bool(self.converted_at)
        for name in (name for name, same in fixed.items() if not same):
            raise SettingsError(
                f"An update can't change --{name.replace('_', '-')}, which the model has as "
                f"{getattr(self, name)!r}. Leave it out, or train without --init."
            )
        has_window = self.window != type(self).model_fields["window"].default
        names = {*given, "window"} if has_window else set(given)
        return self.model_construct(names, **dict(own) | {"init": True})

    def _under(self, given: Mapping[str, Any]) -> Self:
        # A label column named now takes the place of the event table used in training.
        replaced = {f"{label}s": None for label in ("click", "conversion") if label in given}
        own = {name: value for name, value in self if name not in _OF_ONE_RUN}
        return self.of(own | replaced | dict(given))
