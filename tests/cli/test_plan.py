"""`python -m ring_flash_attn plan`: what it reads, what it models and what it prints."""

import json
import re
import sys
from unittest import mock

import pytest

from ring_flash_attn.cli import lengths, main, plan, words

LENGTHS = [12000, 512, 1024, 7]


@pytest.fixture
def run(capsys):
    def run(arguments, status=0):
        assert main(["plan", *arguments.split()]) == status
        return capsys.readouterr()[status > 0]

    return run


@pytest.fixture
def options(run):
    def options(arguments):
        report = json.loads(run(arguments + " --json"))
        return {(option["layout"], option["strategy"]): option for option in report["options"]}

    return options


def test_one_long_document_gets_zigzag_and_trades_tokens_for_heads(run):
    text = run("64k --kv-heads 8")
    assert 'Layout.zigzag with strategy="ulysses"' in text and "modelled, not measured" in text
    # Seven hops of 8,192 rows of 4 KiB: forward, backward, and at twice the size for gradients.
    assert re.search(r"zigzag +ring +8,192 +1.00 +896.0 ", text)


def test_mixed_documents_on_slow_links_get_balanced_and_direct(run):
    text = run("12k 9k 5k 6k 32x1k --kv-heads 8 --ranks-per-host 1")
    assert 'Layout.balanced with strategy="direct"' in text


def test_stated_speeds_are_the_defaults_and_bad_ones_are_named(run, monkeypatch):
    monkeypatch.setenv("RING_FLASH_ATTN_RATES", "link=200")
    assert "200 GB/s links" in run("1k --layout zigzag")
    monkeypatch.setenv("RING_FLASH_ATTN_RATES", "link=200GB")
    assert run("1k", status=2).startswith("error: RING_FLASH_ATTN_RATES is 'link=200GB'")


def test_every_option_does_all_of_the_work_once(options):
    found = options("10 3 0 6 --world-size 4 --no-causal --window 1 2")
    assert len(found) == 16
    for option in found.values():
        assert (sum(option["tokens"]), sum(option["pairs"])) == (19, 36 + 8 + 20)


def test_per_document_is_planned_on_request_and_recommended_as_code(run, options):
    line = "4 4 --world-size 2 --layout per-document --strategy ring"
    assert options(line)["per-document", "ring"]["pairs"] == [2 * 3, 2 * 7]
    assert "Recommended: Layout.contiguous(..., per_document=True) with" in run(line)


def test_a_workload_in_which_no_query_has_a_key_has_no_work(run):
    assert re.search(r"zigzag +ring.* 0-1 +0.00 ", run("0 5 --keys 5 0 --layout zigzag"))


def test_modelled_time_tends_to_that_of_the_kernels_or_of_the_links(options):
    workload = "1m --heads 8 --layout zigzag --strategy ring"
    (fast,) = options(workload + " --tflops 100 --link 1e6").values()
    assert fast["modelled_seconds"] == pytest.approx(14 * 128 * 8 * 2**39 / 8 / 100e12, rel=0.01)
    for links in ("--link 0.01", "--ranks-per-host 4 --network 0.01"):
        (slow,) = options(f"{workload} --tflops 1e9 {links}").values()
        sent = slow["forward_bytes"][0] + slow["backward_bytes"][0]
        assert 1 <= slow["modelled_seconds"] / (sent / 0.01e9) < 1.01


def test_modelled_memory_follows_the_share_except_for_allgather(options):
    small, large = (options(f"{8 * n}k --world-size {n} --layout zigzag") for n in (32, 64))
    for key, option in small.items():
        growth = max(large[key]["modelled_memory_bytes"]) / max(option["modelled_memory_bytes"])
        assert growth > 1.2 if key[1] == "allgather" else growth == 1


@pytest.mark.parametrize("arguments", ["4k 3x1k", "3 --world-size 40", "1 --world-size 1"])
def test_plot_writes_a_labelled_picture(run, tmp_path, arguments):
    pytest.importorskip("matplotlib")
    run(f"{arguments} --layout balanced --plot {tmp_path}/plan.svg")
    assert re.search(r"balanced, \w+: [\d.]+ ms, modelled", (tmp_path / "plan.svg").read_text())


