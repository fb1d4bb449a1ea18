"""--html: one page with no script and nothing to fetch."""

import time
from collections.abc import Sequence
from html import escape

from commcheck._base import name_ranks, name_some, ranks_by_value
from commcheck._cli.html_page import html_page
from commcheck._cli.report import timeline
from commcheck._status import JobFinding, JobReport, Lateness, job_model

_MOST_FINDINGS = 20
_MOST_ACTIVITIES = 24
_MOST_BARS = 16
_STYLE = """
body { max-width: 72rem } h2 { margin: 1.8rem 0 .3rem; font-size: 1.15rem } p { margin: .4rem 0 }
pre { font: 13px/1.45 ui-monospace, monospace; margin: .4rem 0; white-space: pre-wrap }
th, td { text-align: left; vertical-align: top; padding: .15rem .9rem .15rem 0 }
th { font-weight: 400; min-width: 6rem; max-width: 16rem } td pre { margin: .1rem 0 }
.blamed > th { color: #d0021b; font-weight: 700 }
.scroll { overflow-x: auto }
.timeline { border-collapse: separate; border-spacing: 2px; font-size: 13px; white-space: nowrap }
.timeline td { padding: 0; min-width: 22px; height: 20px; text-align: center;
               vertical-align: middle; border-radius: 3px }
.timeline thead th { padding: 0; min-width: 0; vertical-align: bottom; color: #57606a }
.timeline thead span { writing-mode: vertical-rl; rotate: 180deg; display: block; margin: auto }
.timeline thead .marked { color: #d0021b; font-weight: 700 }
.timeline td.last { text-align: left; padding-left: .7rem; color: #57606a }
.made { background: #c9d1d9 } .finished { background: #9bd3a8 }
.waiting, .unfinished { background: #f2b949 } .fault { background: #d0021b; color: #fff }
.absent { color: #d0021b; box-shadow: inset 0 0 0 2px #d0021b } .unknown { background: #eff2f5 }
.key { display: inline-block; width: 1.3em; border-radius: 3px; text-align: center;
       margin: 0 .3em 0 .9em } .key:first-child { margin-left: 0 }
.ranks { display: flex; flex-wrap: wrap; gap: 2px; margin: .5rem 0 }
.ranks i { width: 11px; height: 11px }
.bar { width: 20rem } .bar div { height: 14px; margin-top: 4px; min-width: 1px;
                                 background: #5b8fc7 }
.blamed .bar div { background: #d0021b }
svg { width: 100%; height: 110px; border-bottom: 1px solid #8c959f; display: block }
rect { fill: #5b8fc7 } rect.blamed { fill: #d0021b; stroke: #d0021b; stroke-width: 2;
                                     vector-effect: non-scaling-stroke }
.axis { display: flex; justify-content: space-between; color: #57606a; font-size: 13px }
"""


def render(report: JobReport) -> str:
    job, first = report.job, next(iter(report.findings), None)
    is_grave = first is not None and first.severity in (job_model.FAULT, job_model.STALL)
    tone = (
        "failed" if is_grave else "" if first or report.status != job_model.HEALTHY else "healthy"
    )
    lead = first.severity if first and not is_grave else report.status
    hosts = name_some(record.host for record in report.ranks if record.host) or "unknown hosts"
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(job.started))
    facts = job.program, f"{job.size:,} ranks on {hosts}", f"started {started}", f"job {job.id}"
    parts = [
        f'<p class="note">{escape(", ".join(filter(None, facts)))}</p>',
        *(f"<p><b>Partial report:</b> {escape(gap)}</p>" for gap in report.gaps),
        *_other_findings(report.findings[1:]),
        "<h2>Last calls</h2>",
        timeline.render(report),
        "<h2>Lateness</h2>",
        *_lateness(report),
        "<h2>What each rank did last</h2>",
        _activities(report),
    ]
    return html_page(
        parts,
        command="commcheck",
        verdict=f"{lead.capitalize()}: {first.headline if first else 'no findings'}",
        tone=tone,
        details=_details(first) if first else "",
        style=_STYLE,
    )


def _details(finding: JobFinding) -> str:
    text = finding.message.partition("\n")[2]
    return f"<pre>{escape(text)}</pre>" if text else ""


def _other_findings(findings: Sequence[JobFinding]) -> list[str]:
    parts = ["<h2>Other findings</h2>"] if findings else []
    for each in findings[:_MOST_FINDINGS]:
        title = escape(f"{each.severity.capitalize()}: {each.headline}")
        parts.append(f"<details><summary>{title}</summary>{_details(each)}</details>")
    if more := len(findings[_MOST_FINDINGS:]):
        parts.append(f'<p class="note">And {more} more, which --json lists.</p>')
    return parts


def _lateness(report: JobReport) -> list[str]:
    known = {record.rank: record.lateness for record in report.ranks if record.lateness}
    if not known:
        return ['<p class="note">Unknown: it takes a guarded job, and about ten of its steps.</p>']
    named = {rank for each in report.findings if each.kind == "straggler" for rank in each.ranks}
    top = max(0.1, *(each.share for each in known.values()))  # noise must look small
    parts = [
        "<p class=\"note\">The share of the job's time by which a rank's own work outlasted that "
        "of its peers, in its last steps.</p>"
    ]
    shown = sorted(known)
    if len(known) > _MOST_BARS:
        shown = sorted(known, key=lambda rank: -known[rank].share)[:5]
        parts.append(_chart(known, named, top, len(report.ranks)))
    rows = []
    for rank in shown:
        share, seconds, cause = known[rank]
        facts = escape(f"{share:.0%}, {seconds * 1000:,.1f} ms a step{cause and ', '}{cause}")
        rows.append(
            f"{timeline.row([rank], rank in named)}<td>{escape(report.ranks[rank].host)}</td>"
            f'<td class="bar"><div style="width:{share / top:.1%}"></div></td><td>{facts}</td></tr>'
        )
    return [*parts, f"<table>{''.join(rows)}</table>"]


def _chart(known: dict[int, Lateness], named: set[int], top: float, size: int) -> str:
    bars = "".join(
        f'<rect class="{"blamed" * (rank in named)}" x="{rank}" y="{1 - each.share / top:.3f}" '
        f'width="1" height="{each.share / top:.3f}">'
        f"<title>rank {rank}: {each.share:.1%}</title></rect>"
        for rank, each in known.items()
    )
    return (
        f'<div class="axis">{top:.0%}</div><svg viewBox="0 0 {size} 1" preserveAspectRatio="none" '
        f'role="img" aria-label="Lateness by rank">{bars}</svg>'
        f'<p class="axis"><span>rank 0</span><span>rank {size - 1}</span></p>'
    )


def _activities(report: JobReport) -> str:
    blamed = set(report.findings[0].ranks if report.findings else ())
    groups = sorted(
        ranks_by_value(report.activities).items(),
        key=lambda group: (blamed.isdisjoint(group[1]), -len(group[1])),
    )
    rows = [
        f"{timeline.row(ranks, blamed.issuperset(ranks))}<td><pre>{escape(text)}</pre></td></tr>"
        for text, ranks in groups[:_MOST_ACTIVITIES]
    ]
    rest = [rank for _, ranks in groups[_MOST_ACTIVITIES:] for rank in ranks]
    more = f'<p class="note">--json also lists {name_ranks(rest)}.</p>' if rest else ""
    return f"<table>{''.join(rows)}</table>{more}"
