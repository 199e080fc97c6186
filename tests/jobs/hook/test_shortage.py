"""An error that explains itself, on each Python.

tests/jobs/frameworks/test_errors.py has the real frameworks.
"""

import pytest

PROGRAM = """
import pickle, sys, traceback
import jaxlib.xla_client
(shortage,) = [module for name, module in sys.modules.items() if name.endswith("hook.shortage")]
class Full(RuntimeError):
    pass
shortage.explain_errors(Full, lambda text: (0, shortage.size_after("wanted ", text) or 1 // 0))
"""
LINE = (
    "shardguard: this process's cap on GPU 0 is 3.5 GiB (1 of 4 shards); it needed at least 5 GiB; "
    "ask for 2 shards of this GPU"
)


@pytest.mark.parametrize("copy", ["", "pickle.loads(pickle.dumps"], ids=["raised", "from a worker"])
def test_a_traceback_shows_the_line_once(job, copy):
    error = f"{copy}(Full('wanted 5 GiB')){')' * bool(copy)}"
    shown = job.run(
        f"{PROGRAM}\nerror = {error}\nprint(*traceback.format_exception_only(Full, error), sep='')"
    )
    assert shown == f"Full: wanted 5 GiB\n{LINE}"


def test_errors_that_nobody_has_seen_cost_one_line_at_the_exit(job):
    job.run(f"{PROGRAM}\nfor gib in range(99, 4, -1): Full('wanted %d GiB' % gib)", stderr=LINE + "\n")


@pytest.mark.parametrize("text", ["wanted 1 GiB", "a text that makes the reader raise"])
def test_an_error_that_is_not_the_caps_doing_stays_as_it_was(job, text):
    program = f"error = Full({text!r}); print(error, hasattr(error, '__notes__'))"
    assert job.run(f"{PROGRAM}\n{program}") == f"{text} False"
