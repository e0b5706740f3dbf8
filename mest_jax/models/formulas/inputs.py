"""What a model reads from the data: a design matrix, a response, an offset."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from mest_jax.errors import InputError
from mest_jax.models.formulas import syntax
from mest_jax.types import Dataset, PerRow

# Terms, the names of columns, or a matrix.
Design: TypeAlias = str | list[str] | Dataset
# Such as "y ~ x"; a pair `(X, y)`; a response alone; or None, for `data=(X, y)`.
Formula: TypeAlias = str | tuple[Design, PerRow] | PerRow | None
Form: TypeAlias = Literal["numbers", "labels", "matrix"]


@dataclass(frozen=True, eq=False)
class FromData:
    """The array at `place` among the `count` that make up `data`."""

    place: int
    count: int = 2


DESIGN, RESPONSE, ONES = FromData(0), FromData(1), FromData(-1)
Spec: TypeAlias = syntax.Text | FromData | Design


@dataclass(frozen=True, eq=False)
class Input:
    """One per-row argument of a model, as the caller gave it.

    Attributes:
        spec: Text, a list of column names, an array, or `FromData`.
        what: Its name in a message.
        may_be_missing: Whether the model gives NaN a meaning, so that `missing=` does not apply.
        imputed: A column whose missing values the model replaces. Its mean stands in meanwhile.
        keeps: The spec of an input whose column "." takes in here, as it does a treatment's.
        apart_from: The spec of a design whose columns "." leaves out here, such as instruments.
    """

    spec: Spec
    what: str
    form: Form = "numbers"
    may_be_missing: bool = False
    imputed: str | None = None
    keeps: Spec | None = None
    apart_from: Spec | None = None

    def __post_init__(self) -> None:
        if isinstance(self.spec, str):
            object.__setattr__(self, "spec", syntax.as_text(self.spec))


def sides(formula: Formula) -> dict[str, Input]:
    """The design "x" and the response "y" of a formula, a pair `(X, y)`, or a response alone."""
    x: Design
    y: PerRow
    if formula is None:
        x, y = DESIGN, RESPONSE
    elif isinstance(formula, tuple) and len(formula) == 2:
        x, y = formula
    elif isinstance(formula, str) and len(parts := syntax.split(formula, "~")) > 1:
        if not parts[0]:
            raise InputError(f"The formula {formula!r} needs a response on the left of `~`.")
        x, y = " ~ ".join(parts[1:]), parts[0]
    else:
        x, y = ONES, formula
    return {"x": Input(x, "The design", "matrix"), "y": Input(y, "The response")}


def with_offset(inputs: dict[str, Input], offset: PerRow) -> dict[str, Input]:
    """Add the input "offset", which sums the argument and the design's `offset(...)` terms."""
    own, terms = None if offset is None else Input(offset, "The offset"), inputs["x"].spec
    if isinstance(terms, syntax.Text) and (found := syntax.without_offsets(terms.text))[1]:
        rest, parts = found
        variables = terms.variables
        if own is not None:
            if not isinstance(own.spec, syntax.Text):
                raise InputError("The formula has an offset() term, so offset= must name a column.")
            parts, variables = [*parts, f"({own.spec.text})"], {**variables, **own.spec.variables}
        total = " + ".join(parts) if len(parts) > 1 else parts[0][1:-1].strip()
        own = Input(replace(terms, text=total, variables=variables), "The offset")
        inputs = {**inputs, "x": replace(inputs["x"], spec=replace(terms, text=rest))}
    return inputs if own is None else {**inputs, "offset": own}


def apart(first: Input, second: Input) -> tuple[Input, Input]:
    """Two designs, in each of which "." leaves out what the other names."""
    return replace(first, apart_from=second.spec), replace(second, apart_from=first.spec)


def design(spec: Design, what: str) -> Input:
    """A further design matrix. Its terms may start with `~`."""
    if isinstance(spec, str):
        spec = spec.strip().removeprefix("~").strip()
    return Input(ONES if isinstance(spec, str) and spec == "1" else spec, what, "matrix")
