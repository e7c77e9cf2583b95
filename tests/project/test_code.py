"""The scripts stand alone, and what they repeat on purpose stays the same in all of them."""

import ast
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import rainbow
from harness import PPOS, ROOT, SCRIPTS

# Outside the paper's part, these have a text for each kind of script. The rest have one for all.
OWN = {"Actions", "choose", "Policy", "FIXED_ON_RESUME", "preset_for", "start_anew"}
OWN |= {"OUTPUT_STD", "CONVOLUTIONS", "measure_scales", "allowed_actions"}
BY_FAMILY = {"winsorized", "ValueScale"}  # Rainbow's count n-step windows, and PPO's chart no Q
SHARED_IN_THE_PAPER = {"Layered", "polyak_update", "generalized_advantages", "clipped_policy_loss"}


def parts(script):
    return Path(script.__file__).read_text(encoding="utf-8").split("# " + "=" * 98)[::2]


def definitions(source):
    """Each top-level function, class and constant, with its text."""
    lines = source.splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            first = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
            name = getattr(node, "name", None) or ast.unparse(node.targets[0])
            yield name, "\n".join(lines[first - 1 : node.end_lineno])


def test_repeated_code_is_identical():
    versions = defaultdict(lambda: defaultdict(list))
    for script in SCRIPTS:
        paper, any_task, running = (dict(definitions(part)) for part in parts(script))
        shared = {name: paper[name] for name in SHARED_IN_THE_PAPER & paper.keys()}
        for name, text in (shared | any_task | running).items():
            family = (script in PPOS, script is rainbow) if name in BY_FAMILY else None
            if name not in OWN:
                versions[name, family][text].append(script.ALGORITHM)
    assert [len(names) for names in versions["Run", None].values()] == [len(SCRIPTS)]
    assert {key: list(texts.values()) for key, texts in versions.items() if len(texts) > 1} == {}


def test_running_it_is_the_same_but_for_the_actions():
    actions = re.compile(r"# ---- Actions.*?(?=# ---- )", re.DOTALL)
    assert len({actions.sub("", parts(script)[2]) for script in SCRIPTS}) == 1


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (module + alias.name for alias in node.names)


def test_imports_are_declared_and_none_is_the_projects(script):
    source = "".join(parts(script))
    header = re.search(r"# /// script\n(.*?)# ///", source, re.DOTALL)[1].replace("# ", "")
    declared = tomllib.loads(header)["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(declared) <= set(project["project"]["dependencies"])
    assert script.ALGORITHM in project["tool"]["setuptools"]["py-modules"]
    imported = {x.partition(".")[0] for x in imports(source)} - sys.stdlib_module_names
    assert imported <= {line.split(">=")[0] for line in declared}
    extras = set(re.findall(r'import_module\("(\w+)', source))
    assert extras <= {"ale_py", "minatar"}


def test_no_script_uses_a_private_name_of_a_library(script):
    source = "".join(parts(script))
    names = [x.attr for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Attribute)]
    names += [name for path in imports(source) for name in path.split(".")]
    private = {name for name in names if name.startswith("_") and not name.endswith("__")}
    assert private <= {"_replace", "_asdict"}  # a NamedTuple's, which are public
