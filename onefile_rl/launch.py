"""The command line of the tools that train with a script: TOOL [TOOL...] SCRIPT FLAGS..."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pkgutil import resolve_name

from .scripts import ToolError, script_named

LAUNCHERS = {  # each is a context manager that takes the script
    "onefile-rl-compile": "onefile_rl.compile:compiled",
    "onefile-rl-track": "onefile_rl.track:tracked",
    "onefile-rl-workers": "onefile_rl.workers:in_workers",
}


def split(command: Sequence[str]) -> tuple[list[str], str, list[str]]:
    """A command's tools, its script, and the script's flags."""
    words = list(command)
    tools = []
    while words and words[0] in LAUNCHERS:
        tools.append(words.pop(0))
    if not words or words[0].startswith("-"):
        raise ToolError("Give the script first, and then its flags.")
    return tools, words[0], words[1:]


def launch(command: Sequence[str]) -> None:
    tools, name, flags = split(command)
    script = script_named(name)
    sys.argv = [name, *flags]
    with ExitStack() as stack:
        for tool in dict.fromkeys(tools):
            stack.enter_context(resolve_name(LAUNCHERS[tool])(script))
        script.main()


def main_of(tool: str, manual: str | None) -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(manual)
        print("Tools can be chained: onefile-rl-compile onefile-rl-workers sac.py --num-envs 4")
        sys.exit(0)
    try:
        launch([tool, *sys.argv[1:]])
    except ToolError as error:
        sys.exit(f"error: {error}")
