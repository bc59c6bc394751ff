"""The docs against the code. To rewrite the table of settings: python -m tests.unit.test_docs"""

import re

import pytest

import daskslurm
from daskslurm.settings.options import OPTIONS, flag
from tests.lab.user import PROJECT

SETTINGS = PROJECT / "docs/settings.md"
HEADER = "| Flag | Default | Meaning |\n|---|---|---|\n"
PAGES = [*sorted(PROJECT.glob("*.md")), *sorted((PROJECT / "docs").rglob("*.md"))]
RECIPES = [page for page in PAGES if page.match("first-job.md") or (page.match("recipes/*") and page.stem != "index")]


def with_tables(page):
    def row(name, option):
        usage = " ".join(filter(None, [option.short and f"{option.short},", flag(name), option.kind.metavar]))
        meaning = option.help + " Repeatable." * option.kind.repeats
        return (
            "| "
            + " | ".join(cell.replace("|", r"\|") for cell in (f"`{usage}`", option.shown_default, meaning))
            + " |\n"
        )

    tables = (
        HEADER + "".join(row(*item) for item in OPTIONS.items() if item[1].verb == verb) for verb in ("up", "submit")
    )
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: next(tables), page)


def test_the_settings_page_lists_what_is_declared():
    page = SETTINGS.read_text()
    assert page.count(HEADER) == 2 and with_tables(page) == page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_has_every_public_name():
    page = (PROJECT / "docs/reference/api.md").read_text()
    assert sorted(re.findall(r"^::: daskslurm\.(\w+)$", page, re.MULTILINE)) == sorted(daskslurm.__all__)


@pytest.mark.parametrize("page", RECIPES, ids=lambda page: page.name)
def test_a_recipe_includes_a_script_that_a_test_runs(page):
    (script,) = re.findall(r'^--8<-- "examples/(.*)"$', page.read_text(), re.MULTILINE)
    assert f'recipe("{script}"' in (PROJECT / "tests/local/test_recipes.py").read_text()


if __name__ == "__main__":
    SETTINGS.write_text(with_tables(SETTINGS.read_text()))
