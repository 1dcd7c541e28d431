from functools import partial
from random import Random
from typing import Any

from tapwise.sim.apps.common import long_list
from tapwise.sim.phone import App, Phone
from tapwise.sim.tasks import Job, Part, Template, Write
from tapwise.sim.widgets import Button, Field, Page, Row
from tapwise.sim.words import NAMES, WORDS


def content(rng: Random) -> dict[str, Any]:
    return {name: rng.sample(WORDS, rng.randint(0, 2)) for name in long_list(rng, NAMES)}


def home(phone: Phone) -> Page:
    return Page("Messages", [Row(name, partial(phone.push, thread, name), "chat") for name in phone.data["Messages"]])


def thread(phone: Phone, name: str) -> Page:
    messages = phone.data["Messages"][name]

    def send() -> None:
        view = phone.views[-1]
        if text := view.draft.strip():
            messages.append(text)
            view.draft, view.focused, phone.toast = "", False, "Sent"

    return Page(name, [Field("Message"), *map(Row, reversed(messages))], Button("Send", send, "send"))


def send_word(phone: Phone, rng: Random) -> Job:
    name, word = rng.choice(list(phone.data["Messages"])), rng.choice(WORDS)
    wanted = [*phone.data["Messages"][name], word]
    part = Part({("Messages", name): wanted}, ("Messages", name, Write(word), "Send"))
    return Job(phone, f'Send "{word}" to {name}', part)


APP = App("Messages", "chat", "#2e8b4f", content, home)
TEMPLATES = {"messages.send": Template(send_word, 10)}
