"""The scripts stand alone, and what they repeat on purpose stays the same in all of them."""

import ast
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import dqn
import rainbow
import sac
from harness import ROOT, SCRIPTS, is_discrete


def kind(script):
    """DQN and Rainbow take the same actions. Each of the others has its own."""
    return dqn if script is rainbow else script


# Below the divider, a name has one text in all the scripts, or else in each of these groups.
EXTENDED = ("Bounds", "Environments", "Policy", "play")  # sac.py has the plainest text of these
GROUPS = dict.fromkeys(("Environments", "Policy", "play"), is_discrete)
GROUPS |= {"ActionMap": kind, "Bounds": lambda script: script is sac}
SHARED_ABOVE = {
    "convolutions",
    "Encoder",
    "polyak_update",
    "shape_rewards",
    "pink_noise",
    "keep_outputs",
}
SHARED_ABOVE |= {"rows_at_once", "in_pieces", "scale_rates", "generalized_advantages"}
SHARED_ABOVE |= {"CLIP", "recurring", "usual", "sample_of", "Scale", "Normalizer", "ValueScale"}


def halves(script):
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
        above, below = (dict(definitions(half)) for half in halves(script))
        for name, text in (below | {x: above[x] for x in SHARED_ABOVE & above.keys()}).items():
            group = GROUPS[name](script) if name in GROUPS else None
            versions[name, group][text].append(script.ALGORITHM)
    assert [len(names) for names in versions["Run", None].values()] == [len(SCRIPTS)]
    assert {key: list(texts.values()) for key, texts in versions.items() if len(texts) > 1} == {}


def test_where_the_plumbing_differs_it_only_adds_to_the_plainest(script):
    plainest, own = (dict(definitions(halves(x)[1])) for x in (sac, script))
    for name in own.keys() & EXTENDED:
        lines = own[name].splitlines()
        changed = [line for line in plainest[name].splitlines() if line not in lines]
        # But for masks and memory in acting, and Atari's own stacks.
        assert [x for x in changed if not re.search(r"deterministic|np\.tile|pushed\(", x)] == []


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (module + alias.name for alias in node.names)


def test_imports_are_declared_and_none_is_the_projects(script):
    source = "".join(halves(script))
    header = re.search(r"# /// script\n(.*?)# ///", source, re.DOTALL)[1].replace("# ", "")
    declared = tomllib.loads(header)["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert declared == project["project"]["dependencies"]
    assert script.ALGORITHM in project["tool"]["setuptools"]["py-modules"]
    imported = {x.partition(".")[0] for x in imports(source)} - sys.stdlib_module_names
    assert imported <= {line.split(">=")[0] for line in declared}
    extras = set(re.findall(r'import_module\("(\w+)', source))
    assert extras <= {"ale_py", "imageio", "minatar", "wandb"}


def test_no_script_uses_a_private_name_of_a_library(script):
    source = "".join(halves(script))
    names = [x.attr for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Attribute)]
    names += [name for path in imports(source) for name in path.split(".")]
    assert [name for name in names if name.startswith("_") and not name.endswith("__")] == []
