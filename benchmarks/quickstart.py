"""How long the quickstart takes, and how much of that is spent outside the model.

The model has its sampling passes and its updates, less the tokenising and image preprocessing within them.
All the rest is outside: imports, the simulator, prompts, files, checkpoints and the report.
"""

import argparse
import json
import tempfile
import time
from collections import Counter

STARTED = time.monotonic()


def timed(owner, name, kind, seconds, running):
    """Count a method's time, without that of the timed methods that it calls."""
    method = getattr(owner, name)

    def timing(*arguments, **keywords):
        running.append(kind)
        started = time.monotonic()
        try:
            return method(*arguments, **keywords)
        finally:
            took = time.monotonic() - started
            seconds[running.pop()] += took
            seconds[running[-1]] -= took

    setattr(owner, name, timing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="the smoke recipe")
    options = parser.parse_args()

    from tapwise.learner.learner import Learner
    from tapwise.models.encoder import Encoder
    from tapwise.models.images import ImageReader
    from tapwise.models.shared import SharedPath
    from tapwise.training import train

    seconds, running = Counter(), ["other"]
    timed(SharedPath, "sample", "sampling", seconds, running)
    timed(Learner, "update", "updates", seconds, running)
    timed(Encoder, "encode", "preprocessing", seconds, running)
    timed(ImageReader, "tensors", "preprocessing", seconds, running)
    with tempfile.TemporaryDirectory() as out:
        stages = train("smoke" if options.quick else "quickstart", out, {"seed": options.seed})["stages"]
    total = time.monotonic() - STARTED
    seconds["other"] += total
    for kind, took in seconds.most_common():
        print(f"{kind:<14}{took:>7.1f} s{took / total:>7.1%}")
    outside = (seconds["other"] + seconds["preprocessing"]) / total
    print(json.dumps({"seconds": total, "outside_model": outside} | {s["name"]: s["success"] for s in stages}))


if __name__ == "__main__":
    main()
