"""What each member of an event or a record holds. Masking, erasure and export follow from it.

A member says so in its annotation, as in `reason: Words[str]`, and one that does not is an error.
"""

from enum import Enum, auto
from functools import cache
from typing import Annotated, TypeVar, get_type_hints

T = TypeVar("T")


class Holds(Enum):
    STRUCTURE = auto()
    NAME = auto()
    WORDS = auto()
    STAFF_WORDS = auto()
    ARGUMENTS = auto()
    MESSAGES = auto()
    DIGEST = auto()
    KEY = auto()
    MEMBERS = auto()


# Ids, times, amounts and the application's own settings. They are always kept and shown.
Structure = Annotated[T, Holds.STRUCTURE]
# A person's or a tenant's id. It outlives erasure, and is searched for sensitive values on export.
Name = Annotated[T, Holds.NAME]
# What a person, a model, a tool or a hook wrote. It is masked, and erased.
Words = Annotated[T, Holds.WORDS]
# Words that the person who asked is not shown.
StaffWords = Annotated[T, Holds.STAFF_WORDS]
# Words that are a call's arguments, of which the sensitive ones are also known by name.
Arguments = Annotated[T, Holds.ARGUMENTS]
# Words in messages. Erasure leaves which tools were called.
Messages = Annotated[T, Holds.MESSAGES]
# Made from words, which guessing could find again. It is erased, and not exported.
Digest = Annotated[T, Holds.DIGEST]
# A digest that must outlive erasure, so that a key or a quota still holds. It is not exported.
Key = Annotated[T, Holds.KEY]
# A record, or several, whose own members say what they hold.
Members = Annotated[T, Holds.MEMBERS]


@cache
def members_of(record: type) -> dict[str, Holds]:
    found = {}
    for name, hint in get_type_hints(record, include_extras=True).items():
        marks = [mark for mark in getattr(hint, "__metadata__", ()) if isinstance(mark, Holds)]
        if not marks:
            raise TypeError(f"{record.__name__}.{name} does not say whether it holds words.")
        found[name] = marks[0]
    return found
