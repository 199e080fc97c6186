"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import math
import re
import time
from collections.abc import Iterable, Sequence

from ..text import plain
from . import rows
from .progress import DAY
from .report import BINS, BREAKS, QUESTIONS, STOPPED, Question, Report
from .run import DOUBTS, Run

SHOWN_GROUPS = 25
WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 520, 210, 52, 10, 26  # of a plot
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #6b7280 }
:root { --held: #7c93b8; --spare: #e69f00; --over: #d1495b }
@media (prefers-color-scheme: dark) { :root { --dim: #a1a7b3 } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { margin: 2.4rem 0 0 } h3 { font-size: 1em; margin: 1.4rem 0 0 }
p { margin: .3rem 0 .8rem } p, li, th, figcaption, .tiles span { color: var(--dim) }
.tiles, .plots { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fit, minmax(19rem, 1fr)) }
.tiles { grid-template-columns: repeat(auto-fit, minmax(13rem, 1fr)) } figure { max-width: 36rem }
.tiles a { border: 1px solid var(--line); border-radius: 8px; padding: .8rem 1rem; color: inherit }
.tiles a { text-decoration: none } .tiles b { display: block; font-size: 1.25em }
figure { margin: 1.4rem 0 0 } figcaption b { display: block; color: CanvasText }
svg text { font-size: 15px; fill: var(--dim) } svg line { stroke: var(--line) }
.held { fill: var(--held) } .spare { fill: var(--spare); background: var(--spare) }
.over { fill: var(--over); background: var(--over) }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--line); text-align: left; white-space: nowrap }
th { font-size: .8em } td { vertical-align: baseline } td:last-child { white-space: normal }
td span { display: block; min-width: 6rem; max-width: 13rem; white-space: normal; overflow-wrap: anywhere }
td code { white-space: nowrap } td small { display: block; color: var(--dim) }
.number { text-align: right; font-variant-numeric: tabular-nums }
td div { height: .8em; border-radius: 2px; min-width: 1px } td:has(div) { width: 45% }
@media (max-width: 60rem) {
  th, td { padding: .3rem } td:has(div) { width: 20% }
  .jobs tr { display: grid; grid-template-columns: repeat(3, 1fr); border-bottom: 1px solid var(--line) }
  .jobs tr:first-child { display: none } .jobs td:last-child { grid-column: 1 / -1 }
  .jobs td { border: 0; text-align: left; white-space: normal; padding: .25rem .4rem .25rem 0 }
  .jobs td::before { content: attr(data-label); display: block; font-size: .7em; color: var(--dim) }
}
"""

Column = Sequence[tuple[str, float]]  # the class and the value of each of its stacked parts


class Markup(str):
    """HTML of our own, which is not escaped."""


def _text(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(plain(text))


def _table(headers: Sequence[str], body: Iterable[Sequence[str]], kind: str = "") -> str:
    """A header that starts with '>' is that of a column of numbers."""
    labels = [header.lstrip(">") for header in headers]
    marks = [f'class="{"text" if a == b else "number"}" data-label="{b}"' for a, b in zip(headers, labels)]
    lines = ["".join(f"<th {mark}>{label}</th>" for mark, label in zip(marks, labels))]
    lines += ["".join(f"<td {mark}>{_text(cell)}</td>" for mark, cell in zip(marks, row)) for row in body]
    inner = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f'<div class="scroll"><table class="{kind}">{inner}</table></div>'


def _job(run: Run) -> list[str]:
    names = (Markup(f"<span>{_text(name)}</span>") for name in (run.job.user, run.job.name))
    request = re.sub(r"--gres=.*", r"<code>\g<0></code>", _text(rows.request(run)))
    why = f"<small>{_text(DOUBTS[run.doubt])}</small>" if run.doubt else ""
    return [run.job.id, *names, *rows.cells(run)[:-1], Markup(request + why)]


def _tick(most: float, whole: bool) -> float:
    """A round distance between grid lines, of which at most five reach `most`."""
    power = 10.0 ** math.floor(math.log10(most / 5))
    return max(next(step * power for step in (1, 2, 5, 10) if step * power * 5 >= most), whole)


def _plot(title: str, caption: str, columns: Sequence[Column], labels: dict[int, str], whole: bool) -> str:
    """A label stands at the left edge of the column with its number."""
    if not (most := max(sum(value for _, value in column) for column in columns)):
        return ""
    tick = _tick(most, whole)
    ticks, floor = math.ceil(most / tick), HEIGHT - BOTTOM
    scale, width = (floor - TOP) / (ticks * tick), (WIDTH - LEFT - 8) / len(columns)
    parts = []
    for value in (n * tick for n in range(ticks + 1)):
        y, label = floor - value * scale, f"{value / 1000:g}k" if tick >= 1000 and value else f"{value:g}"
        parts.append(f'<line x1="{LEFT}" x2="{WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 5:.1f}" text-anchor="end">{label}</text>')
    for n, column in enumerate(columns):
        y = floor
        for kind, value in column:
            y -= value * scale
            place = f'x="{LEFT + (n + 0.06) * width:.1f}" y="{y:.1f}"'
            size = f'width="{width * 0.88:.1f}" height="{value * scale:.1f}"'
            hint = f"{value:,}" if whole else rows.hours(value)
            parts.append(f'<rect class="{kind}" {place} {size}><title>{hint}</title></rect>')
    for n, label in labels.items():
        x = LEFT + n * width
        parts.append(f'<text x="{x:.1f}" y="{HEIGHT - 6}" text-anchor="middle">{_text(label)}</text>')
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f"<figure><figcaption><b>{title}</b>{caption}</figcaption>{svg}</figure>"


def _plots(report: Report) -> str:
    def histogram(title: str, caption: str, counts: list[int]) -> str:
        columns = [[("over" if n == BINS else "held", count)] for n, count in enumerate(counts)]
        return _plot(title, caption, columns, {n: f"{n * 100 // BINS}%" for n in range(0, BINS + 1, 2)}, True)

    daily = report.period >= DAY
    unit = "hour" if not daily else "day" if report.period == DAY else f"{report.period // DAY} days"
    periods = [[("held", held - spare), ("spare", spare)] for held, spare in zip(report.held, report.spare)]
    labels = {
        n: time.strftime("%b %d" if daily else "%H:%M", time.localtime(report.start + n * report.period))
        for n in range(0, len(periods), -(-len(periods) // 5))
    }
    plots = [
        histogram("Shard jobs", "By peak, as a part of the budget. Red is over it.", report.shard_peaks),
        histogram("Whole-GPU jobs", "By peak, as a part of the GPU's memory.", report.gpu_peaks),
        _plot(f"GPU-hours per {unit}", "By the job's end. Orange could be freed.", periods, labels, False),
    ]
    return f'<div class="plots">{"".join(plots)}</div>'


def _tile(report: Report, question: Question) -> str:
    figure, answer = f"{rows.tally(report.total, question)[2]} GPU-hours", rows.answer(report, question)
    if question in (BREAKS, STOPPED):
        figure = rows.counted(report.total[f"{question.key}_jobs"], "job")
    return f'<a href="#{question.key}">{question.title}<b>{figure}</b><span>{answer}</span></a>'


def _section(report: Report, question: Question) -> str:
    parts = [f'<h2 id="{question.key}">{question.title}</h2><p>{rows.answer(report, question)}</p>']
    if not (ranked := report.ranked(question)):
        return parts[0]
    hours = {name: report.groups[name][f"{question.key}_gpu_hours"] for name in ranked[:SHOWN_GROUPS]}
    most, kind, body = max(hours.values()) or 1, "over" if question in (BREAKS, STOPPED) else "spare", []
    for name in hours:
        bar = Markup(f'<div class="{kind}" style="width:{hours[name] / most:.1%}"></div>')
        label = Markup(f"<span>{_text(name or '-')}</span>")
        body.append((label, *rows.tally(report.groups[name], question), bar))
    parts.append(_table((report.by.upper(), ">JOBS", ">OF", ">GPU-HOURS", ""), body))
    if len(ranked) > SHOWN_GROUPS:
        parts.append(f"<p>And {len(ranked) - SHOWN_GROUPS:,} more, which --csv lists.</p>")
    jobs = map(_job, report.largest(question))
    parts += ["<h3>The largest jobs</h3>", _table(("JOB", "USER", "NAME", *rows.RUN_HEADERS), jobs, "jobs")]
    return "\n".join(parts)


def render(report: Report, notes: Sequence[str]) -> str:
    doubts = [(f"{count:,}", DOUBTS[key]) for key, count in report.doubts.most_common()]
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>GPU memory use</title><style>{STYLE}</style></head><body>",
        f"<h1>GPU memory use</h1><p>{_text(rows.heading(report))}</p>",
        f'<div class="tiles">{"".join(_tile(report, question) for question in QUESTIONS)}</div>',
        _plots(report),
        *(_section(report, question) for question in QUESTIONS),
        f"<h2>About these figures</h2><ul>{''.join(f'<li>{_text(note)}</li>' for note in notes)}</ul>",
        _table((">JOBS", "WHY A JOB GETS NO ADVICE"), doubts) if doubts else "",
        "</body></html>\n",
    ]
    return "\n".join(parts)
