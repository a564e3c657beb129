"""The limits on what one caller may send or hold, for HTTP and gRPC alike.

docs/limits.md lists them for users. The size of a body, and of one image, are in the library,
since the client and the workers check them too.
"""

from phasesplit.core.errors import InvalidRequest

# The size of a call.
MAX_BODY_VALUES = 2_000_000
"""Commas and opening brackets in a JSON body. They are counted before it is parsed."""
MAX_CHOICES = 256
MAX_CALL_PROMPT_TOKENS = 2_000_000
"""In all of a call's prompts. Each must also fit in the context."""
MAX_TOKENIZED_TOKENS = 262_144
"""For /tokenize and /detokenize, unless the context is longer."""
MAX_MESSAGES = 10_000
MAX_PARTS = 20_000
"""Texts, images and tool calls, in all of a conversation's messages."""
MAX_TOOLS = 512
MAX_TEMPLATE_ARGUMENT_CHARS = 1 << 18
MAX_IMAGES = 32
MAX_TOTAL_PIXELS = 200_000_000
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_SALT_CHARS = 1024
MAX_REQUEST_ID_CHARS = 128
"""Of the caller's `X-Request-Id`. The log leaves out the rest."""

# The size of a reply.
MAX_ECHOED_VALUES = 2_000_000
"""With `echo`: prompt tokens x `n` x (1 + `logprobs`)."""
MAX_ECHOED_CHARS = 16 << 20
"""With `echo`: the prompts' characters x `n`."""
MAX_UNSTREAMED_LOGPROBS = 1_000_000

# Reading a call.
HEADER_TIMEOUT_S = 75.0
"""For an HTTP connection to send its next headers. It is above load balancers' usual 60 s."""
UPLOAD_TIMEOUT_S = 60.0
MAX_UPLOAD_BYTES = 192 << 20
"""Bodies that are being read or parsed, in all. One tenant may use half of this."""

# Parsing a call. The size of its body decides where that happens.
MAX_INLINE_BYTES = 2 << 10
"""Up to this size, on the event loop, which is quicker than handing it to a thread."""
MAX_THREAD_BYTES = 128 << 10
"""Up to this size, on a thread. Anything larger, and any image, goes to the sandbox."""
SANDBOX_CPU_S = 20
SANDBOX_MEMORY_BYTES = 1 << 30
GRAMMAR_CPU_S = 10
GRAMMAR_MEMORY_BYTES = 256 << 20

# Waiting for a worker. `--max-queued` limits the number of requests.
MAX_QUEUED_BYTES = 512 << 20
"""The memory of the prompts and images in the queue."""

# Writing a reply.
MAX_UNREAD_TOKENS = 1024
"""A call is paused when its caller is this far behind. Its choices divide this among them."""
MIN_UNREAD_TOKENS = 64
"""The least that each choice is allowed."""
WRITE_TIMEOUT_S = 60.0
"""A call is ended when its caller has read nothing for this long."""
KEEP_ALIVE_S = 10.0
"""An HTTP stream gets a comment after each such period with no event."""

# Structured output. docs/structured.md says how each is counted.
MAX_FORMAT_CHARS = 1 << 20
MAX_CHOICE_TEXTS = 100_000
MAX_REGEX_OPERATORS = 4096
"""Groups and quantifiers, in one regex or one `pattern` of a schema."""
MAX_SCHEMA_DEPTH = 64
"""Of the JSON as it is written."""
MAX_SCHEMA_REF_DEPTH = 1024
"""Subschemas on a path that follows `$ref`s. llguidance overflows an 8 MB stack at 2,000."""
MAX_EXPANDED_SCHEMA_CHARS = 2 << 20
"""A schema's estimated size once `allOf`, and keywords beside a `$ref` or a union, are merged."""
MAX_SUBSCHEMAS = 50_000
MAX_SCHEMA_MEMBERS = 5000
"""Items of one tuple, or branches of one `anyOf`, `oneOf` or `allOf`."""
MAX_PROPERTIES = 2048
"""Of one object. 2,000 optional ones compile in about a second, and 5,000 in five."""
MAX_PATTERN_PROPERTIES = 128
MAX_SCHEMA_URI_CHARS = 2048


def check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidRequest(f"There are {count} {name}. The limit is {limit}.")
