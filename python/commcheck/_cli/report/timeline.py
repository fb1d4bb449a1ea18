"""The page's table of ranks against their last calls.

A column is one call, on whichever ranks made it, so the hosts' clocks need not agree.
"""

import collections
import graphlib
import itertools
from collections.abc import Iterable, Sequence
from html import escape

from commcheck._base import clip, name_ranks, ranks_by_value
from commcheck._status import JobFinding, JobReport, RankRecord, RecordedCall, job_model

_Key = tuple[str, int]  # of a call

_MOST_ROWS = 24
_RECENT_CALLS = 20  # the columns, besides each row's last call
_CALLS_A_ROW = 16
_ROW_EACH = 8  # ranks
_GRID_FROM = 17  # ranks
_LEGEND = (
    ("finished", "", "finished"),
    ("made", "", "made"),
    ("waiting", "…", "waiting or unfinished"),
    ("fault", "!", "at fault"),
    ("absent", "✕", "never made"),
)
_SIGNS = {style: sign for style, sign, _ in _LEGEND} | {job_model.UNFINISHED: "…"}


def row(ranks: Sequence[int], blamed: bool) -> str:
    return f'<tr class="{"blamed" * blamed}"><th scope="row">{name_ranks(ranks, 4)}</th>'


def render(report: JobReport) -> str:
    if not any(record.calls for record in report.ranks):
        return '<p class="note">No call was recorded.</p>'
    fault = next(iter(report.findings), JobFinding("", ""))
    marked: _Key | None = (fault.call[0], fault.call[1]) if fault.call else None
    blamed = set(fault.ranks)
    groups = _choose_rows(report.ranks, blamed, marked)
    histories = [_history(report.ranks[ranks[0]], marked) for ranks in groups[:_MOST_ROWS]]
    columns = _choose_columns(histories, marked)

    heads = "".join(
        f'<th scope="col" class="{"marked" * (key == marked)}" title="{escape(call.title)}">'
        f"<span>{escape(clip(call.name, 24))} {int(call.number)}</span></th>"
        for key, call in columns.items()
    )
    # Ranks whose histories differ only in other columns share a row too.
    alike: dict[tuple[bool, str], list[int]] = {}
    for ranks in groups:
        is_blamed = ranks[0] in blamed
        record = report.ranks[ranks[0]]
        cells = _cells(record, columns, marked if is_blamed and record.calls else None)
        alike.setdefault((is_blamed, cells), []).extend(ranks)
    rows = [(ranks, *facts) for facts, ranks in alike.items()]
    rest = sum(len(ranks) for ranks, _, _ in rows[_MOST_ROWS:])
    if len(report.ranks) <= _ROW_EACH:
        rows = sorted(([rank], *facts) for facts, ranks in alike.items() for rank in ranks)
    body = "".join(row(ranks, is_blamed) + cells for ranks, is_blamed, cells in rows[:_MOST_ROWS])
    knows_ends = any(c.state == job_model.FINISHED for r in report.ranks for c in r.calls)
    legend = "".join(
        f'<span class="key {style}">{sign or "&nbsp;"}</span>{text}'
        for style, sign, text in _LEGEND
        if knows_ends or style != job_model.FINISHED  # or "made" would read as "not finished"
    )
    return (
        f'<p class="note">{legend}</p><div class="scroll"><table class="timeline">'
        f"<thead><tr><td></td>{heads}</tr></thead>{body}</table></div>"
        + (f'<p class="note">{rest:,} more ranks have other histories.</p>' if rest else "")
        + (_grid(report.ranks, blamed) if len(report.ranks) >= _GRID_FROM else "")
    )


def _history(record: RankRecord, marked: _Key | None) -> list[RecordedCall]:
    """On NCCL, a rank may have run far past the call at fault."""
    earlier = [call for call in record.calls[:-_CALLS_A_ROW] if call[:2] == marked]
    return [*earlier, *record.calls[-_CALLS_A_ROW:]]


