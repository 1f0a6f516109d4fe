"""Ollama never gets a history whose start it would drop."""

from fastapi import FastAPI, Request

from support.system import serving
from toolpost import Agent, Model


def test_a_history_is_compacted_to_the_context_that_ollama_serves():
    app, loaded, sizes = FastAPI(), [], []

    @app.get("/api/ps")
    def running_models():
        return {"models": loaded}

    @app.post("/api/generate")
    def load():
        loaded.append({"name": "small:latest", "context_length": 1000})

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        sizes.append(sum(len(each["content"]) for each in (await request.json())["messages"]) // 4)
        message = {"role": "assistant", "content": "Fine."}
        return {"choices": [{"message": message, "finish_reason": "stop"}]}

    with serving(app) as url:
        agent = Agent(Model("ollama/small", base_url=f"{url}/v1"), instructions="Be brief.").sync
        ends = {agent.run("word " * 200, conversation="c").status for _ in range(8)}
        too_large = agent.run("word " * 2000)
    assert (ends, max(sizes) < 1000) == ({"done"}, True)
    assert (too_large.status, "OLLAMA_CONTEXT_LENGTH" in too_large.reason) == ("failed", True)
