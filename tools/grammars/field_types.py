"""Pydantic's field types, each as the only field of a model."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Closed(pydantic.BaseModel):
    """It allows no other keys, as in the schemas that OpenAI's client sends."""

    model_config = pydantic.ConfigDict(extra="forbid")


class Cat(Closed):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(Closed):
    kind: Literal["dog"]
    name: str | None = None


class Tree(Closed):
    size: int
    branches: list["Tree"] = []


NAMED_IN_PYDANTIC = """
    AnyUrl AnyHttpUrl HttpUrl EmailStr NameEmail UUID4 SecretStr Base64Str IPvAnyAddress FilePath PositiveInt
    NegativeFloat FiniteFloat StrictBool AwareDatetime JsonValue ByteSize
"""
FIELD_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (str, int, float, bool, bytes, dict, Colour, Tree, pathlib.Path, uuid.UUID)},
    **{kind.__name__: kind for kind in (datetime.date, datetime.datetime, datetime.time, datetime.timedelta)},
    **{kind.__name__: kind for kind in (ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network)},
    **{kind.__name__: kind for kind in (decimal.Decimal, fractions.Fraction, re.Pattern)},
    **{name: getattr(pydantic, name) for name in NAMED_IN_PYDANTIC.split()},
    "list": Annotated[list[int], Field(min_length=2, max_length=4)],
    "tuple": tuple[int, str],
    "set": set[int],
    "set of enum": Annotated[set[Colour], Field(min_length=2)],
    "frozenset": frozenset[str],
    "dict of int": dict[str, int],
    "dict by enum": dict[Colour, bool],
    "optional": str | None,
    "union": int | str,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "literal": Literal["a", 2, None],
    "bounded str": Annotated[str, Field(min_length=10, max_length=32)],
    "pattern and length": Annotated[str, Field(pattern=r"^[a-z]+\d$", max_length=8)],
    "multiple of 0.5": Annotated[float, Field(multiple_of=0.5, le=100, ge=-100)],
    "multiple of 5": Annotated[int, Field(multiple_of=5, ge=0)],
    "tiny float": Annotated[float, Field(ge=1e-9, le=1e-7)],
    "money": Annotated[decimal.Decimal, Field(ge=0, le=1000)],
}


def model_of(name: str) -> type[pydantic.BaseModel]:
    return pydantic.create_model("Answer", __base__=Closed, value=(FIELD_TYPES[name], ...))
