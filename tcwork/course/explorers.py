"""Two small interactive pictures: where an element lives, and the bits of a number."""

from __future__ import annotations

import math
from html import escape

import ipywidgets as widgets

from tcwork.course.formats import FORMATS
from tcwork.course.layouts import Index, memory_order
from tcwork.ui import cards, words

_SHAPE = (1, 8, 2, 3)
_ORDERS = {
    "NCHW": "a whole image for each channel",
    "NHWC": "all channels of a pixel together",
    "NCHW_VECT_C": "NCHW, of vectors of 4 channels",
}


class LayoutExplorer(widgets.VBox):
    def __init__(self) -> None:
        labels = {"c": "Channel c", "h": "Row h", "w": "Column w"}
        self.sliders = {
            name: widgets.IntSlider(start, 0, extent - 1, description=label, layout={"width": "250px"})
            for (name, label), extent, start in zip(labels.items(), _SHAPE[1:], (5, 0, 1), strict=True)
        }
        self.picture = widgets.HTML()
        super().__init__([widgets.HBox(list(self.sliders.values()), layout={"flex_flow": "row wrap"}), self.picture])
        self.add_class("tcw").add_class("tcw-layouts")
        for slider in self.sliders.values():
            slider.observe(lambda _: self._draw(), "value")
        self._draw()

    def __repr__(self) -> str:
        return "<where an element lives in NCHW, NHWC and NCHW_VECT_C>"

    def _draw(self) -> None:
        c, h, w = (slider.value for slider in self.sliders.values())
        key = (
            "One image of 8 channels and 2 × 3 pixels. Each box is one address, and shows its channel. "
            "Shaded: the channels of your pixel, which one output sums over. Outlined: your element."
        )
        strips = "".join(_strip(layout, (0, c, h, w)) for layout in _ORDERS)
        self.picture.value = cards.stylesheet("course") + strips + cards.soft(key)


def _strip(layout: str, chosen: Index) -> str:
    order = memory_order(_SHAPE, layout)
    in_pixel = [index[2:] == chosen[2:] for index in order]
    pieces = sum(inside and not before for before, inside in zip([False, *in_pixel], in_pixel, strict=False))
    boxes = "".join(
        f'<span class="{"tcw-pixel" * inside} {"tcw-chosen" * (index == chosen)}" '
        f'title="address {address}: c={index[1]}, h={index[2]}, w={index[3]}">{index[1]}</span>'
        for address, (index, inside) in enumerate(zip(order, in_pixel, strict=True))
    )
    return (
        f"<p><b>{layout}</b>: {_ORDERS[layout]}. Your element is at address <b>{order.index(chosen)}</b>, and its "
        f'pixel is in <b>{pieces}</b> piece{"s" * (pieces > 1)}.</p><div class="tcw-strip">{boxes}</div>'
    )


class BitExplorer(widgets.VBox):
    def __init__(self, start: float) -> None:
        self.number = widgets.Text(repr(start), description="A number")
        self.picture = widgets.HTML()
        super().__init__([self.number, self.picture])
        self.add_class("tcw").add_class("tcw-bits")
        self.number.observe(lambda _: self._draw(), "value")
        self._draw()

    def __repr__(self) -> str:
        return f"<the bits of {self.number.value} in {', '.join(FORMATS)}>"

    def _draw(self) -> None:
        try:
            x = float(self.number.value.replace("−", "-"))
        except ValueError:
            x = math.nan
        if math.isfinite(x):
            head = (
                "<th>Format</th><th>Sign, exponent, mantissa</th><th>Holds</th><th>Relative error</th><th>Largest</th>"
            )
            shown = f"<table><tr>{head}</tr>{''.join(_bits_row(name, x) for name in FORMATS)}</table>"
        else:
            shown = f"<p>Type a finite number, such as 0.1 or 7e4; got {escape(repr(self.number.value))}.</p>"
        self.picture.value = cards.stylesheet("course") + shown


def _bits_row(name: str, x: float) -> str:
    stored = FORMATS[name].store(x)
    parts = {"sign": stored.sign, "exponent": stored.exponent, "mantissa": stored.mantissa}
    bits = "".join(f'<span class="tcw-{part}">{digits}</span>' for part, digits in parts.items() if digits)
    error = "overflow" if not math.isfinite(stored.value) else words.two_digits(abs(stored.value / x - 1) if x else 0)
    largest = f"{FORMATS[name].largest:,.{5 if FORMATS[name].largest < 1e6 else 2}g}"
    cells = (f"<b>{name}</b>", bits, f"{stored.value:.9g}", error, largest)
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
