"""One reader for each shape of row. The first in `READERS` that claims a row's field names reads it."""

from eagle_train.traffic.formats.base import Reader
from eagle_train.traffic.formats.batch import Batch
from eagle_train.traffic.formats.chat import Chat, MessageRows
from eagle_train.traffic.formats.claude_code import ClaudeCode
from eagle_train.traffic.formats.codex import Codex
from eagle_train.traffic.formats.datasets import Alpaca, PromptCompletion, ShareGPT
from eagle_train.traffic.formats.exchange import Exchange
from eagle_train.traffic.formats.gemini_cli import GeminiCli
from eagle_train.traffic.formats.langfuse import Langfuse
from eagle_train.traffic.formats.litellm import LiteLLM
from eagle_train.traffic.formats.opencode import Opencode
from eagle_train.traffic.formats.openhands import OpenHands
from eagle_train.traffic.formats.otel import OpenTelemetry
from eagle_train.traffic.formats.sglang import SGLang
from eagle_train.traffic.formats.swe_agent import SweAgent
from eagle_train.traffic.formats.vllm import Vllm

READERS: tuple[type[Reader], ...] = (
    Batch,
    LiteLLM,
    Langfuse,
    OpenTelemetry,
    SGLang,
    Vllm,
    ClaudeCode,
    Codex,
    GeminiCli,
    Opencode,
    SweAgent,
    OpenHands,
    Chat,
    ShareGPT,
    Alpaca,
    Exchange,
    MessageRows,
    PromptCompletion,
)
