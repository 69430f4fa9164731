"""Every setting, defined once for Python, flags and TOML."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from esmm.errors import SettingsError, choices, excerpt

EVERY_COLUMN = ""  # the key in `dim` for columns that it doesn't name
DEFAULT_DIM = 8
PAPER = {"hidden": (200, 80), "pooling": "sum", "ramps": 0, "unseen_rate": 0, "averaging": False}
PAPER_DIM = 18

# What the calls on a trained model take.
OF_PREDICT = ("join", "encoding", "date_order", "scratch", "quiet")
OF_EVALUATE = ("click", "conversion", "clicks", "conversions", "weight", *OF_PREDICT)

DateOrder = Literal["dmy", "mdy", "ymd"]


class KeyedTable(NamedTuple):
    """A table, and the columns on which its rows match impressions."""

    table: Any  # a path or a frame; None in a stored model, where it was a frame
    keys: tuple[str, ...]


def _many(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _comma_separated(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else _many(value)


def _keyed_table(value: Any) -> Any:
    if isinstance(value, str):
        value = value.rpartition(":")[::2]
        if not all(value):
            raise ValueError("write it as TABLE:KEY or TABLE:KEY,KEY")
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError("give 'TABLE:KEY', or a pair of a table and its key")
    return KeyedTable(value[0], _comma_separated(value[1]))


def _without_frame(keyed: KeyedTable) -> tuple[str | None, tuple[str, ...]]:
    return str(keyed.table) if isinstance(keyed.table, str | os.PathLike) else None, keyed.keys


def _dims(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    return dict(str(entry).rpartition("=")[::2] for entry in _many(value))


Names = Annotated[tuple[str, ...], BeforeValidator(_many)]
Keyed = Annotated[KeyedTable, BeforeValidator(_keyed_table), PlainSerializer(_without_frame)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Flag(NamedTuple):
    """How a setting appears on the command line."""

    group: str
    placeholder: str
    repeats: bool = False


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
        (), description="Keep a column that the leak check stopped."
    )
    time: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None, description="When the impression happened. By default the first time with no gaps."
    )
    weight: Annotated[str | None, Flag("Columns", "COL")] = Field(
        None, description="Row weights: 2 counts as the row written twice."
    )
    join: Annotated[
        tuple[Keyed, ...], BeforeValidator(_many), Flag("Columns", "TABLE:KEY", repeats=True)
    ] = Field((), exclude=True, description="A side table of features, which the model keeps.")
    encoding: Annotated[str | None, Flag("Columns", "NAME")] = Field(
        None, exclude=True, description="The text files' encoding, where it is not recognised."
    )
    date_order: Annotated[DateOrder | None, Flag("Columns", "dmy|mdy|ymd")] = Field(
        None, exclude=True, description="How to read dates such as 01/02/24."
    )

    method: Annotated[Literal["esmm"], Flag("Model", "NAME")] = Field(
        "esmm", description="What is trained."
    )
    preset: Annotated[Literal["paper"] | None, Flag("Model", "paper")] = Field(
        None, description="The paper's model, with nothing added."
    )
    dim: Annotated[
        dict[str, PositiveInt], BeforeValidator(_dims), Flag("Model", "N|COL=N", repeats=True)
    ] = Field({}, description=f"Embedding width of all columns ({DEFAULT_DIM}), or of one.")
    hidden: Annotated[
        tuple[PositiveInt, ...], BeforeValidator(_comma_separated), Flag("Model", "N,N")
    ] = Field((64, 32), description="Widths of each tower's hidden layers.")
    members: Annotated[PositiveInt, Flag("Model", "N")] = Field(
        1, description="Networks trained side by side and averaged."
    )
    loss_weights: Annotated[
        tuple[NonNegativeFloat, PositiveFloat],
        BeforeValidator(_comma_separated),
        Flag("Model", "X,X"),
    ] = Field((1, 1), description="Weights of the CTR and CTCVR terms.")
    pooling: Annotated[Literal["mean", "sum"], Flag("Model", "mean|sum")] = Field(
        "mean", description="How a list's weighted embeddings become one."
    )
    min_count: Annotated[PositiveInt, Flag("Model", "N")] = Field(
        2, description="Rows that a value needs for an embedding of its own."
    )
    ramps: Annotated[int, Field(ge=0, le=64), Flag("Model", "N")] = Field(
        8, description="Piecewise-linear inputs per number, between its quantiles."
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
        None, exclude=True, description="Validate on these rows, not on a tenth of the log."
    )
    device: Annotated[
        str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), Flag("Training", "auto|cpu|cuda")
    ] = Field("auto", exclude=True, description="Where to train.")
    scratch: Annotated[Path | None, Flag("Training", "DIR")] = Field(
        None, exclude=True, description="Where encoded rows go. By default the temporary folder."
    )
    quiet: Annotated[bool, Flag("Training", "")] = Field(
        False, exclude=True, description="Show no progress or notices."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**PAPER, **given} if given.get("preset") == "paper" else given

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Check `given`, and word what is wrong for a user."""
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

    @property
    def default_dim(self) -> int:
        return self.dim.get(EVERY_COLUMN, PAPER_DIM if self.preset == "paper" else DEFAULT_DIM)

    def for_other_rows(self, given: Mapping[str, Any]) -> Self:
        """A trained model's settings, with those that a later call gives laid over them."""
        # A label column named now takes the place of the event table used in training.
        replaced = {f"{label}s": None for label in ("click", "conversion") if label in given}
        own = dict(self) | {"join": (), "valid": None, "encoding": None, "date_order": None}
        return self.of(own | replaced | dict(given))


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file's settings, named as in Python or as flags."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    return {name.replace("-", "_"): value for name, value in table.items()}
