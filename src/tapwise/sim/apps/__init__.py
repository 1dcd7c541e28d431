"""One module for each app, with its task templates."""

from tapwise.sim.apps import clock, contacts, messages, notes, settings
from tapwise.sim.tasks import Suite

_STARTER = (settings, contacts, notes, clock, messages)

SUITES = {
    "starter": Suite(
        apps=tuple(module.APP for module in _STARTER),
        templates={name: template for module in _STARTER for name, template in module.TEMPLATES.items()},
    )
}
