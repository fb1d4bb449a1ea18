"""Runs `commcheck status` and `commcheck report` in this process, on a test's own folders."""

import contextlib
import importlib
import io
import json
import os


def command(name, *words):
    """The exit status and the output."""
    main = importlib.import_module(f"commcheck._cli.{name}").main
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([str(word) for word in words])
    return status, output.getvalue()


def as_json(name, *words):
    status, text = command(name, *words, "--json")
    content = json.loads(text)
    assert (content["format"], content["version"]) == ("commcheck-job", 1)
    return status, content


def root_cause(content):
    return next(((each["kind"], each["ranks"]) for each in content["findings"]), None)


def files_in(folder):
    return sorted(name for _, _, names in os.walk(folder) for name in names)
