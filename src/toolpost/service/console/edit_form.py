"""Changing a call's arguments: a form, then the change to look over, then the approval."""

import unicodedata
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Form, Request, Response
from starlette.datastructures import FormData

from toolpost.basics.errors import ConflictError, UsageError
from toolpost.basics.json_text import StrictError, loads_strict, to_text
from toolpost.journal.runs.read import find_call
from toolpost.machine import views
from toolpost.machine.calls.record import arguments_of
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.service.console import view_models
from toolpost.service.console.inbox import call_page
from toolpost.service.console.list_params import ListParams, QueryParams
from toolpost.service.console.page_request import PageRequest, PostingForm, ReadingPage

router = APIRouter(prefix="/console/calls/{call_id}/edit")


class Field(NamedTuple):
    name: str
    before: Any
    is_text: bool  # any other value is typed as JSON
    original: str  # as the form first showed it
    typed: str

    @property
    def is_changed(self) -> bool:
        return self.typed.splitlines() != self.original.splitlines()  # browsers send CRLF

    @property
    def is_readable(self) -> bool:
        try:
            self.value()
        except StrictError:
            return False
        return True

    def value(self) -> Any:
        text = self.typed.replace("\r\n", "\n")
        narrow = unicodedata.normalize("NFKC", text).replace("。", ".").strip()
        if narrow.replace(".", "", 1).isdecimal() and _is_amount(self.before):
            text = narrow  # a Chinese keyboard types digits and stops of full width
        return text if self.is_text else loads_strict(text)


@router.get("")
async def form(viewer: ReadingPage, params: QueryParams, call_id: str) -> Response:
    loaded, call = await viewer.engine.read(find_call, viewer.access, call_id)
    if "edit" not in view_models.actions(viewer.access, loaded.run, call):
        return viewer.browser.go(f"/calls/{call.id}{params.query()}")
    fields = _fields(loaded, call, FormData())
    return await call_page(viewer, params, call_id, "edit.html", fields=fields, shown=call.version)


@router.post("")
async def submit(
    request: Request,
    viewer: PostingForm,
    params: QueryParams,
    call_id: str,
    version: Annotated[int, Form()],
    step: Annotated[str, Form()] = "review",
    leaves: Annotated[str, Form()] = "",
) -> Response:
    loaded, call = await viewer.engine.read(find_call, viewer.access, call_id)
    may_edit = "edit" in view_models.actions(viewer.access, loaded.run, call)
    if not may_edit or call.version != version:
        return await _too_late(viewer, params, call_id, version)
    fields = _fields(loaded, call, await request.form())
    changed = [field for field in fields if field.is_changed]

    async def show(template: str, problem: dict[str, str] | None = None, **more: Any) -> Response:
        values = {"fields": fields, "shown": version, "problem": problem, **more}
        return await call_page(viewer, params, call_id, template, 422 if problem else 200, **values)

    if step == "form":
        return await show("edit.html")
    if not changed:
        return await show("edit.html", {"kind": "unchanged"})
    if not all(field.is_readable for field in changed):
        return await show("edit.html", {"kind": "unreadable"})
    try:
        arguments = {field.name: field.value() for field in changed}
        trial = await viewer.engine.decisions.try_edit(viewer.access, call_id, arguments)
        edited = view_models.call_view(viewer.access, trial, trial.run.calls[call_id])
        if step != "approve" or leaves != edited["status"]:  # the rule may have changed since
            return await show("review.html", edited=edited)
        after = await viewer.engine.decisions.approve(viewer.access, call_id, arguments, version)
    except ConflictError:
        return await _too_late(viewer, params, call_id, version)
    except UsageError as error:
        detail = views.text_of(loaded, str(error).rpartition("could not run. ")[2])
        return await show("edit.html", {"kind": "refused", "detail": detail or ""})
    return _receipt(viewer, params, after, after.run.calls[call_id])


def _receipt(
    viewer: PageRequest, params: ListParams, loaded: LoadedRun, call: CallState
) -> Response:
    run = loaded.run
    if viewer.access.sees_call(run.opened.agent, run.principal, call.seen_by):
        return viewer.browser.go(f"/calls/{call.id}{params.query()}", "edit", call.id)
    view = view_models.call_view(viewer.access, loaded, call)
    return viewer.browser.page("handed_over.html", call=view, params=params)


async def _too_late(
    viewer: PageRequest, params: ListParams, call_id: str, version: int
) -> Response:
    problem = {"kind": "conflict", "action": "edit", "version": version, "words": ""}
    return await call_page(viewer, params, call_id, status=409, problem=problem)


def _fields(loaded: LoadedRun, call: CallState, typed: FormData) -> list[Field]:
    arguments = arguments_of(loaded, call, exact=True)
    schemas = call.offer.spec.schema.get("properties", {}) if call.offer else {}
    fields = []
    for name in call.hold.request.editable if call.hold else ():
        before = arguments.get(name)
        is_text = isinstance(before, str)
        original = before if isinstance(before, str) else to_text(before)
        if before is None:
            is_text, original = _takes_text(schemas.get(name, {})), ""
        text = str(typed.get(f"argument.{name}", original))
        fields.append(Field(name, before, is_text, original, text))
    return fields


def _takes_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    return "string" in schema.get("type", ()) or any(map(_takes_text, schema.get("anyOf", ())))


def _is_amount(value: Any) -> bool:
    return str(value).replace(".", "", 1).isdecimal()