def _choose_rows(
    records: Sequence[RankRecord], blamed: set[int], marked: _Key | None
) -> list[list[int]]:
    """Ranks with one history share a row. Those at fault come first, then those in that call."""
    stories = {
        r.rank: (r.rank in blamed, *(call._replace(time=0.0) for call in _history(r, marked)))
        for r in records
    }

    def order(ranks: list[int]) -> tuple[bool, bool, int]:
        is_involved = any(call[:2] == marked for call in records[ranks[0]].calls)
        return ranks[0] not in blamed, not is_involved, -len(ranks)

    groups = sorted(ranks_by_value(stories).values(), key=order)
    guilty = sum(ranks[0] in blamed for ranks in groups)
    kept = min(guilty, _MOST_ROWS // 2)  # a rank at fault shows nothing without its peers
    return groups[:kept] + groups[guilty:] + groups[kept:guilty]


def _choose_columns(
    histories: Sequence[Sequence[RecordedCall]], marked: _Key | None
) -> dict[_Key, RecordedCall]:
    """In an order that keeps each rank's own, unless ranks have made calls in different orders."""
    calls: dict[_Key, list[RecordedCall]] = collections.defaultdict(list)
    sorter: graphlib.TopologicalSorter[_Key] = graphlib.TopologicalSorter()
    for history in histories:
        for call in history:
            calls[call[:2]].append(call)
            sorter.add(call[:2])
        for before, after in itertools.pairwise(history):
            if before[:2] != after[:2]:
                sorter.add(after[:2], before[:2])
    for before_key, after_key in itertools.pairwise(sorted(calls)):
        if before_key[0] == after_key[0]:
            sorter.add(after_key, before_key)
    try:
        order = list(sorter.static_order())
    except graphlib.CycleError:
        order = sorted(calls, key=lambda key: min(call.time for call in calls[key]))
    shared = [key for key in order if len(calls[key]) > 1 or len(order) <= 2 * _RECENT_CALLS]
    of_first = [call[:2] for call in histories[0][-6:]]
    kept = {marked, *shared[-_RECENT_CALLS:], *of_first, *(h[-1][:2] for h in histories if h)}
    return {key: _usual(calls[key]) for key in order if key in kept}


def _usual(calls: Sequence[RecordedCall]) -> RecordedCall:
    names = collections.Counter(call.name for call in calls)
    return max(reversed(calls), key=lambda call: names[call.name])


def _cells(record: RankRecord, columns: Iterable[_Key], at_fault: _Key | None) -> str:
    own = {call[:2]: call for call in record.calls}
    cells = "".join(_cell(own.get(key), key == at_fault) for key in columns)
    last = record.calls[-1] if record.calls else None
    text = f"{last.name} {last.number} at {last.site}" if last else "no record of a call"
    return f'{cells}<td class="last">{escape(clip(text, 70))}</td></tr>'


def _cell(call: RecordedCall | None, at_fault: bool) -> str:
    if call is None:
        return '<td class="absent" title="never made">✕</td>' if at_fault else "<td></td>"
    style = "fault" if at_fault else call.state
    title = escape(f"{call.title} at {call.site}: {call.state}")
    return f'<td class="{escape(style)}" title="{title}">{_SIGNS.get(style, "")}</td>'


def _grid(records: Sequence[RankRecord], blamed: set[int]) -> str:
    squares = []
    for record in records:
        last = record.calls[-1] if record.calls else None
        style = "fault" if record.rank in blamed else last.state if last else "unknown"
        title = f"rank {record.rank} {record.host}: {last.title if last else 'no record'}"
        squares.append(f'<i class="{escape(style)}" title="{escape(title)}"></i>')
    title = '<p class="note">Every rank, by its last call:</p>'
    return f'{title}<div class="ranks">{"".join(squares)}</div>'
