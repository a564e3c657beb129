"""A call's options as the caller gave them. Both APIs fill this in, and the validator checks it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RequestOptions:
    """`inference.proto` describes most of these. None means the model's or the server's default."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    json_schema: str | None = None
    regex: str | None = None
    choice: Sequence[str] = ()
    cache_salt: str = ""
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    priority: int = 0

    # Only over HTTP.
    n: int = 1
    prompt_logprobs: int | None = None
    add_special_tokens: bool = True
    is_schema_strict: bool = True
    """False drops the keywords of `json_schema` that cannot be enforced, instead of refusing."""

    # Only over gRPC, to resume a broken stream.
    generated_ids: Sequence[int] = ()
    model_digest: str | None = None
    resumed_max_tokens: int | None = None
    """The limit that was in force, which the router chose if `max_tokens` is None."""
