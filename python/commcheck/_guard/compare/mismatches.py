"""From the ranks' records of one call to a verdict. Pure. A rank may lack a record."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from commcheck._base import (
    clip,
    message,
    name_ranks,
    name_some,
    ranks_by_value,
    table,
    table_of,
)
from commcheck._guard.data import verdict
from commcheck._guard.model.descriptions import EVERYBODY
from commcheck._guard.model.journal import Kind
from commcheck._protocol import (
    DAMAGE,
    FAILURE,
    MISMATCH,
    Verdict,
    differing_fields,
    disagree_on,
    odd_ones_out,
    write_mismatch,
)

Records: TypeAlias = Mapping[int, dict[str, Any]]  # by global rank; see journal.record


def judge(kind: Kind, where: str, records: Records) -> Verdict | None:
    """`where` follows the call's number in titles."""
    if kind in (Kind.NEW_GROUPS, Kind.RIVALS):
        return _groups(records)
    if kind is Kind.DIGESTS:
        return _payloads(where, records)
    # A call that one rank's backend has refused will be refused on the others, and then replaced.
    refused = {record["replaces"] for record in records.values()}
    records = {
        rank: each
        for rank, each in records.items()
        if each["launched"] or each["replaces"] or each["hashes"][1] not in refused
    }
    return (
        _flaws(where, records)
        or _arguments(where, records)
        or _amounts(where, records)
        or (_parameters(where, records) if kind is Kind.COLLECTIVES else None)
        or (_refusals(where, records) if kind is Kind.COLLECTIVES else None)
    )


def show(record: dict[str, Any]) -> str:
    details = ", ".join(
        f"{name}={clip(_show(value), 200)}"
        for name, value in record["fields"].items()
        if name != "call"
    )
    return f"{record['fields']['call']}({details})"


def _show(value: object) -> str:
    return (
        f"({', '.join(map(_show, value))}{',' * (len(value) == 1)})"
        if isinstance(value, list | tuple)
        else str(value)
    )


def title_of(record: dict[str, Any], where: str) -> str:
    return f"{record['fields']['call']} (call {record['number']}{where})"


def _calls(records: Records) -> list[str]:
    """Each side's call and line."""
    sides = ranks_by_value({rank: show(record) for rank, record in records.items()})
    rows = [
        (r, f"{call} at {name_some(records[i]['site'] for i in r)}") for call, r in sides.items()
    ]
    return table(sorted(rows, key=lambda row: -len(row[0])), 6)


def _verdict(kind: str, ranks: Iterable[int], text: str) -> Verdict:
    return Verdict(kind, (), sorted(ranks), text)


def _odd_ones(records: Records, facts: Mapping[int, Any]) -> list[int]:
    roots = {record["fields"].get("root") for record in records.values()}
    return odd_ones_out(facts, roots.pop() if len(roots) == 1 else None)


def _flaws(where: str, records: Records) -> Verdict | None:
    flawed = {rank: record["flaw"] for rank, record in records.items() if record["flaw"]}
    if not flawed:
        return None
    first = min(flawed)
    lines = table_of(flawed, 4)
    cause = f"the backend would misread the layout on {name_ranks(flawed)}"
    lines = [*_calls(records), *lines, "  Pass .contiguous() tensors."]
    return _verdict(MISMATCH, flawed, message(f"{title_of(records[first], where)}: {cause}", lines))


def _arguments(where: str, records: Records) -> Verdict | None:
    facts = {rank: record["hashes"][1] for rank, record in records.items()}
    if len(set(facts.values())) < 2:
        facts = {
            rank: record["hashes"][2] for rank, record in records.items() if record["hashes"][2]
        }
    if not (odd := _odd_ones(records, facts) if facts else []):
        return None
    usual = records[min(records.keys() - odd)]
    ours, *theirs = (
        {name: _show(value) for name, value in record["fields"].items()}
        for record in [usual, *(records[rank] for rank in odd)]
    )
    differing = differing_fields(ours, theirs)
    if {fields["call"] for fields in [ours, *theirs]} == {"send", "recv"}:
        what = " and ".join(name for name in differing if name != "call") or "number of tensors"
        other = f"the {ours['call']} of {name_ranks(records.keys() - odd)}"
        cause = f"{name_ranks(odd)} does not match {other} in the {what}"
    else:
        differing = ["operation"] if "call" in differing else differing
        cause = disagree_on(odd, differing or ["number of tensors"])
    text = write_mismatch(title_of(usual, where), cause, _calls(records), facts)
    return _verdict(MISMATCH, odd, text)


