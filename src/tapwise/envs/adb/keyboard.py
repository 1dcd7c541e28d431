"""Keys and exact text."""

import base64
import re
import time
import unicodedata
from collections.abc import Callable

from tapwise.core import EnvError

ADB_KEYBOARD = "com.android.adbkeyboard/.AdbIME"
BIND_SECONDS = 1.0  # a keyboard that was just chosen misses broadcasts, and nothing tells when it starts to listen
_CHUNK = 500  # characters a command, well inside adb's limit on a line
_KEYS = {"DELETE": "DEL", "BACKSPACE": "DEL", "RETURN": "ENTER", "ESC": "ESCAPE", "RECENTS": "APP_SWITCH"}
_CTRL, _A, _MOVE_END, _DEL = 113, 29, 123, 67


class NoKeyboardError(EnvError):
    """Nothing was typed."""


def as_ascii(text: str) -> str:
    """What AndroidWorld's own typing keeps."""
    return re.sub(r"[^ -~\n]", "", unicodedata.normalize("NFKD", text))


class Keyboard:
    def __init__(self, serial: str, shell: Callable[..., str]) -> None:
        self._serial, self._shell = serial, shell
        self._undo: list[list[str]] = []

    def press(self, key: str) -> None:
        """A key's name, such as `volume_up` or `KEYCODE_TAB`, its number, or `clear`. Anything else is ignored."""
        name = re.sub(r"[ -]", "_", key.strip().upper())
        if name == "CLEAR":
            self.clear()
        elif re.fullmatch(r"[0-9]{1,3}|KEYCODE_[A-Z0-9_]{1,40}", name):
            self._shell(["input", "keyevent", name])
        elif re.fullmatch(r"[A-Z][A-Z0-9_]{0,40}", name):
            self._shell(["input", "keyevent", f"KEYCODE_{_KEYS.get(name, name)}"])

    def clear(self) -> None:
        """Empty the focused field."""
        # Before Android 13, `input` cannot hold Ctrl down.
        level = self._shell(["getprop", "ro.build.version.sdk"])
        if level.isdecimal() and int(level) >= 33:
            self._shell(["input", "keycombination", _CTRL, _A])
            self._shell(["input", "keyevent", _DEL])
        else:
            self._shell(["input", "keyevent", _MOVE_END, *[_DEL] * _CHUNK])

    def type(self, text: str) -> None:
        """Insert at the caret."""
        chunks = [text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK)]
        if re.fullmatch(r"[ -~\n]*", text):
            # `input text` reads %s as a space, so a real one goes in two halves.
            for piece in (piece for chunk in chunks for piece in re.split(r"(\n)|(?<=%)(?=s)", chunk) if piece):
                if piece == "\n":
                    self.press("ENTER")
                else:
                    self._shell(["input", "text", piece.replace(" ", "%s")])
            return
        self._choose_adb_keyboard()
        for chunk in chunks:
            encoded = base64.b64encode(chunk.encode(errors="replace")).decode()
            self._shell(["am", "broadcast", "-a", "ADB_INPUT_B64", "--es", "msg", encoded])

    def restore(self) -> None:
        """Give the user their own keyboard back."""
        while self._undo:
            self._shell(self._undo[0], check=False)
            del self._undo[0]

    def _current(self) -> str:
        return self._shell(["settings", "get", "secure", "default_input_method"])

    def _choose_adb_keyboard(self) -> None:
        """Its broadcast reports success even when nothing receives it."""
        if (own := self._current()) == ADB_KEYBOARD:
            return
        problem = f"{self._serial} cannot type text beyond ASCII without ADB Keyboard"
        if ADB_KEYBOARD not in self._shell(["ime", "list", "-a", "-s"]).split():
            raise NoKeyboardError(
                f"{problem}; get it from github.com/senzhk/ADBKeyBoard and `adb install ADBKeyboard.apk`"
            )
        was_enabled = ADB_KEYBOARD in self._shell(["ime", "list", "-s"]).split()
        self._undo = self._undo or [["ime", "set", own], *([] if was_enabled else [["ime", "disable", ADB_KEYBOARD]])]
        for verb in ("enable", "set"):
            self._shell(["ime", verb, ADB_KEYBOARD], check=False)
        if self._current() != ADB_KEYBOARD:
            raise NoKeyboardError(
                f"{problem}, which adb could not turn on; enable it in Settings, under on-screen keyboards"
            )
        time.sleep(BIND_SECONDS)
