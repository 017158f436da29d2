"""The examples in the README and the manual run as they are written, on tiny models and for a few steps."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import align
from align.cli import main
from align.options.shared import Options
from align.runs.fingerprints import content_digest
from align.stored.pretrained import Pretrained
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"# ([\w.]+\.(?:py|yaml))\n")  # a block that opens so is a file for the reader to save


@pytest.fixture
def small(tmp_path, monkeypatch):
    """The files that the pages suppose, and every option that sets a size cut down."""
    chat = tiny.write_model(tmp_path / "chat", "llama", tiny.CHATML, max_position_embeddings=2048)
    judge = tiny.write_model(tmp_path / "judge", "bert", labels=["bad", "good"])
    rows = [row | {"answer": "4"} for row in tiny.pairs(40)]
    for name in ("pairs.jsonl", "sums.jsonl"):
        tiny.write_rows(Path(name), rows)
    Path("pairs.csv").write_text("\n".join(",".join(row) for row in [rows[0], *(row.values() for row in rows)]))
    Path("votes.csv").write_text("a,b,c,d,old\na,b,c,e,same\n")
    Path("prompts.txt").write_text("\n".join(row["prompt"] for row in rows))
    monkeypatch.setattr("sys.stdin", Path("prompts.txt").open())  # noqa: SIM115
    monkeypatch.syspath_prepend(tmp_path)
    make = Options.__init__

    def cut_down(self, **given):
        fields, agent = type(self).model_fields, "env" in given
        if not checking:
            sizes = {
                "steps": 300 if agent else 2,
                "max_new_tokens": 3,
                "eval_size": 4,
                "eval_episodes": 2,
                "episodes": 2,
            }
            given |= {name: size for name, size in sizes.items() if name in fields}
        for name in {"model", "reward", "judge", "reference"} & set(given):
            if re.fullmatch(r"(distilbert|HuggingFaceTB|Qwen)/[\w.-]+", str(given[name])):
                given[name] = judge if "sst-2" in given[name] else chat
        make(self, **given)

    checking = []
    monkeypatch.setattr(Options, "__init__", cut_down)
    return checking


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.stem
)
def test_a_pages_examples_run_in_order(page, small):
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if named := FILE.match(text):
            Path(named[1]).write_text(text, encoding="utf-8")
        if language == "python":
            namespace = {}
            exec(text, namespace)
            for test in (function for name, function in namespace.items() if name.startswith("test_")):
                test()
        for line in text.replace("\\\n", " ").splitlines() if language == "sh" else ():
            words = shlex.split(line, comments=True)
            if words[:1] == ["align"]:
                small[:] = ["in full"] * (words[1] == "check")
                assert main(words[1:]) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_options_page_is_up_to_date():
    made = runpy.run_path(str(ROOT / "scripts" / "options_page.py"))
    assert made["PAGE"].read_text(encoding="utf-8") == made["page"](), "Run scripts/options_page.py"


def test_the_version_is_in_the_changelog_and_each_model_has_a_card(base_model, capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert f"## {capsys.readouterr().out.split()[1]}" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    data = tiny.write_rows(Path("a|`b`.jsonl").resolve(), tiny.pairs())
    accuracy = align.train_reward(model=base_model, data=data, steps=2)["eval"]["accuracy"]
    card = Path("runs/reward/model/README.md").read_text(encoding="utf-8")
    assert f"| `accuracy` | {accuracy:.1%} |" in card
    assert "| data | `a b .jsonl` |" in card
    assert str(base_model.parent) not in card


def test_a_hub_model_is_known_by_its_commit_and_a_card_may_be_edited(base_model):
    assert re.fullmatch("[0-9a-f]{40}", Pretrained.find("distilbert/distilgpt2").revision)
    align.train_reward(model=base_model, data=tiny.pairs(), steps=1)
    before = content_digest("runs/reward")
    Path("runs/reward/model/README.md").write_text("Mine")
    assert content_digest("runs/reward") == before
