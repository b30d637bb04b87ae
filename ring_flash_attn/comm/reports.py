"""Once the ranks are known to differ: who said what, and the error that explains it."""

import json

import torch

from .channel import Channel

Report = dict[str, str]
Everyones = dict[str, int]  # Each distinct report as JSON, and a bit for each rank that made it.

# A report's entries besides a call's fields.
ERROR, KIND, FAILURE, ORIGIN = "error", "kind of error", "failure", "origin"
LONGEST = 800  # Characters of one entry.
_MESSAGE = 2**15  # Bytes. Reports that do not fit are left out.
_KINDS: tuple[type[Exception], ...] = ValueError, torch.OutOfMemoryError, RuntimeError


def of_error(error: BaseException) -> Report:
    """The others raise the same kind, so that a search for the largest batch goes on together."""
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
    text = str(error) if kind and str(error) else f"{type(error).__name__}: {error}"
    return {ERROR: text[:LONGEST], KIND: (kind or RuntimeError).__name__}


def gather(report: Report, rank: int, channel: Channel) -> Everyones:
    everyones = {json.dumps(report): 1 << rank}
    for round_ in channel.rounds:
        while len(text := json.dumps(everyones)) > _MESSAGE:
            everyones.pop(max(everyones, key=lambda x: (not x.startswith(f'{{"{ERROR}"'), x)))
        for theirs, ranks in json.loads(
            channel.swap(round_, text.ljust(_MESSAGE).encode())
        ).items():
            everyones[theirs] = everyones.get(theirs, 0) | ranks
    return everyones


def explain(everyones: Everyones) -> Exception:
    by_first_rank = sorted(everyones.items(), key=lambda item: item[1] & -item[1])
    found: dict[str, dict[str, int]] = {}  # By entry, and by its value: the ranks.
    for text, ranks in by_first_rank:
        for name, value in json.loads(text).items():
            values = found.setdefault(name, {})
            values[value] = values.get(value, 0) | ranks

    def each(name: str) -> str:
        return "\n".join(f"on {_name(ranks)}: {text}" for text, ranks in found[name].items())

    def versus(name: str) -> str:
        return ", but ".join(f"{x} on {_name(ranks)}" for x, ranks in found[name].items())

    if ERROR in found:
        return next(kind for kind in _KINDS if kind.__name__ in found[KIND])(each(ERROR))
    if FAILURE in found and sum(found[FAILURE].values()) != sum(everyones.values()):
        return RuntimeError(
            "the ranks are out of step: the call before this one failed on some of them, and its "
            f"results on the others may hold NaN; repeat the step on every rank\n{each(FAILURE)}"
        )
    fields = [name for name in found if len(found[name]) > 1 and name not in (FAILURE, ORIGIN)]
    if fields or len(found.get(ORIGIN, ())) < 2:
        differences = "; and on ".join(f"{name}: {versus(name)}" for name in fields)
        return ValueError(f"the ranks disagree on {differences}; pass the same on every rank")
    return ValueError(
        f"the ranks are out of step: they are in the backward of call {versus(ORIGIN)}; "
        "run the same backwards, in the same order, on every rank"
    )


def _name(bits: int) -> str:
    ranks = [rank for rank in range(bits.bit_length()) if bits >> rank & 1]
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
