import os
import re
import runpy

import faultbook
import pytest
from faultbook.causes.catalogue import check, load_catalogue
from faultbook.errors import FaultbookError
from support import ROOT, assert_refused, cli

# Ids are public: they may be added, never removed.
CAUSES = {
    "app": "crash exception",
    "build": "extension",
    "checkpoint": "incompatible",
    "collective": "absent_rank mismatch timeout unused_parameters",
    "data": "download",
    "fd": "duplicate exhausted",
    "gpu": "assignment driver hardware kernel_fault",
    "job": "killed stalled straggler",
    "launch": "config",
    "limits": "processes",
    "memory": "gpu_oom host_oom leak",
    "network": "interface p2p rdma",
    "numerics": "nonfinite",
    "rendezvous": "port_in_use unreachable",
    "sharding": "misuse",
    "shm": "exhausted",
    "software": "version",
    "spawn": "cuda_fork main_guard unpicklable",
    "storage": "corrupt_file full io_error race",
}
CAUSE = '[[cause]]\nid = "shm.exhausted"\ntitle = "Ours"\nexplanation = "Ours."\nfixes = [{ text = "Use pool B." }]\n'
SIGNATURE = '[[signature]]\nid = "site.seats"\ncause = "job.killed"\nanchors = ["no seats left"]\n'


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.delenv("FAULTBOOK_CATALOGUE", raising=False)

    def install(*texts):
        paths = [tmp_path / f"site{number}.toml" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setenv("FAULTBOOK_CATALOGUE", os.pathsep.join(map(str, paths)))

    return install


def top(text):
    return faultbook.triage(text=text).findings[0]


def test_built_in_entries_are_valid():
    catalogue = load_catalogue()
    ids = {cause.id for cause in catalogue.cause}
    assert ids == {"unknown"} | {f"{family}.{name}" for family, names in CAUSES.items() for name in names.split()}
    check(catalogue, ids)


def test_conditions_and_rivals_name_things_that_exist():
    catalogue = load_catalogue()
    signatures = catalogue.signature
    assert {name for signature in signatures for name in signature.beats} <= {each.id for each in signatures}
    shown = {name for s in signatures for name in (*s.states, *re.findall(r"\(\?P<(\w+)>", s.pattern + s.near))}
    fixes = [fix for entry in (*signatures, *catalogue.cause) for fix in (*entry.fixes, *entry.futile)]
    worked_out = {"package", "stuck_in", "launcher", "attempts", "left_with", "exception", "odd_call", "loss_before"}
    worked_out |= {
        "spread",
        "skipped",
        "failing_on",
        "before_wait",
        "calls_differ_in",
        "during",
        "lowest_rank",
        "stacks",
        "culprit",
        "reached_by",
        "finished_by",
    }
    worked_out |= {"from_node", "progressing", "torchruns", "function", "trained", "message", "after", "first_tried"}
    worked_out |= {"frames", "survived", "verdict", "spared", "lone_rank"}
    assert {name for fix in fixes for name in (*fix.when, *fix.unless)} <= shown | worked_out


def test_no_key_has_slipped_into_a_snippet():
    catalogue = load_catalogue()
    keys = "|".join({*catalogue.cause[0].__struct_fields__, *catalogue.signature[0].__struct_fields__})
    fixes = [fix for entry in (*catalogue.signature, *catalogue.cause) for fix in entry.fixes]
    assert [fix.code for fix in fixes if re.search(rf'(?m)^(?:{keys}) = "', fix.code)] == []
    assert catalogue["fd.duplicate"].action == "fix_first"


def test_every_cause_gives_full_advice():
    for cause in load_catalogue().cause:
        assert cause.title and cause.explanation and cause.confirm and cause.fixes and cause.futile, cause.id
        assert (cause.notebook is None) == (cause.id in ("app.crash", "app.exception", "job.killed", "unknown")), (
            cause.id
        )


def test_the_page_of_causes_is_current():
    writer = runpy.run_path(str(ROOT / "tools" / "write_causes.py"))
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["page"](), "run python tools/write_causes.py"


def test_the_manuals_example_adds_a_cause(site):
    site(re.search(r"(?s)```toml\n(.*?)```", (ROOT / "docs" / "catalogue.md").read_text())[1])
    finding = top("fatal: no seats left for solver\n")
    assert finding.cause == "site.licence"
    assert "No seat was free for solver." in finding.summary
    assert finding.fixes[0].code == "#SBATCH --licenses=solver:4"


def test_a_site_replaces_advice_and_signatures_by_id(site):
    site(CAUSE, SIGNATURE.replace("site.seats", "fd.ancdata"))
    assert top("Bus error (core dumped)\n").fixes[0].text == "Use pool B."
    assert top("fatal: no seats left\n").cause == "job.killed"
    assert top("RuntimeError: received 0 items of ancdata\n").cause == "app.exception"


def test_a_site_wins_a_tie(site):
    site(SIGNATURE.replace("no seats left", "items of ancdata"))
    assert top("RuntimeError: received 0 items of ancdata\n").cause == "job.killed"


def test_a_site_silences_a_line(site):
    site('[[signature]]\nid = "site.noise"\nanchors = ["exporter:"]\nrole = "harmless"\n')
    assert not faultbook.triage(text="exporter: accept failed: Too many open files\n").findings


def test_an_edit_is_seen_without_a_restart(site):
    for title in ("Before", "After"):
        site("\ufeff" + CAUSE.replace('"Ours"', f'"{title}"'))
        assert load_catalogue()["shm.exhausted"].title == title


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[signature]\n", "line 1"),
        (b"\xff\xfe[\x00", "not UTF-8"),
        ("[[signatures]]\n", "unexpected 'signatures'"),
        ('[signature]\nid = "x"\n', "[[signature]]"),
        ("signature = [1]\n", "signature number 1"),
        (SIGNATURE + '[[signature]]\nanchors = ["abcdef"]\n', "signature number 2: Object missing required field `id`"),
        (SIGNATURE.replace("site.seats", "a b"), "'a b': an id is made of"),
        (SIGNATURE + 'patern = "x"', "'site.seats': Object contains unknown field `patern`"),
        (SIGNATURE + 'role = "fatal"', "'site.seats': Invalid enum value 'fatal'"),
        (SIGNATURE + 'pattern = "("', "'site.seats': `pattern` is not a regular expression"),
        (SIGNATURE + 'near = "["', "'site.seats': `near` is not"),
        (SIGNATURE + 'unless = "a{99999999999}"', "'site.seats': `unless` is not"),
        (SIGNATURE.replace("job.killed", "job.kiled"), "'site.seats': unknown cause 'job.kiled'"),
        (SIGNATURE.replace('cause = "job.killed"', ""), "'site.seats': the role 'cause' needs a `cause`"),
        (SIGNATURE.replace('"no seats left"', ""), "'site.seats': `anchors` is empty"),
        (SIGNATURE.replace("no seats left", ""), "'site.seats': the anchor ''"),
        (SIGNATURE.replace("no seats left", " err  "), "at least 5"),
        (SIGNATURE.replace("no seats left", "two\\nlines"), "printable"),
        (SIGNATURE + 'summary = "{product}"', "'site.seats': the placeholder {product}"),
        (SIGNATURE + 'pattern = "(?P<n>.)"\nsummary = "{n:d}"', "'site.seats': the placeholder {n}"),
        (SIGNATURE + 'summary = "a { b"', "'site.seats': `summary` has a lone brace"),
        (SIGNATURE * 2, "signature 'site.seats': this id is used twice"),
        (CAUSE * 2, "cause 'shm.exhausted': this id is used twice"),
        (CAUSE.replace("text =", 'command = "x", text ='), "'shm.exhausted': a fix has `text`, `code`, "),
    ],
)
def test_a_bad_file_gets_one_line(site, text, words):
    site("", text)
    with pytest.raises(FaultbookError) as caught:
        load_catalogue()
    (line,) = str(caught.value).splitlines()
    assert "site1.toml" in line
    assert words in line


def test_the_command_refuses_a_missing_file(tmp_path):
    done = cli("triage", "-", input="step 1\n", env={"FAULTBOOK_CATALOGUE": tmp_path / "absent.toml"})
    assert_refused(done, "absent.toml", "FAULTBOOK_CATALOGUE", "No such file")
