"""What can be wrong with an episode file."""

from typing import NamedTuple

# No episode can be made of a line that has one of these.
UNREADABLE = {
    "json": "lines that are not JSON",
    "field": "fields that are missing or of the wrong type",
    "action": "unknown actions and bad arguments",
    "box": "boxes that are not four numbers",
    "missing-image": "screenshots that are not there",
    "bad-image": "screenshots that cannot be used",
}
ERRORS = UNREADABLE | {
    "coordinate": "points that are not in the screenshot's pixels",
    "coordinate-setting": "points that seem to be stored another way than --coordinates says",
    "box-place": "boxes that are not in the screenshot's pixels",
    "label": "labels that cannot be understood",
    "check-options-required": "steps without check_options",
    "empty": "nothing to read",
}
WARNINGS = {
    "no-terminate": "successful episodes that never terminate, so an agent trained on them never declares done; "
    "`tapwise data convert --terminate` appends the step",
    "early-terminate": "steps that follow a terminate",
    "swipe-setting": "swipes that seem to be stored another way than --swipes says",
    "swipe-direction": "swipes whose path conflicts with their direction label",
    "swipes-converted": "episodes whose swipes were converted before, and are left as they are",
    "no-check-options": "steps without check_options; --write-normalized fills them in",
    "other-check-options": "check_options that name another action",
    "odd-box": "boxes that reach past the screen or miss their point",
    "repeated-id": "episode ids that occur twice",
}


class Problem(NamedTuple):
    kind: str
    line: int | None  # from 1; None for the whole file
    step: int | None  # from 1; None for the whole episode
    message: str

    @property
    def reason(self) -> str:
        return f"step {self.step}: {self.message}" if self.step else self.message
