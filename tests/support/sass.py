"""Finds wgmma operands that ptxas has overwritten.

Before CUDA 13.3, ptxas sometimes reuses the registers of a left operand too early: while the
product runs, or while a later step still needs them. It does not warn, and the results are wrong.
Small changes to a kernel decide whether it happens.
"""

import re
from collections import defaultdict
from typing import NamedTuple

# An operand is loaded from shared memory, rounded, copied, or loaded after a spill.
SOURCES = {"LDSM", "LDS", "F2FP", "MOV", "IMAD.MOV", "IMAD.U32", "PRMT", "LDL"}


class Instruction(NamedTuple):
    text: str
    name: str
    guarded: bool
    writes: range
    after: list  # Those that can come next.


def overwritten_operands(sass):
    """A line for each product whose registers cannot hold what it needs."""
    code, before, found = _parse(sass), defaultdict(list), []
    for at, x in enumerate(code):
        for following in x.after:
            before[following].append(at)
    for at, x in enumerate(code):
        if left := re.match(r"HGMMA\S+ R\d+, R(\d+),", x.text):
            for register in range(int(left[1]), int(left[1]) + 4):
                names = {code[n].name for n in _last_writes(code, before, at, register)}
                if len(names - {"LDL"}) > 1 or names - SOURCES:
                    found.append(f"{x.text}: R{register} comes from {sorted(names)}")
                if any(register in code[n].writes for n in _while_running(code, at)):
                    found.append(f"{x.text}: R{register} changes before the wait")
    return found


def _last_writes(code, before, start, register):
    todo, seen = list(before[start]), set()
    while todo:
        if (at := todo.pop()) not in seen:
            seen.add(at)
            if writes := register in code[at].writes:
                yield at
            if not writes or code[at].guarded:
                todo += before[at]


def _while_running(code, start):
    """`groups` have been committed since, and a wait leaves at most its count of them running."""
    todo, seen = [(start, 0)], set()
    while todo:
        at, groups = state = todo.pop()
        wait = re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", code[at].text)
        if state not in seen and not (wait and int(wait[1], 16) < groups):
            seen.add(state)
            yield at
            groups += code[at].name == "HGMMA" and "gsb0" in code[at].text
            todo += [(n, min(groups, 64)) for n in code[at].after]


def _parse(sass):
    labels, lines = {}, []
    pattern = r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(@\S+ )?\s*(.*?)\s*;"
    for label, guard, text in re.findall(pattern, sass, re.MULTILINE):
        if label:
            labels[label] = len(lines)
        else:
            lines.append((bool(guard), text))
    code = []
    for at, (guarded, text) in enumerate(lines):
        name = re.match(r"IMAD\.MOV|IMAD\.U32|\w+", text)[0]
        ends = not guarded and re.match(r"EXIT|BRX|BRA `", text)
        after = [at + 1] * (not ends and at + 1 < len(lines))
        after += [labels[x] for x in re.findall(r"\.L_x_\d+", text) if name in ("BRA", "BRX")]
        code.append(Instruction(text, name, guarded, _written(text), after))
    return code


def _written(text):
    target = re.match(r"(?!BRX|WARPSYNC|NANOSLEEP|USETMAXREG)(\S+) (?:P\w, )??R(\d+),", text)
    if not target or ("SETP" in target[1]):
        return range(0)
    if product := re.match(r"HGMMA\.64x(\d+)", target[1]):
        count = int(product[1]) // 2
    elif re.search(r"\.128|M.?88\.4", target[1]):
        count = 4
    else:
        count = 2 if re.search(r"\.64|\.WIDE|M.?88\.2|^CS2R$|^D[A-Z]+|^\w2F\.F64", target[1]) else 1
    return range(int(target[2]), int(target[2]) + count)
