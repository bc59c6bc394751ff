"""A job's report as one HTML page. It has no script and loads nothing, so it opens offline and can be mailed."""

from collections.abc import Callable, Iterable, Sequence
from html import escape

from daskslurm import text
from daskslurm.report.job_report import JobReport
from daskslurm.rundir.journal import OTHER, Interval, NodeTotals

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")
_LEFT, _WIDTH, _HEIGHT, _ROW = 110, 790, 180, 16
_MOST_ROWS, _MOST_TASKS = 32, 25
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; max-width: 920px; margin: 1.5em auto; padding: 0 1em }
h1 { font-size: 1.4em } h2 { font-size: 1.1em; margin: 1.4em 0 .4em } p, td, li { overflow-wrap: anywhere }
th, td { text-align: left; vertical-align: top; padding: .1em 1.4em .1em 0 } th { white-space: nowrap }
.finding { border-left: 4px solid #d55e00; background: #fdf3ec; padding: .5em .9em; margin: .6em 0 }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .9em }
svg text { font-size: 12px; fill: #444 }
</style>"""


def page(report: JobReport) -> str:
    title = escape(f"Job {report.job}: {report.state}")
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>", "<table>"]
    parts += [f"<tr><th>{escape(label)}<td>{escape(line)}" for label, line in report.facts()]
    parts.append("</table>")
    if report.intervals:
        parts += ["<h2>What to change</h2>", "" if report.findings else f"<p>{escape(report.no_finding())}</p>"]
        for one in report.findings:
            parts.append(
                f'<p class="finding"><b>{one.kind}:</b> {escape(one.text)}<br><b>fix:</b> {escape(one.fix)}</p>'
            )
        parts += ["<h2>Threads in use</h2>", _threads(report)]
        parts += ["<h2>Memory of each node's workers</h2>", _by_node(report, "memory", _of_limit, _COLOURS[0])]
    if most := max((node.spilled for one in report.intervals for node in one.nodes.values()), default=0):
        parts += [
            "<h2>Spilled to disk</h2>",
            _by_node(report, "spilled", lambda node: node.spilled / most, _COLOURS[5]),
        ]
    if report.total.jobs:
        parts += ["<h2>Further jobs, from joining to leaving</h2>", _jobs(report)]
    if rows := report.task_rows(_MOST_TASKS):
        cells = ["".join(f"<{'td' if index else 'th'}>{escape(one)}" for one in row) for index, row in enumerate(rows)]
        parts += ["<h2>Tasks</h2><table>", *(f"<tr>{row}" for row in cells), "</table>"]
    if errors := report.error_lines():
        parts += ["<h2>Failures</h2><ul>", *(f"<li>{escape(line)}" for line in errors), "</ul>"]
    return "\n".join([*parts, "</html>\n"])


def _of_limit(node: NodeTotals) -> float:
    return node.memory / (node.limit or 2 * node.memory or 1)


def _box(report: JobReport, span: tuple[float, float], top: float, height: float, style: str, tip: str) -> str:
    left, right = (_LEFT + _WIDTH * time / (report.total.end or 1) for time in span)
    place = f'x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" height="{height:.1f}"'
    return f"<rect {place} {style}><title>{escape(tip)}</title></rect>"


def _label(top: float, words: str) -> str:
    return f'<text x="{_LEFT - 8}" y="{top + 12:.0f}" text-anchor="end">{escape(text.one_line(words, 14))}</text>'


def _chart(report: JobReport, height: float, shapes: Iterable[str]) -> str:
    """Return the shapes above an axis of time."""
    times = [(_LEFT + _WIDTH * part / 4, text.duration(round(report.total.end * part / 4))) for part in range(5)]
    axis = [f'<text x="{x:.0f}" y="{height + 16:.0f}" text-anchor="middle">{time}</text>' for x, time in times]
    axis.append(f'<path d="M{_LEFT} {height:.0f}h{_WIDTH}" stroke="#888"/>')
    size = f'viewBox="0 0 {_LEFT + _WIDTH + 30} {height + 22:.0f}"'
    return "".join([f'<svg {size} role="img" shape-rendering="crispEdges">', *shapes, *axis, "</svg>"])


def _threads(report: JobReport) -> str:
    names = [one["name"] for one in report.data["tasks"] if one["name"] != OTHER][: len(_COLOURS) - 1]
    colours = dict(zip(names, _COLOURS, strict=False)) | {OTHER: _COLOURS[-1]}
    intervals = [one for one in report.intervals if one.served and one.end > one.start]
    most = max((_threads_in(one) for one in intervals), default=0) or 1
    shapes = [_label(0, text.count(round(most), "thread")), _label(_HEIGHT - 14, "0")]
    for interval in intervals:
        span, free = (interval.start, interval.end), _threads_in(interval)
        top = _HEIGHT * (1 - free / most)
        shapes.append(_box(report, span, top, _HEIGHT - top, 'fill="#e8e8e8"', f"{free:.0f} threads in all"))
        seconds = {name: interval.tasks[name].seconds for name in names if name in interval.tasks}
        seconds[OTHER] = interval.of_tasks("seconds") - sum(seconds.values())
        bottom = float(_HEIGHT)
        for name, own in seconds.items():
            if (threads := min(free, own / (interval.end - interval.start))) > 0.001:
                free, bottom = free - threads, bottom - _HEIGHT * threads / most
                tip = f"{name}: {threads:.1f} threads"
                shapes.append(_box(report, span, bottom, _HEIGHT * threads / most, f'fill="{colours[name]}"', tip))
    shown = {name: colours[name] for name in [*names, OTHER][: len(report.data["tasks"])]} | {"idle": "#e8e8e8"}
    legend = (f'<span class="key" style="background:{colour}"></span>{escape(name)}' for name, colour in shown.items())
    return _chart(report, _HEIGHT, shapes) + f"<p>{''.join(legend)}</p>"


def _threads_in(interval: Interval) -> float:
    return interval.of_nodes("threads") / (interval.end - interval.start)


def _by_node(report: JobReport, field: str, height_of: Callable[[NodeTotals], float], colour: str) -> str:
    """Draw a row for each of the nodes with the most of that field."""
    nodes = report.total.nodes
    names = sorted(sorted(nodes, key=lambda name: -getattr(nodes[name], field))[:_MOST_ROWS])
    shapes = []
    for index, name in enumerate(names):
        top = index * (_ROW + 4)
        shapes.append(_label(top, name))
        for interval in (one for one in report.intervals if name in one.nodes):
            node, span = interval.nodes[name], (interval.start, interval.end)
            tip = f"{name}: {text.size(node.memory)} of {text.size(node.limit)}, {text.size(node.spilled)} spilled"
            height = _ROW * min(1, height_of(node))
            shapes.append(_box(report, span, top, _ROW, 'fill="#e8e8e8"', tip))
            shapes.append(_box(report, span, top + _ROW - height, height, f'fill="{colour}"', tip))
    return _chart(report, len(names) * (_ROW + 4), shapes) + _rest(names, len(nodes), "nodes")


def _jobs(report: JobReport) -> str:
    jobs = sorted(list(report.total.jobs.items())[:_MOST_ROWS], key=lambda item: item[1])
    shapes = []
    for index, (job, span) in enumerate(jobs):
        tip = f"job {job}: from {text.duration(span[0])} to {text.duration(span[1])}"
        shapes += [_label(index * _ROW, job), _box(report, span, index * _ROW, _ROW - 3, f'fill="{_COLOURS[2]}"', tip)]
    return _chart(report, len(jobs) * _ROW, shapes) + _rest(jobs, len(report.total.jobs), "jobs")


def _rest(shown: Sequence[object], count: int, what: str) -> str:
    return f"<p>These are the {len(shown)} largest of {count:,} {what}.</p>" if count > len(shown) else ""
