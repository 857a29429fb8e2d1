"""The script that a side's interpreter is started with. Even a Python too old for the rest must parse it."""

import sys

# Python put this folder first on the path, where our types.py would hide the standard library's.
if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:
    del sys.path[0]

import importlib.util
import json
import os


def load_package() -> None:
    # By file path: our package's folder on sys.path would bring all of our site-packages with it.
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("bisect_hooks", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["bisect_hooks"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["bisect_hooks"])


def main() -> None:
    # Keep the pipes to ourselves: whatever else reads stdin finds it empty, and all prints go to the log.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(b"\n")  # ends any line that a wrapper script left open

    problem = None
    if sys.version_info < (3, 10):  # noqa: UP036
        problem = "is older than Python 3.10. Name a newer one with python=PATH."
    elif importlib.util.find_spec("numpy") is None:
        problem = "has no numpy. Run `pip install numpy` there."
    if problem:
        replies.write(
            json.dumps({"bisect": "refusal", "value": sys.executable + " " + problem}).encode() + b"\n"
        )
        replies.flush()
        return

    load_package()
    from bisect_hooks.core.stamps import FileTracker

    tracker = FileTracker(ignored=sys.argv[1:])
    del sys.argv[1:]  # some libraries parse them

    from bisect_hooks.core.worker import Worker

    Worker(calls, replies, tracker).serve()


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # a process that the engine spawned, such as a rank
    load_package()
