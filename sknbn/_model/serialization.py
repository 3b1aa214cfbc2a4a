"""Which classes a saved model may contain, and under which names.

Names in a file are declared here, apart from the names in the code, so renaming a class
or an attribute changes no file.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

State: TypeAlias = dict[str, Any]
Class = TypeVar("Class", bound=type)


class Declaration(NamedTuple):
    """The saved form of a class."""

    saved_name: str
    #: The saved name of each attribute.
    fields: Mapping[str, str]


#: The classes that a file may name. Loading constructs no other class of this package.
DECLARATIONS: dict[Any, Declaration] = {}


def declare_fields(*names: str, **renamed: str) -> dict[str, str]:
    """Map attributes to saved names; a keyword is ``attribute="saved name"``."""
    return {name: name for name in names} | renamed


def stored(saved_name: str, /, *names: str, **renamed: str) -> Callable[[Class], Class]:
    """Declare that a class is saved as `saved_name`, with the fields listed.

    The fields must be the constructor's parameters. After loading, the class's
    `validate` method is called, if it has one. An estimator lists no fields here: it
    defines `__sknbn_state__` and `__sknbn_restore__`.
    """

    def register(cls: Class) -> Class:
        fields = declare_fields(*names, **renamed)
        parameters = inspect.signature(cls).parameters.keys()
        if not hasattr(cls, "__sknbn_state__") and fields.keys() != parameters:
            raise TypeError(
                f"{cls.__name__} declares the saved fields {list(fields)}, but its "
                f"constructor takes {list(parameters)}."
            )
        DECLARATIONS[cls] = Declaration(saved_name, fields)
        return cls

    return register


def is_stored(value: object) -> bool:
    """Return whether the exact class of `value`, not just a base class, is declared."""
    return type(value) in DECLARATIONS


def get_state(value: Any) -> tuple[str, State]:
    """Return the saved name of the class of `value`, and its saved fields."""
    saved_name, fields = DECLARATIONS[type(value)]
    if hasattr(value, "__sknbn_state__"):
        return saved_name, value.__sknbn_state__()
    return saved_name, {saved: getattr(value, name) for name, saved in fields.items()}


def restore_object(saved_name: str, state: State) -> Any:
    """Construct and validate the object that `get_state` describes."""
    cls = {entry.saved_name: key for key, entry in DECLARATIONS.items()}[saved_name]
    if hasattr(cls, "__sknbn_restore__"):
        return cls.__sknbn_restore__(**state)
    value = cls(**to_attribute_names(state, DECLARATIONS[cls].fields))
    if hasattr(value, "validate"):
        value.validate()
    return value


def to_attribute_names(state: State, fields: Mapping[str, str]) -> State:
    """Replace the saved names in `state` with the attribute names of `fields`."""
    attributes = {saved: name for name, saved in fields.items()}
    unknown = sorted(state.keys() - attributes.keys())
    check_loaded(not unknown, f"Expected fields in {list(attributes)}; got {unknown}.")
    return {attributes[saved]: value for saved, value in state.items()}


def check_loaded(condition: object, message: str) -> None:
    """Raise `ValueError` unless `condition`, which every fit ensures, is true."""
    if not condition:
        raise ValueError(message)


def check_loaded_array(
    array: Any, shape: Sequence[int], name: str, minimum: float = -np.inf
) -> None:
    """Raise `ValueError` unless `array` has this shape and finite, bounded floats."""
    check_loaded(
        (array.shape, array.dtype.kind) == (tuple(shape), "f"),
        f"{name} must be floats of shape {tuple(shape)}; got {array.dtype} of shape "
        f"{array.shape}.",
    )
    is_valid = np.isfinite(array) & (array >= minimum)
    check_loaded(
        is_valid.all(),
        f"{name} must be finite and at least {minimum}; got {array[~is_valid][:3]}.",
    )
