"""Providers, as data."""

from msgspec import Struct

from toolpost.basics.messages import ProtocolName
from toolpost.protocols.encode_request import Dialect
from toolpost.protocols.responses.encode_request import WITHOUT_REASONING


class Preset(Struct, frozen=True):
    base_url: str
    key_variables: str = ""  # separated by spaces, and tried in order
    prices: str | None = None  # the provider's id in genai-prices
    protocol: ProtocolName = "chat"
    dialect: Dialect = Dialect()
    messages_url: str | None = None  # where it serves Messages, if that is another address
    chat_models: tuple[str, ...] = ()  # prefixes of names that use Chat whatever `protocol` says

    def protocol_for(self, model: str) -> ProtocolName:
        return "chat" if model.startswith(self.chat_models) else self.protocol

    def url_for(self, protocol: ProtocolName) -> str:
        if protocol == "messages" and self.messages_url:
            return self.messages_url
        return self.base_url


_COMPLETION_TOKENS = "max_completion_tokens"

PRESETS = {
    # GPT-5.4 and later refuse tools together with reasoning on Chat Completions.
    "openai": Preset(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "openai",
        "responses",
        Dialect(
            max_tokens_field=_COMPLETION_TOKENS,
            developer_role=True,
            deferring_models=r"gpt-(5\.[4-9](?!-nano)|6)",
        ),
        chat_models=WITHOUT_REASONING,
    ),
    "anthropic": Preset(
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "anthropic",
        "messages",
        Dialect(deferring_models=r"claude-[a-z]+-(4-[5-9](?!\d)|[5-9])"),
    ),
    "deepseek": Preset(
        "https://api.deepseek.com/v1",
        "DEEPSEEK_API_KEY",
        "deepseek",
        dialect=Dialect(reasoning_field="reasoning_content"),
        messages_url="https://api.deepseek.com/anthropic",
    ),
    "gfw": Preset("https://api.gfw.net/v1", "GFW_API_KEY"),
    "openrouter": Preset(
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        "openrouter",
        dialect=Dialect(
            max_tokens_field=_COMPLETION_TOKENS, cached_models=("anthropic/", "~anthropic/")
        ),
    ),
    "gemini": Preset(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        "google",
        dialect=Dialect(
            foreign_signature="skip_thought_signature_validator", document_part="image_url"
        ),
    ),
    "moonshot": Preset(
        "https://api.moonshot.cn/v1",
        "MOONSHOT_API_KEY",
        "moonshotai",
        dialect=Dialect(max_tokens_field=_COMPLETION_TOKENS, reasoning_field="reasoning_content"),
        messages_url="https://api.moonshot.cn/anthropic",
    ),
    "qwen": Preset(
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        "DASHSCOPE_API_KEY",
        messages_url="https://dashscope.aliyuncs.com/apps/anthropic",
    ),
    "zhipu": Preset(
        "https://open.bigmodel.cn/api/paas/v4",
        "ZAI_API_KEY ZHIPUAI_API_KEY",
        "zhipuai",
        dialect=Dialect(stream_usage=False),
        messages_url="https://open.bigmodel.cn/api/anthropic",
    ),
    "groq": Preset(
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        "groq",
        dialect=Dialect(max_tokens_field=_COMPLETION_TOKENS),
    ),
    "mistral": Preset(
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        "mistral",
        dialect=Dialect(
            call_ids=r"[A-Za-z0-9]{9}",
            stream_usage=False,
            inline_system="user",
            document_part="document_url",
        ),
    ),
    "ollama": Preset("http://localhost:11434/v1"),
    "local": Preset("http://127.0.0.1"),  # the port is chosen when the model loads
}
FREE = ("ollama", "local")
