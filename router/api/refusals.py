"""Says why a call was refused or failed, in words that hold none of the caller's text.

The message that a caller gets for an invalid request often quotes the request. So only the parts of
it that are listed here are logged, and a message that nobody has listed reveals nothing.
"""

import re
from dataclasses import fields

from phasesplit.core import errors
from router.api.http import schemas
from router.api.http.responses_api import schemas as responses_schemas
from router.inputs.options import RequestOptions

_MAX_CHARS = 300
_QUOTES_NOTHING = (
    errors.ContextLengthExceeded,
    errors.TooLarge,
    errors.Overloaded,
    errors.Timeout,
)
"""The messages of these errors have only our own words, and numbers."""

PHRASES = (
    "There is no model",
    "The body is not valid JSON",
    "The body must be a JSON object",
    "The body is cut short",
    "The request is not a valid protobuf message",
    "The call has no request message",
    "The prompt is empty",
    "The chat template refused",
    "The stream cannot be resumed",
    "The schema is not JSON",
    "This model has no tokenizer",
    "This model has no chat template",
    "This model takes no images",
    "Every message needs a role",
    "Give only one of a JSON schema, a regex and a choice",
)
"""A message that begins with one of these is logged as that phrase."""

_SUBJECTS = (
    (re.compile(r"\S+=.* is not supported\.", re.S), "A parameter is not supported."),
    (re.compile(r".* has the token id ", re.S), "A token id is out of range."),
    (re.compile(r".* went past a limit of ", re.S), "The request is too costly to parse."),
    (
        re.compile(r".*(schema|regex|format|cannot be used:)", re.S),
        "A schema or format is invalid.",
    ),
    (re.compile(r".*[Ii]mage", re.S), "An image is invalid."),
    (re.compile(r".*tool", re.S), "A tool is invalid."),
)
"""What to log for other messages, by the first pattern that matches."""

_COUNT = re.compile(r"There are \d+ [a-z_ ]+\. (The limit is|Send 1 to) \d+\.")
"""The message of `limits.check_count`, whose callers name only our own things."""
_PARAMETERS = {
    *schemas.Chat.model_fields,
    *schemas.Completion.model_fields,
    *responses_schemas.Body.model_fields,
    *(each.name for each in fields(RequestOptions)),
}


def loggable_reason(error: BaseException) -> str:
    message = str(error)[:_MAX_CHARS]
    if isinstance(error, _QUOTES_NOTHING):
        return message
    if isinstance(error, errors.Unavailable):
        return message.partition(":")[0]  # A library's words may follow. The worker logs those.
    if not isinstance(error, errors.InvalidRequest):
        return f"The server failed with {type(error).__name__}."
    if _COUNT.fullmatch(message):
        return message
    if phrase := next((each for each in PHRASES if message.startswith(each)), None):
        return f"{phrase}."
    if (parameter := re.split(r"\W", message)[0]) in _PARAMETERS:
        return (
            f"{parameter} is {'missing' if message == f'{parameter} is missing.' else 'invalid'}."
        )
    subjects = (reason for pattern, reason in _SUBJECTS if pattern.match(message))
    return next(subjects, "The request is invalid.")
