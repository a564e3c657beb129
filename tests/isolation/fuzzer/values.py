"""Generates awkward JSON values, texts, regexes and JSON schemas."""

import json


class Raw(str):
    """JSON text that `dumps` inserts as it is, for values that Python cannot hold or write."""


def dumps(value):
    if isinstance(value, Raw):
        return value
    if isinstance(value, dict):
        members = (f"{json.dumps(str(key))}:{dumps(each)}" for key, each in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(dumps, value)) + "]"
    return json.dumps(value)


INTEGERS = [0, 1, -1, 2, 20, 21, 256, 257, 319, 320, 2**31 - 1, 2**31, 2**32, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, 2.0, 100.0, -100.0, 5e-324, 1e-45, 1e-30, 3.5e38, 1e308, -1e308]
FLOATS += [float("inf"), float("-inf"), float("nan")]
_RAW_NUMBERS = ["1e999", "-1e999", "1e-999", str(2**63), str(2**64), "9" * 400, "9" * 5000]
_TEXTS = [
    *("", " ", "a", "the and", "\0", "\n", "\r\n", "\x7f", "\x1b[2J", "\\", '"', "/", "%", "%s"),
    *("é", "e\u0301", "\u202e", "\ufeff", "\uffff", "\U0010ffff", "😀", "\u0663", "İ", "\u2028"),
    *("<s>", "</s>", "<unk>", "<0xFF>", "<image>", "<tool_call>"),
    *("{{ 1 }}", "{% raw %}", "{", "[", "#", "~", "%json {}", "\nstart: a"),
]
_REGEX_ATOMS = [
    *("a", "b", "é", "😀", ".", r"\d", r"\w", r"\s", r"\pL", r"\p{Greek}", r"\x00", r"\x{10FFFF}"),
    *("[a-z]", "[^a]", r"[^\s\S]", "[[:alpha:]]", "[a-z&&[^m]]", "[]a]", "(?i)", "(?s:.)", "()"),
]
_ODD_REGEX_ATOMS = ["^", "$", r"\b", "(", ")", "[", "\\", "/", "\n", "(?=a)", r"\1", "(?x) #", "{"]
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
_FORMATS = ["date-time", "date", "time", "duration", "email", "hostname", "ipv6", "uuid", "uri"]
_ODD_REFS = ["#", "", "#/", "#/$defs", "#/nowhere", "#a", "#/%24defs/d0", "#/anyOf/0", "urn:a:b"]
_KEYWORDS = [
    *("type", "properties", "required", "items", "prefixItems", "additionalProperties", "enum"),
    *("const", "anyOf", "allOf", "oneOf", "not", "if", "$ref", "$defs", "$id", "$anchor", "id"),
    *("$dynamicRef", "$schema", "pattern", "patternProperties", "format", "minimum", "maximum"),
    *("multipleOf", "minLength", "maxLength", "minItems", "maxItems", "minProperties"),
    *("maxProperties", "x-guidance"),
]


def size(rng, largest):
    """A count from 1 to `largest`, with each order of magnitude equally likely."""
    return round(largest ** rng.random())


def text(rng):
    short = "".join(rng.choices(_TEXTS, k=rng.randint(1, 3)))
    if rng.random() < 0.01:  # Rarely, since one lone surrogate makes the whole body invalid.
        short += rng.choice(["\ud800", "\udc00\ud800"])
    return short * size(rng, 100_000) if rng.random() < 0.05 else short


def number(rng):
    return rng.choice([*INTEGERS, *FLOATS, *map(Raw, _RAW_NUMBERS)])


def value(rng, depth=2):
    """Any JSON value."""
    match rng.randrange(9 if depth else 5):
        case 0:
            return rng.choice([None, True, False, [], {}])
        case 1 | 2:
            return number(rng)
        case 3 | 4:
            return text(rng)
        case 5:
            return [value(rng, depth - 1) for _ in range(rng.randint(1, 3))]
        case 6:
            return {text(rng): value(rng, depth - 1) for _ in range(rng.randint(1, 3))}
        case 7:
            opening, closing = rng.choice([("[", "]"), ('{"a":', "}")])
            levels = rng.choice([60, 120, 190, size(rng, 100_000)])
            return Raw(opening * levels + "0" + closing * levels)
        case _:
            item = rng.choice(["0", '"a"', "[]", "{}", "null"])
            return Raw("[" + ",".join([item] * size(rng, 300_000)) + "]")


