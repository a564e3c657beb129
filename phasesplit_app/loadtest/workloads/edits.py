"""The copy-and-edit workload: the model repeats a text with one small change.

Most of each reply is in its prompt, as when a code editor rewrites a file. This is the traffic on
which speculative decoding gains the most, and random tokens cannot stand in for it.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from string import Template

from phasesplit.core.errors import InvalidRequest
from phasesplit_app.loadtest.workloads import edit_texts
from phasesplit_app.loadtest.workloads.workload import (
    CHARACTERS_PER_TOKEN,
    RequestSpec,
    Workload,
    estimated_tokens,
)

MAX_EDIT_TOKENS = 100_000_000
"""The limit on all the texts together, which are held in memory."""

_COPIED_SHARE = 0.75
"""A reply's default length, over its text's. It ends within the copy for any common tokenizer."""
_SENTENCES_PER_PARAGRAPH = 5

# The wording is chosen so that even a model of 135M parameters copies. The system message also
# keeps the run's random tag, which precedes the first message, out of the text.
_SYSTEM = "You are an editor. You repeat the whole document, and change only what you are asked to."
_CODE_REQUEST = (
    "```python\n{text}\n```\n\nRepeat the code above exactly, but set `VERSION` to {new}."
)
_PROSE_REQUEST = (
    '"""\n{text}\n"""\n\nRepeat the text above word for word, but replace "{old}" with "{new}".'
)


class EditKind(StrEnum):
    CODE = "code"
    PROSE = "prose"


def edit_workload(
    kind: EditKind, requests: int, text_tokens: int, output_tokens: int | None, seed: int
) -> Workload:
    if requests * text_tokens > MAX_EDIT_TOKENS:
        raise InvalidRequest(
            f"--edit would generate {requests * text_tokens:,} tokens of text. "
            f"The limit is {MAX_EDIT_TOKENS:,}."
        )
    write = _code_request if kind == EditKind.CODE else _prose_request
    output_tokens = output_tokens or max(1, round(text_tokens * _COPIED_SHARE))
    items = []
    for index in range(requests):
        request = write(random.Random(f"edit {seed} {index}"), text_tokens * CHARACTERS_PER_TOKEN)
        messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": request}]
        prompt_tokens = estimated_tokens(len(_SYSTEM) + len(request))
        items.append(RequestSpec(prompt_tokens, output_tokens, prompt=messages))
    return Workload(f"edits of {kind}, about {text_tokens} tokens each", items)


def _code_request(generator: random.Random, characters: int) -> str:
    functions = _filled(generator, edit_texts.FUNCTIONS, edit_texts.CODE_WORDS, "item")
    version = generator.randrange(1, 1000)
    header = f"{edit_texts.IMPORTS}\n\nVERSION = {version}"
    code = "\n\n".join([header, *_take(functions, characters - len(header))])
    return _CODE_REQUEST.format(text=code, new=version + 1)


def _prose_request(generator: random.Random, characters: int) -> str:
    place, new_place = generator.sample(edit_texts.PROSE_WORDS["place"], 2)
    words = {**edit_texts.PROSE_WORDS, "place": (place,)}
    opening = next(_filled(generator, edit_texts.OPENINGS, words, "place"))
    others = _filled(generator, edit_texts.SENTENCES, words, "place")
    sentences = [opening, *_take(others, characters - len(opening))]
    starts = range(0, len(sentences), _SENTENCES_PER_PARAGRAPH)
    text = "\n\n".join(" ".join(sentences[at : at + _SENTENCES_PER_PARAGRAPH]) for at in starts)
    return _PROSE_REQUEST.format(old=place, new=new_place, text=text)


def _filled(
    generator: random.Random,
    templates: Sequence[str],
    words: Mapping[str, Sequence[str]],
    subject: str,
) -> Iterator[str]:
    """Yield filled templates without end, in shuffled passes. A pass keeps one `subject` word."""
    while True:
        fixed = {subject: generator.choice(words[subject])}
        for template in generator.sample(templates, len(templates)):
            values = {name: generator.choice(choices) for name, choices in words.items()}
            yield Template(template).substitute(values | fixed)


def _take(pieces: Iterator[str], characters: int) -> list[str]:
    """Take whole pieces until they have at least this many characters."""
    taken = []
    while characters > 0:
        taken.append(next(pieces))
        characters -= len(taken[-1])
    return taken
