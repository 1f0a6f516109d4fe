"""The codes and words in which providers report failures, as data."""

import re


def any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# For errors inside a 200 reply, which carry a name in place of a status.
STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "data_residency_mismatch": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}

# MiniMax's `base_resp.status_code`.
STATUS_OF_MINIMAX_CODE = {
    1001: 504,  # timeout
    1002: 429,
    1004: 401,
    1008: 402,
    1026: 400,  # sensitive input
    1027: 400,  # sensitive output
    1039: 400,  # token limit
    1042: 400,  # invisible characters
    2013: 400,  # invalid parameters
    2049: 401,
    2056: 402,  # the plan is used up
}

# Responses has a dozen codes for an image that it cannot read.
BAD_IMAGE_CODE = re.compile(r"(^|_)image(_|$)")

OVERFLOW = any_of(
    r"context[_ ](length|window|size).{0,60}exceed",  # OpenAI, llama.cpp, MiniMax
    r"exceed.{0,60}context[_ ](length|window|size|limit)",
    r"(longer|greater|larger) than.{0,30}context (length|window|size)",  # Together, LM Studio
    r"context (the )?overflow",  # LM Studio
    r"(prompt|input)[_ ](is[_ ])?too[_ ]long",  # Anthropic, Bedrock, Ollama
    r"(prompt|input) (length |tokens? )?exceeds? (the )?max",  # Zhipu, Volcengine
    r"(input|prompt) token count.{0,40}exceeds",  # Gemini, Copilot
    r"input length.{0,30}(exceeds|is longer than)",  # SGLang, NVIDIA
    r"input tokens exceed",  # OpenAI
    r"maximum (prompt|context) length",  # OpenRouter, xAI, Mistral
    r"longer than the maximum model length",  # vLLM
    r"exceeded model token limit",  # Moonshot
    r"range of input length",  # DashScope
    r"reduce the length of the messages",  # Groq, Cerebras
    r"exceed max message tokens",  # Volcengine
    r"`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # Hugging Face
    r"too many (input tokens|tokens: )",  # Bedrock, Cohere
    r"(prompt|输入|上下文).{0,8}(超长|过长|长度超)",
)

# In words that are not listed above, a full context is one sentence that names both of these.
CONTEXT = any_of(
    r"context[_ -]?(length|window|size|limit)|\bn_ctx|num_ctx|max(imum)?[_ ](model|seq\w*)[_ ]len",
    r"model('s)? (maximum )?context",
    r"(prompt|input|conversation|history|messages)\b.{0,40}\btokens?\b",
    r"上下文|输入.{0,12}(长度|token)",
)
TOO_MUCH = any_of(
    r"too (long|large|big|many)|exceed|overflow|(not|n't) fit|(is|are) (full|over|beyond)",
    r"(more|longer|larger|greater) than|超[出过长限]|过长",
)
ANOTHER_LIMIT = any_of(
    r"rate[_ ]?limit|per[_ ](sec|min|hour|day|month)|\b[tr]p[md]\b|quota|credit|balance|budget",
    r"image|picture|pixel|audio|video|file size|图片|频率|限流|每分钟|配额",
)

STALE_REASONING = any_of(
    r"invalid_encrypted_content",
    r"signature.{0,40}thinking",
    r"thinking.{0,80}signature",
)

# Waiting does not fill an account. Gemini's "exceeded your current quota" is left out, since it
# words its limits for each minute that way too.
EMPTY_ACCOUNT = any_of(
    r"insufficient[_ ](user_|account )?(quota|balance|credits?|funds)",
    r"exceeded_current_quota|usage_limit_reached|billing_(error|not_active|hard_limit)",
    r"credit[_ ]balance[_ ](is too low|exhausted)|balance is (insufficient|not enough)",
    r"(no|out of|depleted your.{0,30}|used all available) credits|credits are depleted",
    r"spend(ing)?[_ ](limit|cap)|reached your specified.{0,20}usage limits",
    r"arrearage|in arrears|account_?overdue",
    r"余额不足|额度不足|额度已用尽|欠费",
)

# Codes alone, since a message may quote the prompt.
POLICY_CODE = any_of(
    r"(^|_)policy(_violation)?$",
    r"content_?filter|moderation|safety|sensitive_?(words|content)|prompt_blocked",
    r"data_?inspection_?failed",  # DashScope
    r"^1301$",  # Zhipu
)

# The model's slip or the server's load, reported as a fault of the request.
PASSING = any_of(
    r"tool_use_failed|output_parse_failed|json_validate_failed",  # Groq
    r"malformed_function_call",  # Gemini
    r"service[_ ]tier[_ ]capacity[_ ]exceeded",  # Mistral
)

# Finish reasons that report a passing failure, in lower case.
INTERRUPTIONS = {
    "insufficient_system_resource",  # DeepSeek
    "aborted",
    "abort",  # vLLM, SGLang
    "malformed_function_call",  # Gemini
    "malformed_response",
    "unexpected_tool_call",
    "malformed_tool_use",  # Bedrock
    "malformed_model_output",
    "error",  # Mistral, OpenRouter
    "network_error",  # Zhipu
    "engine_overloaded",
    "server_error",
}
