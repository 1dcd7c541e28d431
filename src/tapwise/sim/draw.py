"""Turns placed elements into pixels. Glyphs and shapes are cached masks, pasted in the wanted colour.

`draw` is the plain renderer, which `compose` is tested against.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tapwise.sim.cache import bounded
from tapwise.sim.layout import Element, Profile

Box = tuple[int, int, int, int]

ICONS = {
    "add": "\ue145",
    "alarm": "\ue855",
    "back": "\ue5c4",
    "battery": "\ue1a4",
    "block": "\ue14b",
    "brightness": "\ue3ab",
    "call": "\ue0b0",
    "chat": "\ue0b7",
    "check": "\ue5ca",
    "delete": "\ue872",
    "edit": "\ue3c9",
    "hang_up": "\ue0b1",
    "lock": "\ue897",
    "note": "\ue873",
    "person": "\ue7fd",
    "pin": "\uf10d",
    "send": "\ue163",
    "settings": "\ue8b8",
    "signal": "\ue1c8",
    "star": "\ue838",
    "volume": "\ue050",
    "wifi": "\ue63e",
}
WHITE, INK, GREY, LINE, BAR = "#ffffff", "#1b1b1f", "#8a8a92", "#ececf1", "#f1f3f9"
_TEXT_FONT, _ICON_FONT = "Roboto-Medium.ttf", "MaterialIcons-Regular.ttf"
_DIMMED = [value * 3 // 5 for value in range(256)] * 3


@cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    # The basic engine is in every build of Pillow, so the pixels do not depend on optional libraries.
    return ImageFont.truetype(Path(__file__).parent / "fonts" / name, size, layout_engine=ImageFont.Layout.BASIC)


def text_font(size: int) -> ImageFont.FreeTypeFont:
    return _font(_TEXT_FONT, size)


class Mask:
    """How much of a colour each pixel takes. Unlike an image, it can be part of a cache's key."""

    def __init__(self, image: Image.Image) -> None:
        self.image, (self.width, self.height) = image, image.size
        self.bytes = 2 * (self.width * self.height + 500)  # with its trimmed copy

    @cached_property
    def trimmed(self) -> tuple[Box, Image.Image]:
        """The part that is not blank, and where it lies."""
        box = self.image.getbbox() or (0, 0, 0, 0)
        return box, self.image.crop(box)


