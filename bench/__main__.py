"""Every figure of docs/performance.md: python -m bench [PART...]"""

import compileall
import importlib
import resource
import sys
import time
import traceback

from bench.common import HERE, TARGETS, print_table

sys.path.append(str(HERE.parent / "tests"))

from support.system import Process

PARTS = (
    "loops",
    "postgres",
    "gateways",
    "transactions",
    "team",
    "scale",
    "stores",
    "console",
    "quotas",
    "replay",
    "conversations",
    "neighbours",
    "search",
)


def run(part, url):
    """False if it failed, which does not stop the other parts."""
    print(f"\n## {part}", flush=True)
    began = time.monotonic()
    try:
        importlib.import_module(f"bench.{part}").run(url)
    except Exception:
        traceback.print_exc()
        return False
    print(f"\nThat took {time.monotonic() - began:.0f} s.", flush=True)
    return True


def main(parts):
    if unknown := set(parts).difference(PARTS):
        sys.exit(f"There is no part {', '.join(unknown)}. The parts are: {', '.join(PARTS)}.")
    compileall.compile_dir(HERE.parent / "src", quiet=1)  # as an installer does for each peer
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    with Process(sys.executable, "-P", HERE / "provider.py") as provider:
        failed = [part for part in parts if not run(part, provider.url)]
    if TARGETS:
        print_table(["Side by side", "Measured", "Target", ""], TARGETS)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


main(sys.argv[1:] or PARTS)
