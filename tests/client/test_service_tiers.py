import json

from support.provider import Raw
from toolpost import Agent, Model


def test_a_reply_on_the_priority_tier_costs_what_that_tier_does(provider):
    def cost(tier):
        choice = {"message": {"role": "assistant", "content": "Hi."}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1000, "completion_tokens": 1000}
        body = {"choices": [choice], "usage": usage, "service_tier": tier}
        provider.answer = lambda seen: Raw(json.dumps(body), content_type="application/json")
        model = Model("gpt-5", protocol="chat", base_url=provider.url, stream=False)
        model.endpoint.list_prices = "openai"
        return Agent(model).sync.run("Hello").cost.model

    assert cost("priority") == 2 * cost("default") == 4 * cost("flex") > 0