def test_plot_without_matplotlib_says_what_to_install(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "ring_flash_attn.cli.plan_plot", raising=False)
    assert "pip install matplotlib" in run(f"64 --plot {tmp_path}/plan.png", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "pass either"),
        ("64 --file lengths.txt", "pass either"),
        ("--file no/such/file", "cannot be read"),
        ("0", "LENGTH adds up to 0"),
        ("64 -5", "'-5' is not a length"),
        ("1.5", "'1.5' is not a length"),
        ("65,536", "write 65536 or 65 536"),
        ("2048m", "pass 1 to 2147483647"),
        ("999999999x1", "limit of 1048576 documents"),
        ("1e30", "'1e30' is too long"),
        ("2047m 1m", "LENGTH adds up to 2147483648"),
        ("2047m --world-size 2", "would take about 55 GiB, but this machine has 16"),
        ("300m --layout striped", "on the striped layout would take"),
        ("16384x8k --world-size 4096 --layout zigzag", "on the zigzag layout would take"),
        ("16m --batch 65536 --heads 65536", "more bytes than 64 bits can count"),
        ("64 --heads 6 --kv-heads 4", "multiple of --kv-heads"),
        ("64 --head-size 600", "limit of 512"),
        ("64 --world-size 5000", "limit of 4096"),
        ("64 --window -2 0", "--window: got '-2'"),
        ("64 --link 400M", "--link: got '400M'; pass a number from 1e-9 up, without a unit"),
        ("--mask chunks 4 64k", "lengths before any flag"),
        ("64 --plot plan.bmp", "name a .png"),
    ],
)
def test_bad_arguments_are_named(run, monkeypatch, arguments, message):
    monkeypatch.setattr(words, "_host_memory", lambda: 16 << 30)
    assert message in run(arguments, status=2)


def test_running_out_of_memory_all_the_same_gives_one_line(run, monkeypatch):
    monkeypatch.setattr(plan, "Survey", lambda *_, **__: bytearray(2**62))
    assert run("64", status=2).startswith("error: planning 64 tokens ran out of memory; pass")


def test_so_does_a_reader_that_stops_early(run):
    with mock.patch.object(sys.stdout, "write", side_effect=BrokenPipeError("Broken pipe")):
        assert run("64 --layout zigzag", status=2) == "error: Broken pipe\n"


@pytest.mark.parametrize(
    "words",
    ["12000 512 1k 7", "12000,512,1024,7", "[12000, 512, 1024, 7]", "12_000 0.5K 1,024 1x7"],
)
def test_typed_lengths(words):
    assert lengths.typed(words.split(), "LENGTH") == LENGTHS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "12000\n512\n1024\n7\n",
        "# Längen\r\n12000\r\n\r\n 512 # short\r\n1024\r\n7",
        "12000, 512, 1024, 7",
        "12000\t512\t1024\t7",
        "[\n  12000,\n  512,\n  1024,\n  7\n]\n",
        "1.200000000000000000e+04\n5.12e+02\n1.024e+03\n7.0\n",
        'Document length\n"12,000"\n512\n"1,024"\n7\n',
        "12\xa0000\n512\n1\xa0024\n7\n",
        "length\n12000\n512\n1024\n7\nTotal: 13543\n",
        'id,title,num_tokens\n1,"a, b",12000\n2,c,512\n3,d,"1,024"\n4,e,7\n,,\nTotal,,13543\n',
        "Export of 2024;\n;\nName;Length (tokens)\nä;12.000,00\nb;512,00\nc;1.024\nd;7\n",
        'text,length\n"two\nlines",12000\n5" disk,512\n"say ""a""",1024\n3" disk,7\n',
        "```\n// sampled\n[12000, 512, 1024, 7]\n```\n",
        ",seq_len\n0,12000\n1,512\n2,1024\n3,7\n",
        "12\u2019000\n512\n1\u2019024\n7\n",
        ",0,seq_len\n0,a,12000\n1,b,512\n2,c,1024\n3,d,7\n",
        "V1\n12000\n512\n1024\n7\n",
        "A100 run\n12000\n512\n1024\n7\n",
        'text,length\n"# A, b",12000\n"# a remark, saved",\n"// c\nd, 9\n",512\n"```",1024\ne,7\n',
        '"# two\nlines"\n12000\n512\n1024\n7\n',
        'Token lengths,\nMarch,\n"Length\n(approx)",id\n12000,a\n# b,"\n512,c\n1024,d\n7,e\n',
        "doc   tokens\n  1    12000\n  2      512\n  3     1024\n  4        7\n",
    ],
)
def test_saved_lengths(tmp_path, text, encoding):
    (tmp_path / "lengths").write_bytes(text.encode(encoding))
    assert lengths.read(tmp_path / "lengths") == LENGTHS


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_row_that_passes_for_a_comment_is_not_skipped_in_silence(tmp_path, capsys, delimiter):
    text = 'text,length\n# a remark,\n#include <a>,9\n"b\n# c,1",7\n// d,"8"\n'
    (path := tmp_path / "lengths").write_text(text.replace(",", delimiter))
    assert lengths.read(path) == [7]
    assert "line 3 is skipped as a comment (2 in all)" in capsys.readouterr().err


