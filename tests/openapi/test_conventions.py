from email import message_from_bytes

import pytest

from support.api import reply
from toolpost import Agent


def description(operation):
    return {"openapi": "3.2.0", "paths": {"/a": {"post": {"operationId": "op"} | operation}}}


def test_an_idempotent_call_waits_while_its_key_is_at_work(api):
    answers = iter([reply(504), reply(409, retry_after=0), reply(201, {"id": 7})])
    api.answer = lambda handler: next(answers)(handler)
    made = api.tool(description({}), effect="idempotent", confirm=False)
    call = Agent(None, [made]).sync.call(made)
    assert (call.status, call.result) == ("done", '{"id":7}')
    assert len({seen.headers["idempotency-key"] for seen in api.seen}) == 1


def test_each_part_of_a_multipart_body_has_its_media_type(api):
    fields = {"owner": {"type": "object"}, "rows": {"type": "string"}}
    form = {"schema": {"type": "object", "properties": fields}}
    form["encoding"] = {"rows": {"contentType": "text/csv"}}
    body = {"requestBody": {"content": {"multipart/form-data": form}}}
    made = api.tool(description(body), confirm=False)
    Agent(None, [made]).sync.call(made, {"owner": {"id": 1}, "rows": "a,b"})
    (seen,) = api.seen
    heading = f"content-type: {seen.headers['content-type']}\r\n\r\n".encode()
    parts = message_from_bytes(heading + seen.body).get_payload()
    found = [(part.get_content_type(), part.get_payload()) for part in parts]
    assert found == [("application/json", '{"id":1}'), ("text/csv", "a,b")]


@pytest.mark.parametrize("method", ["QUERY", "COPY"])
def test_the_newest_methods_and_shared_media_types_are_read(api, method):
    body = {"content": {"application/json": {"$ref": "#/components/mediaTypes/order"}}}
    operation = {"operationId": "op", "requestBody": body}
    item = (
        {"query": operation} if method == "QUERY" else {"additionalOperations": {method: operation}}
    )
    order = {"schema": {"type": "object", "properties": {"id": {"type": "integer"}}}}
    shared = {"components": {"mediaTypes": {"order": order}}}
    made = api.tool({"openapi": "3.2.0", "paths": {"/a": item}} | shared)
    assert (made.effect, list(made.schema["properties"])) == ("write", ["id"])
