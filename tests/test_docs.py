import inspect
import re
import runpy
from pathlib import Path

import pytest

import tcwork
from tcwork.commands.bench.ladder_table import ladder_table, other_shapes_table
from tcwork.sources.choice import replay_source

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)]
API = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
PUBLIC = {name: item for items in API["sections"]().values() for name, item in items.items()}


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_examples_print_what_their_comments_say(example, capsys):
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)$", example, re.M)


def test_the_field_guide_is_that_of_the_catalogue():
    generated = runpy.run_path(str(ROOT / "scripts" / "field_guide.py"))["field_guide"]()
    assert (ROOT / "docs" / "failure-modes.md").read_text("utf-8") == generated, "run `make docs`"


def test_the_api_reference_is_that_of_the_docstrings():
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == API["api_reference"](), "run `make docs`"


def test_the_api_reference_reaches_the_reports_and_their_parts_but_nothing_deeper():
    assert {"tc.Result", "Fix", "Finding", "Measurement", "Audit", "AuditFinding", "Row", "Tuning"} <= set(PUBLIC)
    assert "Attempt" not in PUBLIC  # a part of a Measurement
    assert "replace" in API["members"](PUBLIC["tc.Experiment"])
    assert API["members"](PUBLIC["tc.Matmul"]) == {}


@pytest.mark.parametrize("name", PUBLIC)
def test_everything_public_is_documented(name):
    item = PUBLIC[name]
    assert item.__doc__
    if inspect.isclass(item):
        assert not item.__doc__.startswith(f"{item.__name__}("), "this is the docstring that Python generates"


@pytest.mark.parametrize(
    ("variable", "name"),
    [("tuning", "Tuning"), ("panel", "Playground"), ("result", "tc.Result"), ("measurement", "Measurement")],
)
def test_the_attributes_that_the_manual_uses_are_in_the_api_reference(variable, name):
    manual = "".join(page.read_text("utf-8") for page in PAGES if page.name not in ("CHANGELOG.md", "architecture.md"))
    used = set(re.findall(rf"[`( ]{variable}\.(\w+)", manual))
    assert used
    assert used - listed(name) == set()


def test_the_json_keys_of_a_result_are_in_the_api_reference():
    keys = set(tcwork.run(tcwork.Conv()).to_dict())
    assert keys - listed("tc.Result") - listed("Measurement") - listed("tc.Experiment") == set()


def listed(name):
    return set(re.findall(r"^- `(\w+)", API["entry"](name, PUBLIC[name]), re.M))


def test_the_source_paths_in_the_docs_exist():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    paths = re.findall(r"[` ]((?:tcwork|tests|scripts|notebooks)/[\w./-]*)`", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", README.read_text("utf-8")))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES if page != README} - linked == set()


@pytest.mark.parametrize("table", [ladder_table, other_shapes_table])
def test_the_ladders_figures_are_those_of_the_recording(table):
    assert table(replay_source()) in (ROOT / "docs" / "performance.md").read_text("utf-8")


def test_the_readmes_figures_are_those_of_the_recording():
    def rows(table):
        return [line.strip("| ").split(" | ") for line in table(replay_source()).splitlines()]

    titles, _, *rungs = rows(ladder_table)
    share = {row[0].split("`")[1]: row[titles.index("4096³")] for row in rungs if row[0].startswith("`")}
    shapes, mean, _, _, lowest, _ = rows(other_shapes_table)[2]
    section = README.read_text("utf-8").partition("## Performance")[2].partition("##")[0]
    quoted = re.findall(r"[\d.]+%", section)
    assert quoted == [share["pipelined"], share["swizzled"], share["split"], mean, lowest.partition(",")[0]]
    assert f"[{shapes}]" in section