def mutate(rng, root):
    """Replace, remove or repeat one randomly chosen member of `root`, at any depth."""
    parent = root
    while parent:
        key = rng.choice(list(parent)) if isinstance(parent, dict) else rng.randrange(len(parent))
        child = parent[key]
        if isinstance(child, dict | list) and child and rng.random() < 0.7:
            parent = child
        elif (draw := rng.random()) < 0.15:
            del parent[key]
            return
        elif draw < 0.3:
            item = dumps(child)
            copies = size(rng, max(1, 2_000_000 // len(item)))
            parent[key] = Raw("[" + ",".join([item] * copies) + "]")
            return
        else:
            parent[key] = value(rng)
            return


def regex(rng, depth=3):
    match rng.randrange(7 if depth else 1):
        case 0 | 1:
            return rng.choice(_ODD_REGEX_ATOMS if rng.random() < 0.1 else _REGEX_ATOMS)
        case 2:
            return "".join(regex(rng, depth - 1) for _ in range(rng.randint(2, 4)))
        case 3:
            return "(" + "|".join(regex(rng, depth - 1) for _ in range(rng.randint(2, 4))) + ")"
        case 4:
            count = size(rng, rng.choice([10, 1000, 2**33]))
            repeat = rng.choice(["*", "+", "?", "*?", f"{{{count}}}", f"{{0,{count}}}"])
            return f"({regex(rng, depth - 1)}){repeat}"
        case 5:
            part = regex(rng, depth - 1) + rng.choice(["", "?", "*", "|"])
            return part * size(rng, max(1, rng.choice([30, 200_000]) // len(part)))
        case _:
            levels = size(rng, 300)
            return "(" * levels + regex(rng, depth - 1) + rng.choice([")", ")*", ")?b"]) * levels


def schema(rng):
    """A JSON schema: mostly a random one, and otherwise a long chain or a wide one."""
    result = rng.choice([_random_schema, _random_schema, _chain, _wide])(rng)
    if rng.random() < 0.15:
        mutate(rng, result)
    return result


def _ref(index):
    return {"$ref": f"#/$defs/d{index}"}


def _random_schema(rng):
    count = rng.randint(1, 4)
    definitions = {f"d{index}": _subschema(rng, 2, count) for index in range(count)}
    return {"$defs": definitions, **_subschema(rng, 3, count)}


def _subschema(rng, depth, num_definitions):
    def child():
        return _subschema(rng, depth - 1, num_definitions)

    def bounds(*names):
        largest = rng.choice([5, 5, 1000, 2**65])
        return {name: size(rng, largest) for name in names if rng.random() < 0.3}

    match rng.randrange(11 if depth > 0 else 6):
        case 0:
            result = {"type": rng.choice([rng.choice(_TYPES), rng.sample(_TYPES, 3)])}
        case 1:
            result = {"type": "string", **bounds("minLength", "maxLength")}
            result |= rng.choice([{}, {"pattern": regex(rng, 2)}, {"format": rng.choice(_FORMATS)}])
        case 2:
            names = rng.sample(["minimum", "maximum", "exclusiveMinimum", "multipleOf"], 2)
            result = {name: rng.choice([number(rng), size(rng, 10**12)]) for name in names}
            result["type"] = rng.choice(["integer", "number"])
        case 3:
            result = rng.choice([{"const": value(rng, 1)}, {"enum": [value(rng, 0), "a", 1]}])
        case 4 | 5:
            is_odd = rng.random() < 0.15
            result = _ref(rng.randrange(num_definitions))
            result = {"$ref": rng.choice(_ODD_REFS)} if is_odd else result
        case 6 | 7:
            properties = {rng.choice(["a", "b", "c", text(rng)]): child() for _ in range(3)}
            result = {"type": "object", "properties": properties, **bounds("maxProperties")}
            result["required"] = [name for name in properties if rng.random() < 0.5]
            result["additionalProperties"] = rng.choice([False, False, True, child()])
            if rng.random() < 0.1:
                result["patternProperties"] = {regex(rng, 1): child()}
        case 8:
            result = {"type": "array", "items": child(), **bounds("minItems", "maxItems")}
            result |= rng.choice([{}, {"prefixItems": [child(), child()]}])
        case _:
            keyword = rng.choice(["anyOf", "anyOf", "allOf", "oneOf"])
            result = {keyword: [child() for _ in range(rng.randint(1, 3))]}
    if (draw := rng.random()) < 0.04:
        result[rng.choice(_KEYWORDS)] = value(rng, 1)
    elif draw < 0.08:
        result |= rng.choice([{"$anchor": "a"}, {"$id": "urn:a:b"}, {"$id": "a/b"}])
    elif draw < 0.16:
        result |= child()
    return result


def _chain(rng):
    """Definitions that each refer to the next. The last may close the cycle."""
    link = rng.choice(
        [
            lambda ref: ref,
            lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"]},
            lambda ref: {"properties": {"a": ref, "b": ref}},
            lambda ref: {"properties": dict.fromkeys("ab", ref | {"type": "object"})},
            lambda ref: {"type": "array", "items": ref},
            lambda ref: {"anyOf": [ref, {"type": "null"}]},
            lambda ref: {"anyOf": [ref, ref], "minLength": 1},
            lambda ref: {"allOf": [ref, ref]},
            lambda ref: {"oneOf": [ref, {"type": "null"}]},
        ]
    )
    length = size(rng, 5000)
    definitions = {f"d{index}": link(_ref(index + 1)) for index in range(length)}
    definitions[f"d{length}"] = rng.choice([_ref(0), {}, _subschema(rng, 1, length)])
    return json_copy({"$defs": definitions, **_ref(0)})


def _wide(rng):
    names = [f"p{index}" for index in range(size(rng, 30_000))]
    leaf = rng.choice([{}, {"type": "null"}, {"type": "string"}, {"$ref": "#"}])
    match rng.randrange(6):
        case 0:
            result = {"properties": dict.fromkeys(names, leaf), "additionalProperties": False}
        case 1:
            result = {"type": "object", "properties": dict.fromkeys(names, leaf), "required": names}
        case 2:
            result = {"enum": names, "pattern": regex(rng, 1)}
        case 3:
            result = {"type": "array", "prefixItems": [leaf] * len(names)}
        case 4:
            result = {"patternProperties": {f"^{name}$": leaf for name in names}}
        case _:
            keyword, member = rng.choice(["anyOf", "oneOf", "allOf"]), rng.choice(_KEYWORDS)
            result = {keyword: [{"const": name, member: name} for name in names]}
    return json_copy(result)


def json_copy(item):
    """A copy that shares no member, so that `mutate` changes only one place."""
    if isinstance(item, dict):
        return {key: json_copy(each) for key, each in item.items()}
    return list(map(json_copy, item)) if isinstance(item, list) else item
