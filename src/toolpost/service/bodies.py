"""Reading and writing JSON bodies, so that no field is ignored and no number is rounded."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, get_args

from fastapi import HTTPException, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from pydantic import BaseModel

from toolpost.basics.json_text import (
    Json,
    StrictError,
    dumps,
    holds_more_values,
    loads,
    loads_strict,
)

_ENVELOPE_VALUES = 100  # that a body may hold beside a call's arguments


class StrictRoute(APIRoute):
    """A route whose body is held to the same parser as a model's arguments."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if "requestBody" in (self.openapi_extra or {}):  # another protocol's, read by the route
            return handle
        filters = _query_names(self.dependant)
        is_listing = "limit" in filters

        async def handle_strictly(request: Request) -> Response:
            request = _StrictRequest(request.scope, request.receive)
            if is_listing:
                _check_filters(request, filters)
            if await request.body():
                check_content_type(request)
                has_fields = await request.json() not in ({}, None)
                if has_fields and self.body_field is None:
                    raise HTTPException(422, "This route takes no body.")
            return await handle(request)

        return handle_strictly


def _query_names(dependant: Dependant) -> set[str]:
    own = {parameter.alias for parameter in dependant.query_params}
    return own.union(*map(_query_names, dependant.dependencies))


def _check_filters(request: Request, known: set[str]) -> None:
    """A filter that was ignored would make a listing look like an answer to another question."""
    for name in request.query_params:
        if name not in known:
            listed = ", ".join(sorted(known))
            raise HTTPException(
                422, f"There is no filter {name[:64]!r}. The filters are: {listed}."
            )
        if len(request.query_params.getlist(name)) > 1:
            raise HTTPException(422, f"The filter {name!r} takes one value.")


class _StrictRequest(Request):
    async def json(self) -> Any:
        """Fractions are floats that remember their digits."""
        if not hasattr(self, "_parsed"):
            most = self.app.state.service.engine.config.limits.argument_values + _ENVELOPE_VALUES
            self._parsed = _parse(await self.body(), most)
        return self._parsed


def check_content_type(request: Request) -> None:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = kind.startswith("application/") and kind.endswith(("/json", "+json"))
    if not is_json:
        raise HTTPException(422, "Send the body as JSON, with Content-Type: application/json.")


def _parse(body: bytes, most_values: int) -> Any:
    if holds_more_values(body, most_values):
        raise HTTPException(422, f"The body holds more than {most_values} values.")
    try:
        text = body.decode(json.detect_encoding(body))
        loads_strict(text)
    except UnicodeDecodeError:
        raise HTTPException(422, "The body is not UTF-8.") from None
    except StrictError as error:
        raise HTTPException(422, f"The body is not strict JSON, since {error}.") from None
    return loads(text)


def reply(shape: type, record: Json, status: int = 200) -> Response:
    """The members of `record` that `shape` publishes. FastAPI's own encoder would round numbers."""
    return Response(dumps(_published(shape, record)), status, media_type="application/json")


def _published(shape: Any, value: Any) -> Any:
    """A shape that is no model, as `Call` is, publishes its whole record."""
    if isinstance(value, list):
        return [_published(_model_in(shape), item) for item in value]
    model = _model_in(shape)
    if model is None or value is None:
        return value
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    return {
        name: _published(field.annotation, value.get(name, field.default))
        for name, field in fields.items()
    }


def _model_in(shape: Any) -> type[BaseModel] | None:
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        return shape
    return next(filter(None, map(_model_in, get_args(shape))), None)
