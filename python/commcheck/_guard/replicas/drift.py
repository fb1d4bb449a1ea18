"""From the replicas' notes of one comparison to a warning. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from commcheck._base import clip, message, name_ranks, table_of
from commcheck._protocol import note_tie, odd_ones_out

# How an optimizer step has come by its gradients.
REDUCED, BYPASSED, UNSYNCED = range(3)

# Local SGD looks the same until it first averages, so those get this many steps, or until the end.
_PATIENCE = {REDUCED: 0, BYPASSED: 32, UNSYNCED: 1024}
_ADVICE = {
    REDUCED: "  Look for a learning rate, clipping or a skipped step that differs between ranks, "
    "a checkpoint\n  that only some have loaded, or a faulty device.",
    BYPASSED: "  Steps were taken with no forward pass through DDP, so their gradients were not "
    "averaged.\n  Call the wrapper, not its .module.",
    UNSYNCED: "  Steps were taken with gradients that DDP had not averaged. The last backward pass "
    "before a step\n  must be outside no_sync(), and its loss must come from the wrapper.",
}


class Onset(NamedTuple):
    """The first comparison in which a rank differed from another. Steps are those taken before."""

    step: int
    position: int  # of the first parameter that differed
    name: str
    last_equal: int  # -1 if there was none


class ReplicaNote(NamedTuple):
    rank: int
    steps: int
    digest: str  # empty if the rank cannot vouch for its parameters
    progress: Sequence[int]  # of its last step; equal on ranks that have had the same batches
    source: int  # the greatest of its steps'
    onset: Sequence[int | str] | None


def judge_replicas(
    model: str, notes: Sequence[ReplicaNote], at_end: bool
) -> tuple[str, list[int]] | None:
    """The warning and the ranks at fault."""
    notes = [each for each in notes if each.digest]
    digests = {each.rank: each.digest for each in sorted(notes, key=lambda note: note.rank)}
    onsets = [Onset(*each.onset) for each in notes if each.onset]  # type: ignore[arg-type]
    if len(set(digests.values())) < 2 or not onsets:
        return None
    steps, source = max(each.steps for each in notes), max(each.source for each in notes)
    idle = [each.rank for each in notes if not each.steps]
    if at_end:  # A rank may have stopped before the last step, or gone on alone.
        if len({tuple(each.progress) for each in notes if each.steps}) != 1 or (idle and steps < 2):
            return None
    elif steps < _PATIENCE[source]:
        return None
    odd = odd_ones_out(digests)
    onset = min(onsets)
    if at_end and idle:
        when = f"No optimizer has stepped on {name_ranks(idle)}"
    elif onset.last_equal >= 0:
        when = f"It began between optimizer steps {onset.last_equal} and {onset.step}"
    elif onset.step:
        when = f"They differed when first compared, after {_steps(onset.step)}"
    else:
        when = "They differed before the first optimizer step, so their initial values are unequal"
    headline = (
        f"the replicas of {model} have drifted apart: {name_ranks(odd)} "
        f"{'differs' if len(odd) == 1 else 'differ'} from {name_ranks(digests.keys() - odd)}, "
        f"first in {clip(onset.name, 200)}"
    )
    states = {each.rank: f"has checksum {each.digest} after {_steps(each.steps)}" for each in notes}
    advice = _ADVICE[source].split("\n") if onset.step else []
    lines = [f"  {when}.", *table_of(states, 4), *note_tie(digests), *advice]
    return message(headline, lines), odd


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"