@bounded(16 << 20, lambda mask, *_: mask.bytes)
def _glyphs(text: str, name: str, size: int) -> Mask:
    font = _font(name, size)
    mask = Image.new("L", (max(1, round(font.getlength(text))), size // 4 * 2 + size + 2))
    ImageDraw.Draw(mask).text((0, mask.height // 2), text, 255, font, anchor="lm")
    return Mask(mask)


@bounded(16 << 20, lambda mask, *_: mask.bytes)
def _rounded(width: int, height: int, radius: int) -> Mask:
    mask = Image.new("L", (width * 4, height * 4))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, width * 4 - 1, height * 4 - 1), radius * 4, 255)
    return Mask(mask.reduce(4))


@bounded(48 << 20, lambda image, _: 4 * image.width * image.height)
def wallpaper(size: tuple[int, int]) -> Image.Image:
    return ImageOps.colorize(Image.linear_gradient("L").resize(size), "#f6f8ff", "#c9d6fb")


def dimmed(image: Image.Image) -> Image.Image:
    return image.point(_DIMMED)


class Painter(ABC):
    """One method for each kind of element, made of the four strokes that a renderer supplies."""

    def __init__(self, profile: Profile) -> None:
        self.p, self.em = profile, profile.font
        self.gutter = round(self.em * (16 / 7 if profile.columns == 2 else 3.6))  # where a row's label starts

    @abstractmethod
    def blend(self, mask: Mask, left: int, top: int, color: str) -> None: ...

    @abstractmethod
    def fill(self, box: Box, color: str) -> None: ...

    @abstractmethod
    def backdrop(self) -> None: ...

    @abstractmethod
    def dim(self) -> None: ...

    def paint(self, element: Element) -> None:
        getattr(self, element.kind)(element)

    def stamp(self, mask: Mask, x: int, y: int, color: str) -> None:
        self.blend(mask, x - mask.width // 2, y - mask.height // 2, color)

    def label(self, text: str, x: int, y: int, color: str = INK, scale: float = 1, room: int = 0) -> int:
        """Centred on x, or starting at x and cut to `room`. Returns where it ends."""
        mask = _glyphs(" ".join(text[:80].splitlines()), _TEXT_FONT, round(self.em * scale))
        if 0 < room < mask.width:
            mask = Mask(mask.image.crop((0, 0, room, mask.height)))
        self.stamp(mask, x + mask.width // 2 if room else x, y, color)
        return x + mask.width

    def symbol(self, name: str, x: int, y: int, color: str, size: float) -> None:
        self.stamp(_glyphs(ICONS[name], _ICON_FONT, round(size)), x, y, color)

    def shape(self, x: int, y: int, width: float, height: float, color: str, radius: float | None = None) -> None:
        self.stamp(_rounded(round(width), round(height), round(height / 2 if radius is None else radius)), x, y, color)

    def wallpaper(self, e: Element) -> None:
        self.backdrop()

    def app(self, e: Element) -> None:
        x, side = e.centre[0], e.box[2] - e.box[0]
        y = e.box[1] + round(side * 0.34)
        self.shape(x, y, side * 0.58, side * 0.58, e.color)
        self.symbol(e.icon, x, y, WHITE, side * 0.36)
        self.label(e.label, x, e.box[1] + round(side * 0.79), scale=0.85 if self.p.columns == 2 else 0.75)

    def status(self, e: Element) -> None:
        height, y = e.box[3], e.centre[1]
        size = max(9, height // 2)
        self.label(e.label, size // 2 if size == 9 else size, y, scale=size * 0.9 / self.em, room=self.p.width)
        for i, name in enumerate(("battery", "signal", "wifi")):
            self.symbol(name, self.p.width - round(size * (1 + 1.15 * i)), y, INK, size)
        thickness = max(2, self.em // 5)
        self.shape(
            self.p.width // 2, self.p.height - thickness * (1 if size == 9 else 2), self.p.width / 4, thickness, GREY
        )

    def bar(self, e: Element) -> None:
        self.fill(e.box, BAR)

    def icon(self, e: Element) -> None:
        self.symbol(e.icon, *e.centre, INK, self.em * 1.25)

    def title(self, e: Element) -> None:
        scale = 1 if self.p.columns == 2 else 1.15
        self.label(e.label, self.gutter, e.centre[1], scale=scale, room=e.box[2] - self.gutter)

    def row(self, e: Element) -> None:
        y, em, width = e.centre[1], self.em, self.p.width
        self.fill((self.gutter, e.box[3] - max(1, em // 20), width, e.box[3]), LINE)
        if e.icon:
            side = min(self.gutter * 0.72, em * 2.2)
            self.shape(self.gutter // 2, y, side, side, BAR)
            self.symbol(e.icon, self.gutter // 2, y, e.color, side * 0.65)
        self.label(e.label, self.gutter, y, room=width - self.gutter * (1 if e.checked is None else 2))
        if e.checked is not None:
            x, height = width - round(self.gutter * 0.57), self.gutter * 0.42
            self.shape(x, y, height * 1.75, height, e.color if e.checked else "#d4d5dc")
            knob = round(height * 0.375) * (1 if e.checked else -1)
            self.shape(x + knob, y, height * 0.72, height * 0.72, WHITE if e.checked else GREY)

    def field(self, e: Element) -> None:
        (x, y), em = e.centre, self.em
        width, height, border = self.p.width - em * 0.6, self.p.row * 0.8, max(1, em // 14) * (2 if e.focused else 1)
        self.shape(x, y, width, height, e.color if e.focused else GREY, em * 0.4)
        self.shape(x, y, round(width) - 2 * border, round(height) - 2 * border, WHITE, em * 0.3)
        self.symbol("edit", self.gutter // 2 + 1, y, e.color if e.focused else GREY, em)
        end = self.label(
            e.text or e.label, self.gutter, y, INK if e.text else "#b4b4bc", room=round(width) - self.gutter
        )
        if e.focused:
            self.shape(end + border if e.text else self.gutter - border, y, border, em * 1.15, e.color, 0)

    def scrollbar(self, e: Element) -> None:
        self.fill(e.box, GREY)

    def scrim(self, e: Element) -> None:
        self.dim()

    def dialog(self, e: Element) -> None:
        self.shape(*e.centre, e.box[2] - e.box[0], e.box[3] - e.box[1], WHITE, self.em)
        self.label(e.label, e.centre[0], e.box[1] + round(self.p.row * 0.55), scale=1.1)

    def button(self, e: Element) -> None:
        self.label(e.label, *e.centre, e.color)

    def toast(self, e: Element) -> None:
        self.shape(*e.centre, e.box[2] - e.box[0], self.p.row * 0.7, "#303036")
        self.label(e.label, *e.centre, WHITE, 0.9)


class _Canvas(Painter):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.image = Image.new("RGB", (profile.width, profile.height), WHITE)

    def blend(self, mask: Mask, left: int, top: int, color: str) -> None:
        self.image.paste(color, (left, top), mask.image)

    def fill(self, box: Box, color: str) -> None:
        self.image.paste(color, box)

    def backdrop(self) -> None:
        self.image.paste(wallpaper(self.image.size))

    def dim(self) -> None:
        self.image = dimmed(self.image)


def draw(profile: Profile, elements: Sequence[Element]) -> Image.Image:
    canvas = _Canvas(profile)
    for element in elements:
        canvas.paint(element)
    return canvas.image