def test_a_cell_may_hold_a_whole_document(tmp_path):
    (path := tmp_path / "lengths.csv").write_text(f'text,length\n"{"a, " * 2**17}",7\n')
    assert lengths.read(path) == [7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no lengths"),
        ("1,4096\n2,512\n", "line 1 has several columns"),
        ("id,bytes\n1,4096\n2,512\n", "line 2 has several columns"),
        ("id,bytes\n1,4096\n", "line 2 has several columns"),
        ("100,200\n300,400\n", "line 1: '100,200' could be one length or several"),
        ("length\n512\n4.000\n", "line 3: '4.000' could be 4 or 4000"),
        ("length\n#N/A\n64\n", "line 2: '#N/A' is not a length"),
        ("nan\n512\n64\n", "line 1: 'nan' is not a length"),
        ("512\nn/a\n64\n", "line 2: 'n/a' is not a length"),
        ("id,length\n1,512\n2,\n", "line 3: '' is not a length"),
        ("l024\n100\n200\n", "line 1: 'l024' is not a length"),
        ("# sampled\nlOO\n100\n", "line 2: 'lOO' is not a length"),
        ("q512,256\n100\n", "line 1 has several columns"),
        ("|024\n100\n", "line 1: '.024' is not a length"),
        ("-\n100\n200\n", "line 1: '-' is not a length"),
        ("l024k\n100\n", "line 1: 'l024k' is not a length"),
        ("l024 100 200", "line 1: 'l024' is not a length"),
        ("length\nl024\n100\n", "line 2: 'l024' is not a length"),
        ("name,length\na,\nb,512\n", "line 2: '' is not a length"),
        ("name;length\na;n/a\nb;l024\nc;512\n", "line 2: 'n/a' is not a length"),
        ("length,name\n,a\n512,b\n", "line 2: '' is not a length"),
        ('length,name\n512,"a\n64,b\n', "line 2 opens a quote that never closes"),
        ("64\n2\u00d7512\n", "line 2: .* is not a length"),
        ("id,length\n1,1,024\n", "line 2 has 3 cells"),
        ("length,tokens\n900,200\n", "both 'length' and 'tokens'"),
        ("cu_seqlens\n0\n512\n1024\n", "running totals"),
        ("PK\3\4\0\0", "not a text file"),
    ],
)
def test_an_unclear_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "lengths").write_text(text, "cp1252")
    with pytest.raises(ValueError, match=message):
        lengths.read(tmp_path / "lengths")


@pytest.mark.parametrize(
    ("text", "message"),
    [("[[1, 100], [2, 200]]", "lists within a list"), ("[0, 1024, 4096]", "running totals")],
)
def test_a_list_of_something_else_is_refused(tmp_path, text, message):
    (path := tmp_path / "lengths.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        lengths.read(path)
