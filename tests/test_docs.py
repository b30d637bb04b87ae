"""The README and docs/: their examples run, their links resolve, and their output is today's."""

import contextlib
import importlib.util
import inspect
import io
import operator
import os
import re
import runpy
import shlex
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ring_flash_attn
from ring_flash_attn import Layout, attention, cli
from ring_flash_attn.cli.masks import Named
from tests.support.pool import Pool

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, *languages):
    """Each fenced block in one of `languages`, and the number of lines above it."""
    text = text_of(page)
    found = (match for match in FENCE.finditer(text) if match[2] in languages)
    return [(textwrap.dedent(x[3]), text.count("\n", 0, x.start(3))) for x in found]


def quoted(page, start):
    """The one block without a language that begins with `start`."""
    (block,) = (block for block, _ in blocks(page, "") if block.lstrip().startswith(start))
    return block


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert cli.main(arguments) == 0
    return out.getvalue()


@pytest.fixture(scope="module")
def pair():
    """Two ranks that are the whole world, as the examples use the default group. They also make
    meshes and patch transformers, which must not reach the pool that other tests share."""
    pool = Pool(2, env={"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}, timeout=60)
    yield pool
    pool.close()


def _run_examples(_, page):
    examples, namespace = blocks(page, "python"), {"__name__": "__main__"}
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in ("init_process_group", "destroy_process_group"):
            stack.enter_context(mock.patch.object(dist, name, autospec=True))
        if any("from_pretrained" in code for code, _ in examples):
            from tests.support.hf_models import build, transformers

            load = mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained")
            stack.enter_context(load).side_effect = lambda *_, **__: build()
        for code, above in examples:  # The blank lines give a traceback the page's line numbers.
            exec(compile("\n" * above + code, str(ROOT / page), "exec"), namespace)
    return {name: x.detach() for name, x in namespace.items() if type(x) is torch.Tensor}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run_as_they_stand(pair, page):
    for package in ("safetensors", "transformers"):
        if any(package in code for code, _ in blocks(page, "python")):
            if importlib.util.find_spec(package) is None:
                pytest.skip(f"needs {package}")
    for tensors in pair.run(2, _run_examples, page):
        assert not [name for name, x in tensors.items() if x.isnan().any()]


def anchors(page):
    """What GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", text_of(page)))
    targets = (x.partition("#") for x in re.findall(r"\]\(([^)\s]+)", prose) if "://" not in x)
    here = ROOT / page
    return [(here.parent / file if file else here, anchor) for file, _, anchor in targets]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


@pytest.mark.parametrize("page", PAGES)
def test_named_scripts_and_make_targets_exist(page):
    text = text_of(page)
    scripts = re.findall(r"\b(?:benchmarks|examples|ring_flash_attn|tests)/[\w/]+\.py\b", text)
    assert not [script for script in scripts if not (ROOT / script).is_file()]
    targets = re.findall(r"^([\w-]+):", text_of("Makefile"), re.MULTILINE)
    code = "\n".join(block for block, _ in blocks(page, "", "sh", "console"))
    named = re.findall(r"`make ([\w-]+)", text) + re.findall(r"\bmake ([\w-]+)", code)
    assert set(named) <= set(targets)


def test_the_pages_that_the_code_names_exist():
    folders = ("ring_flash_attn", "benchmarks", "examples")
    code = " ".join(text_of(x) for folder in folders for x in (ROOT / folder).rglob("*.py"))
    assert set(re.findall(r"docs/\w+\.md", code)) <= set(PAGES)


def test_the_readme_leads_to_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {file for file, _ in links("README.md")}


def test_every_exported_name_is_documented():
    words = set(re.findall(r"\w+", " ".join(map(text_of, PAGES))))
    prefixes = {re.sub(r"(_q?kvpacked)?_func$", "", name) for name in ring_flash_attn.__all__}
    assert prefixes <= words


def quoted_signatures():
    """For each module of the reference, its names and their parameters."""
    parts = re.split(r"^# (.+)\n", quoted("docs/reference.md", "# ring_flash_attn"), flags=re.M)
    for module, text in zip(parts[1::2], parts[2::2], strict=True):
        found = re.findall(r"^([\w.]+)\((.*?)\)$", text, re.MULTILINE | re.DOTALL)
        yield module, dict(found)


@pytest.mark.parametrize(("module", "signatures"), list(quoted_signatures()))
def test_the_reference_has_every_public_name_as_it_is(module, signatures):
    module = pytest.importorskip(module, exc_type=ImportError)
    for name, parameters in signatures.items():
        real = inspect.signature(operator.attrgetter(name)(module)).parameters.values()
        shown = inspect.signature(eval(f"(lambda {parameters}: None)")).parameters.values()
        assert list(shown) == [x.replace(annotation=x.empty) for x in real], name
    # The names that come from ring-flash-attn are in migrating.md, and no user makes a batch.
    public = {name for name in module.__all__ if "flash_attn" not in name} - {"ShardedBatch"}
    assert {name.partition(".")[0] for name in signatures} == public


def test_the_readmes_figures_are_those_of_the_page_of_figures():
    rows = runpy.run_path(str(ROOT / "docs/draw_speed.py"))["table"]()[1:]
    figures = {cell for row in rows for cell in row[1:] if cell}
    assert figures and figures <= set(re.findall(r"[\d.]+", text_of("docs/performance.md")))


def test_quoted_commands_print_what_is_shown():
    consoles = "".join(block for page in PAGES for block, _ in blocks(page, "console"))
    runs = re.findall(r"^\$ python -m ring_flash_attn (.*)\n((?:(?!\$ ).*\n)+)", consoles, re.M)
    assert runs
    for arguments, shown in runs:
        assert printed(*shlex.split(arguments)) == shown


def test_the_quoted_owners_are_the_layouts():
    edges = [0, 4, 11]
    layouts = {
        "contiguous": Layout.contiguous(edges, 3),
        "per document": Layout.contiguous(edges, 3, per_document=True),
        "zigzag": Layout.zigzag(edges, 3),
        "striped": Layout.striped(edges, 3),
    }
    rows = quoted("docs/layouts.md", "contiguous").splitlines()
    for row, (name, layout) in zip(rows, layouts.items(), strict=True):
        owners = layout.unshard([torch.full_like(layout.indices(r), r) for r in range(3)])
        assert row.split() == [*name.split(), *map(str, owners.tolist())]


def test_each_masks_picture_code_and_name_agree():
    drawing = runpy.run_path(str(ROOT / "docs/masks/draw.py"))
    rows = list(drawing["rows"]())
    assert len(rows) == text_of("docs/masks.md").count(".svg")
    for path, mask, name in rows:
        assert path.read_text("utf-8") == drawing["picture"](mask), "run docs/masks/draw.py"
        if name:
            kind, *sizes = name.split()
            assert Named(kind, map(int, sizes)).over([0, mask.shape[0]]) == mask


def _disagreement(group):
    q = torch.zeros(1, 1, 8)
    with pytest.raises(ValueError) as caught:
        attention(q, q, q, Layout.contiguous(2, 2), causal=group.rank() == 1)
    return f"{caught.value}\n"


def test_the_quoted_error_is_what_every_rank_raises(pair):
    assert pair.run(2, _disagreement) == [quoted("docs/reference.md", "the ranks disagree")] * 2


def _report(_):
    return printed("check")


def test_the_quoted_report_is_part_of_what_check_prints(pair):
    """Up to the last digits, which follow the CPU's bf16 arithmetic."""
    number = r"(\d\.\d+e[+-]\d+)"
    parts = re.split(number, quoted("docs/checking.md", "against fp64"))
    found = re.findall(number.join(map(re.escape, parts[::2])), pair.run(2, _report)[0])
    shown = pytest.approx(list(map(float, parts[1::2])), rel=0.1)
    assert shown in [list(map(float, figures)) for figures in found]