def _broken_links(records: Records) -> dict[tuple[int, int], tuple[str | None, str | None]]:
    """What was sent and what was received, by sender and receiver, wherever the two differ."""
    sent, received = (
        {rank: dict(record[side]) for rank, record in records.items() if record[side] is not None}
        for side in ("sent", "received")
    )
    links = {(sender, to) for to, row in received.items() for sender in row}
    links |= {(sender, to) for sender, row in sent.items() for to in row}
    both = {
        (sender, to): (sent[sender].get(to, sent[sender].get(EVERYBODY)), received[to].get(sender))
        for sender, to in sorted(links)
        if sender in sent and to in received
    }
    return {link: (one, other) for link, (one, other) in both.items() if one != other}


def _amounts(where: str, records: Records) -> Verdict | None:
    if not (links := _broken_links(records)):
        return None
    involved = collections.Counter(rank for link in links for rank in set(link))
    odd = {max(link, key=lambda rank: (involved[rank], rank)) for link in links}
    lines = [
        f"  rank {sender} sends {sent or 'nothing'} to rank {to}, which expects {got or 'nothing'}"
        for (sender, to), (sent, got) in list(links.items())[:4]
    ]
    title = title_of(records[min(odd)], where)
    what = "split sizes or their dtype" if title.startswith("all_to_all") else "layout"
    facts = dict(enumerate(involved.elements()))
    text = write_mismatch(title, disagree_on(odd, [what]), lines + _calls(records), facts)
    return _verdict(MISMATCH, odd, text)


def _parameters(where: str, records: Records) -> Verdict | None:
    """Ranks that have wrapped the same parameters and buffers must send the same ones."""
    labels = {rank: each["label"] for rank, each in records.items() if each["label"]}
    for scope in {label["scope"] for label in labels.values()} - {0}:
        own = {rank: label for rank, label in labels.items() if label["scope"] == scope}
        facts = {rank: label["hash"] for rank, label in own.items()}
        if odd := _odd_ones(records, facts):
            reordered = len({frozenset(label["names"]) for label in own.values()}) == 1
            how = "parameters or buffers in another order" if reordered else "other parameters"
            verb = "has" if len(odd) == 1 else "have"
            cause = f"{name_ranks(odd)} {verb} {how}"
            advice = "  Every rank must register and use them in one order. A set has none."
            lines = [*first_names_apart(own), *_calls(records)]
            title = title_of(records[odd[0]], where)
            return _verdict(MISMATCH, odd, write_mismatch(title, cause, lines, facts, [advice]))
    return None


def first_names_apart(labels: Mapping[int, dict[str, Any]]) -> list[str]:
    """A table of what each rank's call holds at the first position where they differ."""
    rows = itertools.zip_longest(*(each["names"] for each in labels.values()), fillvalue="nothing")
    first = next((row for row in rows if len(set(row)) > 1), None)
    known = first and all(each["names"] for each in labels.values())
    names = first if first and known else [each["text"] for each in labels.values()]
    return table_of({rank: f"has {name}" for rank, name in zip(labels, names, strict=True)}, 4)


def _refusals(where: str, records: Records) -> Verdict | None:
    """Some ranks' backend has refused a call that others' has launched."""
    refused = {
        r: each["error"] for r, each in records.items() if each["error"] and not each["launched"]
    }
    if not refused or not any(each["launched"] for each in records.values()):
        return None
    headline = f"{title_of(records[min(refused)], where)} failed on {name_ranks(refused)}"
    return _verdict(FAILURE, refused, message(headline, table_of(refused, 4) + _calls(records)))


def _groups(records: Records) -> Verdict | None:
    """Only a member can be left waiting, so ranks may differ on a group that they are not in."""
    lists = {rank: tuple(record["fields"]["ranks"]) for rank, record in records.items()}
    expected = {members for rank, members in lists.items() if rank in members}
    rivals = {record["hashes"][2] for record in records.values()} - {0}
    alike = all(lists.get(rank, members) == members for members in expected for rank in members)
    if alike and len(rivals) < 2:
        return None
    odd = odd_ones_out(lists)
    verb = "creates" if len(odd) == 1 else "create"
    title = title_of(records[odd[0]], "")
    cause = f"{name_ranks(odd)} {verb} other groups, or groups in a different order"
    advice = "  Every rank must call new_group for every group, in the same order."
    return _verdict(MISMATCH, odd, write_mismatch(title, cause, _calls(records), lists, [advice]))


def _payloads(where: str, records: Records) -> Verdict | None:
    title = title_of(records[min(records)], where)
    sites = table_of({rank: f"at {record['site']}" for rank, record in records.items()}, 4)
    if links := _broken_links(records):
        senders, receivers = zip(*links, strict=True)
        headline = (
            f"{title}: the payload was corrupted between {name_ranks(senders)} and "
            f"{name_ranks(receivers)}"
        )
        lines = [
            f"  rank {sender} sent checksum {sent}, and rank {to} received {got}"
            for (sender, to), (sent, got) in list(links.items())[:4]
        ]
        return _verdict(DAMAGE, {*senders, *receivers}, message(headline, lines + sites))
    terms = {rank: each["sums"] for rank, each in records.items() if each["sums"]}
    return verdict.judge_sums(title, terms, sites)
