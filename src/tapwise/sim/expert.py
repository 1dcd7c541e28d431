"""The scripted expert. It follows a job's route through ordinary actions, from wherever the phone is."""

from tapwise.core import Action, Reply
from tapwise.sim.phone import Phone
from tapwise.sim.tasks import BACK, Job, Write
from tapwise.sim.tree import on_top
from tapwise.sim.widgets import Field, Page, Row

_BACK = Action("system_button", button="Back")


def expert(phone: Phone, job: Job) -> Reply:
    part = next((part for part in job.parts if not part.done(phone.data)), None)
    if part is None:
        return Reply(Action("terminate", status="success"), "The task is done")
    route = list(part.route)
    for view in phone.views:
        if not route or route.pop(0) != view.opened_by:
            return Reply(_BACK, "I need another page")
    step = route[0]
    if isinstance(step, Write):
        view, page = phone.views[-1], phone.page()
        if view.draft == step.text:
            step = route[1]
        elif view.focused:
            return Reply(Action("type", text=step.text), "The field is ready")
        else:
            assert isinstance(page, Page)
            step = next(row.hint for row in page.rows if isinstance(row, Field))
    assert isinstance(step, str)
    return Reply(_BACK, "Leaving saves it") if step == BACK else _reach(phone, step)


def _reach(phone: Phone, label: str) -> Reply:
    for element in on_top(phone.elements):
        if element.clickable and element.label == label:
            return Reply(Action("click", coordinate=element.centre), f"I need {label}, in view")
    page, p = phone.page(), phone.profile
    labels = [row.label if isinstance(row, Row) else None for row in page.rows] if isinstance(page, Page) else []
    if label not in labels:
        return Reply(Action("terminate", status="failure"), f"{label} is gone")
    high, low = (p.width // 2, p.top + p.row // 2), (p.width // 2, p.top + p.rows * p.row - p.row // 2)
    start, end = (low, high) if labels.index(label) > phone.views[-1].scroll else (high, low)
    return Reply(Action("swipe", coordinate=start, coordinate2=end), f"I need {label}, not in view")
