"""--html: one page with no script and nothing to fetch."""

import base64
from collections.abc import Iterable
from html import escape

from commcheck._cli.bench.report import charts
from commcheck._cli.bench.report.table import COLUMNS, UNITS, cells, pair_summary
from commcheck._cli.bench.results import BenchReport, CaseResult
from commcheck._cli.numbers import format_size

_MOST_CHARTS = 24
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 62rem; margin: 0 auto; padding: 1.5rem; overflow-wrap: anywhere }
header { border-left: 6px solid #b7791f; background: #fdf6e7; padding: .8rem 1.2rem }
header.healthy { border-color: #1a7f37; background: #eaf7ee }
header.failed { border-color: #d0021b; background: #fdeeee }
h1 { margin: 0; font-size: 1.5rem } h2 { margin-top: 2rem } h3 { margin: 1.5rem 0 .3rem }
header ul { margin: .5rem 0 0; padding-left: 1.2rem }
.facts { color: #57606a } img { max-width: 100% }
details { overflow-x: auto } summary { cursor: pointer; color: #1f66b0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
td, th { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #e1e4e8 }
"""


def render_page(report: BenchReport) -> str:
    verdict = escape(f"{report.status.capitalize()}: {report.headline()}")
    findings = "".join(f"<li>{escape(finding.message)}</li>" for finding in report.findings)
    facts = (*report.job.describe(), f"started {report.started}", *report.notes)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{verdict} - commcheck-bench</title><style>{_STYLE}</style>",
        f'<header class="{report.status}"><h1>{verdict}</h1>',
        f"<ul>{findings}</ul></header>" if findings else "</header>",
        f'<p class="facts">{"<br>".join(map(escape, facts))}</p>',
    ]
    if report.results:
        parts.append(f'<h2>Latency and bandwidth</h2><p class="facts">{UNITS}</p>')
    for index, (series, results) in enumerate(report.by_series().items()):
        parts.append(_series(series, results, charted=index < _MOST_CHARTS))
    if report.pairs and report.pairs.links:
        parts.append(f'<h2>Pairs</h2><p class="facts">{escape(pair_summary(report.pairs))}</p>')
        parts.append(_image(charts.heat_map(report.pairs), "Heat map of each pair's bandwidth"))
    members = ((m.rank, m.host, m.pid, m.device, m.model) for m in report.job.members)
    parts.append("<h2>Ranks</h2>")
    parts.append(_table("Every rank", ("rank", "host", "pid", "device", "model"), members))
    return "\n".join(parts) + "\n</html>\n"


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
