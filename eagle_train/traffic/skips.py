"""Why rows are left out, and the count of them. Nothing here ever holds traffic text."""

from collections import Counter, defaultdict
from typing import Any

from eagle_train.traffic.entry import Place

MAX_ROW_CHARACTERS = 24 * 2**20
"""Of ASCII. Fewer of other text, which takes up to four bytes a character both in memory and as UTF-8."""
MAX_ROW_SYMBOLS = 2_500_000
"""Strings, numbers and punctuation marks. An empty object is three characters, and takes 70 bytes."""
MAX_DEPTH = 250
PLACES_KEPT = 20

REASONS: dict[str, tuple[str, str]] = {
    "malformed": ("not valid JSON or CSV, or cut short", "Repair or remove the row."),
    "not_utf8": ("not UTF-8 text", "Save the file as UTF-8 (in Excel: CSV UTF-8)."),
    "too_long": ("too much text or too many values in one row", "Write one request a line."),
    "too_long_document": (
        "too much text or too many values in one item, so the file was read no further",
        "Save it as a list of requests, or as JSONL.",
    ),
    "too_deep": (f"nested more than {MAX_DEPTH} levels deep", "Remove the row."),
    "damaged_file": ("the file is cut or damaged from here on", "Copy or export it again."),
    "unreadable_file": ("a file that is not a log or a table", "Move it out, or pass it alone to see why."),
    "other_file": ("an archive, or a file not named as a log or a table", "Unpack it, or pass it by name."),
    "unknown_format": ("in no known format", "Name its fields under traffic.fields in the recipe."),
    "bad_shape": ("a field is missing or has the wrong type", "Compare the row with its format's example."),
    "unknown_role": ("a message has an unknown role", "Use system, user, assistant or tool."),
    "no_turn": ("no user or tool message to answer", "Give the row a user message."),
    "bad_sampling": ("a sampling value is out of range or not a number", "Correct or remove the value."),
    "images": ("holds an image, audio or a file", "Only text is trained on; log text-only requests."),
    "unsupported_content": ("holds a content part of an unknown type", "Convert the part to text."),
    "not_chat": (
        "not a request for text",
        "Nothing is needed: embeddings, /tokenize and the like have no reply.",
    ),
    "failed_request": (
        "the request failed, or was refused",
        "Nothing is needed: the model never answered it.",
    ),
    "cache_hit": ("answered from the gateway's cache", "Nothing is needed: the model never saw it."),
    "missing_history": ("continues a history that is not in the logs", "Pass the earlier logs as well."),
    "missing_request": ("a batch result without its request", "Pass the batch's input file as well."),
    "token_ids_only": ("logged as token ids, which cannot be redacted", "Log the request bodies."),
    "duplicate": ("repeats another request", "Nothing is needed: it is used once."),
    "litellm_no_text": ("LiteLLM stored no prompt", "Set store_prompts_in_spend_logs: true."),
    "litellm_redacted": ("LiteLLM redacted the text", "Set turn_off_message_logging: false."),
    "litellm_cut": (
        "LiteLLM cut a long string",
        "Raise MAX_STRING_LENGTH_PROMPT_IN_DB, or log to a sink that takes whole payloads.",
    ),
    "langfuse_no_text": ("the generation has no usable input", "Capture inputs in the Langfuse SDK."),
    "langfuse_cut": ("Langfuse cut the input", "Raise LANGFUSE_MAX_EVENT_SIZE_BYTES."),
    "otel_no_text": (
        "the span holds no messages",
        "Set OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental and "
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_and_event.",
    ),
    "otel_cut": (
        "the span's attributes were cut or dropped",
        "Raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT.",
    ),
    "openinference_redacted": (
        "OpenInference hid the text",
        "Unset OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_INPUT_MESSAGES and OPENINFERENCE_HIDE_INPUT_TEXT.",
    ),
    "logger_redacted": (
        "a logger put a placeholder where the text was",
        "Turn off its masking, such as Langfuse's mask, Logfire's scrubbing or Sentry's data scrubber.",
    ),
    "logger_cut": ("a logger cut the text", "Raise its limit on the size of a field or an event."),
    "vllm_no_text": (
        "vLLM logged no prompt",
        "Start it with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG. "
        "From vLLM 0.33, VLLM_REQUEST_BODY_LOG_LEVEL=INFO can take the place of DEBUG.",
    ),
    "vllm_cut": ("vLLM cut the prompt", "Remove --max-log-len."),
    "sglang_no_text": ("SGLang logged no prompt", "Set --log-requests-level 3."),
    "sglang_cut": ("SGLang cut a long string or list", "Set --log-requests-level 3."),
}


class Unusable(Exception):
    """This row gives no request. `reason` is a key of `REASONS`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


ROW_FAULTS = (Unusable, LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)
"""Readers take a row's shape for granted. These errors mean that it has another, and skip the row."""


def reason_for(fault: Exception) -> str:
    if isinstance(fault, Unusable):
        return fault.reason
    return "too_deep" if isinstance(fault, RecursionError) else "bad_shape"


class Skips:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._places: dict[str, list[Place]] = defaultdict(list)

    def add(self, reason: str, place: Place) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= PLACES_KEPT:
            self._places[reason].append(place)

    def extend(self, other: "Skips") -> None:
        self.counts += other.counts
        for reason, places in other._places.items():
            self._places[reason] = (self._places[reason] + places)[:PLACES_KEPT]

    def details(self) -> dict[str, dict[str, Any]]:
        """By reason, the commonest first: its cause, its fix, and the first places."""
        return {
            reason: {
                "count": count,
                "cause": REASONS[reason][0],
                "fix": REASONS[reason][1],
                "places": [
                    {"file": place.file.name, "line": place.line} for place in sorted(self._places[reason])
                ],
            }
            for reason, count in self.counts.most_common()
        }


def locate(detail: dict[str, Any], shown: int) -> str:
    places = [f"{place['file']}:{place['line']}" for place in detail["places"][:shown]]
    more = detail["count"] - len(places)
    return ", ".join(places) + (f" and {more:,} more" if more else "")
