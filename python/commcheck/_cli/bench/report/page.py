"""--html: one page with no script and nothing to fetch."""

import base64
from collections.abc import Iterable
from html import escape

from commcheck._cli.bench.report import charts
from commcheck._cli.bench.report.table import COLUMNS, UNITS, cells, pair_summary
from commcheck._cli.bench.results import BenchReport, CaseResult
from commcheck._cli.html_page import html_page
from commcheck._cli.numbers import format_size

_MOST_CHARTS = 24
_STYLE = """
body { max-width: 62rem } h2 { margin-top: 2rem } h3 { margin: 1.5rem 0 .3rem }
header ul { margin: .5rem 0 0; padding-left: 1.2rem } img { max-width: 100% }
details { overflow-x: auto } summary { color: #1f66b0 } table { white-space: nowrap }
td, th { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #e1e4e8 }
"""


def render_page(report: BenchReport) -> str:
    findings = "".join(f"<li>{escape(finding.message)}</li>" for finding in report.findings)
    facts = (*report.job.describe(), f"started {report.started}", *report.notes)
    parts = [f'<p class="note">{"<br>".join(map(escape, facts))}</p>']
    if report.results:
        parts.append(f'<h2>Latency and bandwidth</h2><p class="note">{UNITS}</p>')
    for index, (series, results) in enumerate(report.by_series().items()):
        parts.append(_series(series, results, charted=index < _MOST_CHARTS))
    if report.pairs and report.pairs.links:
        parts.append(f'<h2>Pairs</h2><p class="note">{escape(pair_summary(report.pairs))}</p>')
        parts.append(_image(charts.heat_map(report.pairs), "Heat map of each pair's bandwidth"))
    members = ((m.rank, m.host, m.pid, m.device, m.model) for m in report.job.members)
    parts.append("<h2>Ranks</h2>")
    parts.append(_table("Every rank", ("rank", "host", "pid", "device", "model"), members))
    return html_page(
        parts,
        command="commcheck-bench",
        verdict=f"{report.status.capitalize()}: {report.headline()}",
        tone=report.status,
        details=f"<ul>{findings}</ul>" if findings else "",
        style=_STYLE,
    )


def _series(series: str, results: list[CaseResult], charted: bool) -> str:
    drawn = [result for result in results if result.case.size_bytes and result.iterations]
    chart = ""
    if charted and drawn:
        chart = _image(charts.curves(drawn), f"Latency and bandwidth curves of {series}")
    rows = ((format_size(r.case.size_bytes), r.variant, *cells(r)) for r in results)
    table = _table("Figures", ("size", "call", *COLUMNS), rows, opened=not chart)
    return f"<h3>{escape(series)}</h3>{chart}{table}"


def _image(svg: bytes, description: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def _table(
    title: str, columns: Iterable[str], rows: Iterable[Iterable[object]], opened: bool = False
) -> str:
    def row(tag: str, values: Iterable[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(value))}</{tag}>' for value in values)}</tr>"

    body = row("th", columns) + "".join(row("td", values) for values in rows)
    return f"<details{' open' * opened}><summary>{title}</summary><table>{body}</table></details>"
