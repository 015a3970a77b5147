"""The limits on one request. docs/serving.md states them."""

BODY_BYTES = 8 << 20
STALL_SECONDS = 60  # for a body to arrive, and for a reader to take more of an answer
QUIET_SECONDS = 15.0  # after which a stream says that it is alive
ANSWERS = 128  # `n` times the number of prompts
MESSAGES = 10_000
TOP_LOGPROBS = 20
STOP_STRINGS = 64
DEFAULT_ANSWER_TOKENS = 32_768  # where a request sets no limit; the model's context also applies
# The most characters in each of these options, written as JSON.
OPTION_LENGTHS = {
    "json_schema": 100_000,
    "tools": 1_000_000,
    "regex": 10_000,
    "choices": 100_000,
    "stop": 10_000,
}
