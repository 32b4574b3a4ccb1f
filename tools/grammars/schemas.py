"""Seeded random JSON schemas, their valid instances, and the ways in which models write those."""

import json
import random
import warnings
from typing import Any

import hypothesis
import jsonschema
from hypothesis_jsonschema import from_schema

Schema = dict[str, Any]

NAMES = ["id", "name", "names", "age", "city", "tags", "kind", "a b", "größe", 'q"t', "x-1"]
VALUES = ["red", "green", "", "猫", 'a"b', "two\nlines", 0, 7, -3, 2.5, True, False, None, [1, 2], {"k": "v", "j": 1}]
PATTERNS = [
    *("^[a-z]+$", "^[A-Z]{2}-[0-9]{3}$", "[0-9]", "^a", "z$", "^(cat|dog)s?$", "^[^@ ]+@[a-z]+$", "[^ ]"),
    *(r"^C:\\q$", '^a"b$', r"^\+?[1-9][0-9]{3,6}$", "^#[0-9a-f]{6}$", "^(é|ü)+$", r"^[a-c]+(\n[a-c]+)*$"),
]
FORMATS = ["date", "date-time", "time", "duration", "uuid", "ipv4", "ipv6", "email", "hostname", "uri", "path"]
# hypothesis-jsonschema writes any text for these, and few such texts are valid.
OWN_FORMATS = {
    "uuid": hypothesis.strategies.uuids().map(str),
    "duration": hypothesis.strategies.from_regex(r"P([0-9]{1,3}D|T[0-9]{1,2}H([0-9]{1,2}M)?)", fullmatch=True),
}


class SchemaWriter:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def some(self, **keywords: Any) -> Schema:
        return {name: value for name, value in keywords.items() if self.random.random() < 0.35}

    def string(self, _depth: int) -> Schema:
        pick = self.random.choice
        if self.random.random() < 0.3:
            return {"type": "string", "format": pick(FORMATS), **self.some(maxLength=64)}
        limits = self.some(minLength=pick([1, 2, 5]), maxLength=pick([8, 12, 40]), pattern=pick(PATTERNS))
        return {"type": "string", **limits}

    def number(self, _depth: int) -> Schema:
        pick = self.random.choice
        kind = pick(["integer", "number"])
        ranges = [(0, 100), (-50, -5), (-7, 12), (1000, 99999)]
        low, high = pick(ranges if kind == "integer" else [*ranges, (0, 1), (0.25, 7.5), (1e-9, 1e-7)])
        bounds = {pick(["minimum", "exclusiveMinimum"]): low, pick(["maximum", "exclusiveMaximum"]): high}
        step = self.some(multipleOf=pick([2, 5, 0.5, 0.25])) if high - low > 5 else {}
        return {"type": kind, **(bounds if step else self.some(**bounds)), **step}

    def listed(self, _depth: int) -> Schema:
        values = self.random.sample(VALUES, self.random.randint(1, 4))
        words = [{"type": "boolean"}, {"type": ["string", "null"]}, {"enum": ["a", "bc", "def"], "maxLength": 2}]
        choices: list[Any] = [{"enum": values}, {"const": values[0]}, *words]
        return dict(self.random.choice(choices))

    def array(self, depth: int) -> Schema:
        counts = self.some(minItems=self.random.randint(1, 2), maxItems=self.random.randint(2, 4))
        kinds: list[Schema] = [
            {"items": self.value(depth)},
            {"items": self.value(depth)},
            {
                "items": self.random.choice([{"enum": ["a", "b", "c"]}, self.number(0), self.string(0)]),
                "uniqueItems": True,
            },
            {"items": {"type": "integer"}, "contains": {"minimum": 10}},
        ]
        return {"type": "array", **self.random.choice(kinds), **counts}

    def object(self, depth: int) -> Schema:
        names = self.random.sample(NAMES, self.random.randint(2, 4))
        schema = {
            "type": "object",
            "properties": {name: self.value(depth) for name in names},
            "required": [name for name in names if self.random.random() < 0.6],
            **self.random.choice([{}, {"additionalProperties": False}, {"additionalProperties": False}]),
        }
        rare: list[Schema] = [
            {"additionalProperties": self.value(0)},
            {"patternProperties": {"^k[0-9]$": self.value(0)}},
            {"minProperties": 2, "maxProperties": 4},
            {"dependencies": {names[0]: [names[1]]}},
            {"if": {"required": [names[0]]}, "then": {"required": [names[1]]}},
        ]
        return schema | (self.random.choice(rare) if self.random.random() < 0.25 else {})

    def union(self, depth: int) -> Schema:
        if self.random.random() < 0.3:
            return {"oneOf": [self.number(0), self.number(0), self.string(0)]}
        return {"anyOf": [self.value(depth), self.random.choice([self.value(depth), {"type": "null"}])]}

    def value(self, depth: int) -> Schema:
        kinds = [self.string, self.string, self.number, self.listed]
        return self.random.choice([*kinds, self.array, self.object, self.union] if depth > 0 else kinds)(depth - 1)


def random_schema(seed: int) -> Schema:
    """The schema of an object, in draft 7, which is the last that hypothesis-jsonschema knows."""
    return SchemaWriter(seed).object(2)


def validator(schema: Schema) -> Any:
    return jsonschema.Draft7Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def valid_instances(schema: Schema, count: int, seed: int) -> list[Any]:
    """At most `count`: hypothesis gives up on some schemas."""
    found: list[Any] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(from_schema(schema, custom_formats=OWN_FORMATS))
    def collect(instance: Any) -> None:
        found.append(instance)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            collect()
        except hypothesis.errors.Unsatisfiable:
            return []
    # hypothesis borrows strings from our source, and the end token's text would be encoded as that token.
    return [each for each in found if validator(schema).is_valid(each) and "<|" not in json.dumps(each)]


def shuffled(value: Any, chance: random.Random) -> Any:
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample(list(value), len(value))}
    return [shuffled(item, chance) for item in value] if isinstance(value, list) else value


def written(value: Any, chance: random.Random) -> str:
    """With its keys in any order: on one line, compact or indented, and now and then in ASCII."""
    layouts: list[dict[str, Any]] = [{}, {}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}]
    return json.dumps(shuffled(value, chance), ensure_ascii=chance.random() < 0.2, **chance.choice(layouts))


def is_valid(schema: Schema, text: str) -> bool:
    """Also whether it is JSON, and repeats no key."""

    def each_once(members: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(members)) < len(members):
            raise ValueError("a key is repeated")
        return dict(members)

    try:
        return bool(validator(schema).is_valid(json.loads(text, object_pairs_hook=each_once)))
    except ValueError:
        return False
