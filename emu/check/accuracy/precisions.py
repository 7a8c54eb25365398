"""What a model can be run in: a float type, or a recipe for its layers."""

from typing import NamedTuple

from emu.dtypes.formats import BF16, F16, F32, TF32, Format, precision_of
from emu.errors import InputError, UnsupportedError, unknown
from emu.isa.selection import unit_for
from emu.isa.target import Target
from emu.passes.recipes import RECIPES, Recipe, plain_name

FLOATS = {form.name: form for form in (F32, TF32, BF16, F16)}


class Precision(NamedTuple):
    """It has a float type or a recipe. The recipe is in one chip's types."""

    name: str
    form: Format | None = None
    recipe: Recipe | None = None


def precision_name(given: object) -> str:
    """Any spelling of a float type is taken, such as fp16 or torch.bfloat16."""
    if isinstance(given, str) and plain_name(given) in RECIPES:
        return plain_name(given)
    try:
        name = precision_of(given).name
    except InputError:
        name = str(given)
    if name not in FLOATS:
        raise unknown("precision", name, [*FLOATS, *RECIPES])
    return name


def _on(target: Target, name: str) -> Precision | None:
    if name in FLOATS:
        form = FLOATS[name]
        return Precision(name, form=form) if unit_for(target, form, form, F32, None) else None
    recipe = RECIPES[name].on(target)
    return Precision(name, recipe=recipe) if recipe else None


def find_precision(name: str, target: Target) -> Precision:
    if precision := _on(target, name):
        return precision
    others = [other for other in (*FLOATS, *RECIPES) if _on(target, other)]
    raise UnsupportedError(f"{target} has no unit for {name}. It has {', '.join(others)}")
