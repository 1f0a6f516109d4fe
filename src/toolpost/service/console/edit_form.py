"""Changing a call's arguments: a form, then the change to look over, then the approval."""

from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response

from toolpost.basics.errors import ConflictError, UsageError
from toolpost.journal.runs.read import find_call
from toolpost.machine import views
from toolpost.machine.calls.admission import reason_in
from toolpost.machine.calls.commands import BadEditError
from toolpost.service.console import view_models
from toolpost.service.console.edit_fields import fields_of
from toolpost.service.console.inbox import call_page
from toolpost.service.console.list_params import ListParams, QueryParams
from toolpost.service.console.page_request import PageRequest, PostingForm, ReadingPage

router = APIRouter(prefix="/console/calls/{call_id}/edit")


@router.get("")
async def form(viewer: ReadingPage, params: QueryParams, call_id: str) -> Response:
    loaded, call = await viewer.engine.read(find_call, viewer.access, call_id)
    if "edit" not in view_models.actions(viewer.access, loaded.run, call):
        return viewer.browser.go(f"/calls/{call.id}{params.query()}")
    fields = fields_of(loaded, call, {})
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
    fields = fields_of(loaded, call, await request.form())
    changed = [field for field in fields if field.is_changed]

    async def show(template: str, problem: dict[str, str] | None = None, **more: Any) -> Response:
        values = {"fields": fields, "shown": version, "problem": problem, **more}
        return await call_page(viewer, params, call_id, template, 422 if problem else 200, **values)

    if step == "form":
        return await show("edit.html")
    if not changed:
        return await show("edit.html", {"kind": "unchanged"})
    if any(field.is_wrong for field in changed):
        return await show("edit.html", {"kind": "unreadable"})
    try:
        arguments = {field.name: field.value() for field in changed}
        trial = await viewer.engine.decisions.try_edit(viewer.access, call_id, arguments)
        if trial is None:
            return await show("edit.html", {"kind": "unchanged"})
        edited = view_models.call_view(viewer.access, trial, trial.run.calls[call_id])
        if step != "approve" or leaves != edited["status"]:  # the rule may have changed since
            return await show("review.html", edited=edited)
        await viewer.engine.decisions.approve(viewer.access, call_id, arguments, version)
    except ConflictError:
        return await _too_late(viewer, params, call_id, version)
    except BadEditError as error:
        detail = views.text_of(loaded, reason_in(error.result))
        return await show("edit.html", {"kind": error.rule or "", "detail": detail or ""})
    except UsageError as error:
        detail = views.text_of(loaded, str(error))
        return await show("edit.html", {"kind": "unusable", "detail": detail or ""})
    return viewer.browser.go(f"/calls/{call_id}{params.query()}", "edit", call_id)


async def _too_late(
    viewer: PageRequest, params: ListParams, call_id: str, version: int
) -> Response:
    problem = {"kind": "conflict", "action": "edit", "version": version, "words": ""}
    return await call_page(viewer, params, call_id, status=409, problem=problem)
