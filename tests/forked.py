"""Runs `tapwise` commands in processes forked from one that has imported torch, which takes seconds each time."""

import json
import os
import pkgutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def commands(folder):
    """Yields a function that runs a command, checks its exit status and returns what it said on stderr.

    With `strike`, a (glob pattern, "module:Class.method", signal), the command gets that signal as it first calls
    the method while the pattern matches in `out`. So the moment does not depend on the machine's speed.
    """
    log = folder / "stderr"
    with subprocess.Popen([sys.executable, __file__, log], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:

        def run(*arguments, out, status=0, strike=None):
            parent.stdin.write(json.dumps([arguments, str(out), strike]).encode() + b"\n")
            parent.stdin.flush()
            ended, said = int(parent.stdout.readline()), log.read_text()
            assert ended == status and "Traceback" not in said, (ended, strike, said)
            return said

        yield run


def arm(out, pattern, target, number):
    place, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(place)
    original = getattr(owner, name)

    def striking(*arguments, **keywords):
        if any(out.glob(pattern)):
            setattr(owner, name, original)
            os.kill(os.getpid(), number)
        return original(*arguments, **keywords)

    setattr(owner, name, striking)


def serve(log):
    import gc

    from transformers import AutoModelForImageTextToText, Qwen3VLForConditionalGeneration  # noqa: F401

    import tapwise.cli
    import tapwise.training.loop
    import tapwise.training.report

    gc.freeze()  # or each child would walk, and so copy, all that was imported
    for line in sys.stdin:
        arguments, out, strike = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        if strike:
            arm(Path(out), *strike)
        sys.argv = ["tapwise", *arguments, "--out", out]
        return tapwise.cli.main()


if __name__ == "__main__":
    serve(sys.argv[1])
