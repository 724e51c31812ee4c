"""Blocks as HTML that survives an untrusted notebook: inline styles, literal colours, PNG figures, no script.

Text keeps the page's colour and backgrounds are translucent, so it reads in light and dark themes.
"""

import base64
from collections.abc import Iterable
from html import escape
from itertools import groupby
from urllib.parse import quote

from faultbook.views import blocks as b
from faultbook.views import figures

_TONES = {"bad": "198, 40, 40", "warn": "176, 98, 0", "good": "27, 125, 70", "neutral": "100, 108, 120"}
_SHADE = "background-color: rgba(128, 128, 128, 0.13)"
_MONO = "font-family: monospace; font-size: 12.5px; color: inherit"
_WRAP = "white-space: pre-wrap; word-break: normal; overflow-wrap: anywhere"
_PRE = f"{_MONO}; {_SHADE}; {_WRAP}; margin: 4px 0 8px 0; padding: 8px 10px"
_CELL = "text-align: left; vertical-align: top; padding: 4px 10px; max-width: none"
_SHORT_CELL = 22  # characters; a cell of no more stays on one line
_DIFF = {"+": "good", "-": "bad"}


def _literal(text: object) -> str:
    # JupyterLab typesets what lies between two dollars of one text node, so each gets a node of its own.
    plain = escape(b.printable(text))
    return plain.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def _prose(text: str) -> str:
    return "".join(
        f'<code style="{_MONO}; {_SHADE}; padding: 1px 3px">{_literal(piece)}</code>' if code else _literal(piece)
        for piece, code in b.spans(text)
    )


def _badge(tone: b.Tone, text: str) -> str:
    style = f"background-color: rgb({_TONES[tone]}); color: #ffffff; padding: 1px 7px; border-radius: 3px"
    return f'<span style="{style}; font-size: 12px; font-weight: bold; white-space: nowrap">{_literal(text)}</span>'


def _code(block: b.Code) -> str:
    lines = []
    for line in b.printable(block.text).strip("\n").split("\n"):
        tone = _DIFF.get(line[:1]) if block.diff else None
        shown = escape(line)
        lines.append(f'<span style="background-color: rgba({_TONES[tone]}, 0.25)">{shown}</span>' if tone else shown)
    return f'<pre style="{_PRE}">' + "\n".join(lines) + "</pre>"


def _quote(block: b.Quote) -> str:
    parts = []
    for source, lines in groupby(block.lines, key=lambda line: line.source):
        body = "\n".join(
            ("" if e.line is None else f'<span style="opacity: 0.6">{e.line}: </span>') + escape(b.printable(e.text))
            for e in lines
        )
        parts.append(f'<div style="font-size: 12px; opacity: 0.75">{_literal(source)}</div>')
        parts.append(f'<pre style="{_PRE}">{body}</pre>')
    return "".join(parts)


def _cell(tag: str, cell: str | b.Badge) -> str:
    if isinstance(cell, b.Badge):
        return f'<{tag} style="{_CELL}">{_badge(cell.tone, cell.text)}</{tag}>'
    wrapping = "normal" if len(cell) > _SHORT_CELL else "nowrap"
    return f'<{tag} style="{_CELL}; white-space: {wrapping}">{_prose(cell)}</{tag}>'


def _table(block: b.Table) -> str:
    def row(tag: str, cells: Iterable[str | b.Badge]) -> str:
        line = "background-color: transparent; border-bottom: 1px solid rgba(128, 128, 128, 0.3)"
        return f'<tr style="{line}">' + "".join(_cell(tag, cell) for cell in cells) + "</tr>"

    head = row("th", block.columns) if block.columns else ""
    style = "border-collapse: collapse; table-layout: auto; margin: 6px 0; font-size: 13px; color: inherit"
    return f'<table style="{style}">{head}{"".join(row("td", cells) for cells in block.rows)}</table>'


def _banner(block: b.Banner) -> str:
    tone = _TONES[block.tone]
    style = f"border-left: 5px solid rgb({tone}); background-color: rgba({tone}, 0.12); padding: 8px 14px"
    title = f'<span style="font-size: 17px; font-weight: bold">{_prose(block.title)}</span>'
    text = f'<div style="margin-top: 4px">{_prose(block.text)}</div>' if block.text else ""
    return f'<div style="{style}; margin: 6px 0">{_badge(block.tone, block.label)} {title}{text}</div>'


def _block(block: b.Block) -> str:
    match block:
        case b.Heading(text, level):
            size, above = {1: (24, 4), 2: (19, 26)}.get(level, (15, 14))
            style = f"font-size: {size}px; font-weight: bold; margin: {above}px 0 4px 0"
            return f'<div role="heading" aria-level="{level}" style="{style}">{_prose(text)}</div>'
        case b.Text(text, muted):
            return f'<div style="margin: 5px 0{"; opacity: 0.75; font-size: 13px" * muted}">{_prose(text)}</div>'
        case b.Banner():
            return _banner(block)
        case b.Quote():
            return _quote(block)
        case b.Code():
            return _code(block)
        case b.Table():
            return _table(block)
        case b.Items(items, ordered):
            tag = "ol" if ordered else "ul"
            body = "".join(f"<li>{_prose(text)}{_code(b.Code(code)) if code else ''}</li>" for text, code in items)
            return f'<{tag} style="margin: 4px 0; padding-left: 24px">{body}</{tag}>'
        case b.Link(text, file):
            style = "color: #2b83d6; font-weight: bold; text-decoration: underline"
            return f'<div style="margin: 6px 0"><a href="./{quote(file)}" style="{style}">{_literal(text)}</a></div>'
        case b.Details(summary, inner):
            head = f'<summary style="cursor: pointer">{_prose(summary)}</summary>'
            return f'<details style="margin: 6px 0">{head}{"".join(map(_block, inner))}</details>'
        case b.Picture():
            caption = _block(b.Text(block.caption, muted=True)) if block.caption else ""
            return image(figures.png(block), block.title) + caption


def image(png: bytes, title: str) -> str:
    data, alt = base64.b64encode(png).decode(), escape(b.printable(title))
    return f'<div><img src="data:image/png;base64,{data}" alt="{alt}" style="max-width: 100%; margin-top: 8px"></div>'


def render(blocks: Iterable[b.Block]) -> str:
    style = "max-width: 960px; font-size: 14px; line-height: 1.45; overflow-wrap: break-word"
    return f'<div style="{style}">{"".join(map(_block, blocks))}</div>'
