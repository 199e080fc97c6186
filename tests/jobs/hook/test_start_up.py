"""The hook does no harm to a Python that starts under it."""

import ast
import shutil

import pytest

from tests.jobs.hook.conftest import PACKAGE

SITE = PACKAGE / "hook/site"
CAPPED = "{'memory_fraction': 0.21875}"
CLIENT = "from jaxlib import xla_client\nprint(xla_client.make_c_api_client('cuda'))\n"
INSTALL = f"import sys; sys.path.append({str(PACKAGE.parent)!r})\nimport shardguard.hook as h; h.install()\n"


def test_the_folder_on_the_path_shadows_only_sitecustomize():
    assert {path.name for path in SITE.iterdir()} - {"__pycache__"} == {"sitecustomize.py"}


def test_it_is_silent_and_imports_nothing_until_a_framework_is(job_on_any_python):
    job = job_on_any_python
    program = "import sys; print(sorted(k for k, v in sys.modules.items() if v and k != 'sitecustomize'))"
    assert job.run(program, job.env()) == job.run(program, {})


def test_it_caps_from_python_3_6_on_and_is_silent_before(job_on_any_python):
    program = CLIENT + "import sys; print(sys.version_info >= (3, 6))"
    assert job_on_any_python.run(program).split("\n") in ([CAPPED, "True"], ["None", "False"])


def test_the_sitecustomize_that_it_shadows_runs_once_and_keeps_its_name(job_on_any_python):
    job_on_any_python.write({"sitecustomize.py": "print('theirs'); mark = 7"})
    assert job_on_any_python.run("import sitecustomize; print(sitecustomize.mark)") == "theirs\n7"


@pytest.mark.parametrize("theirs", ["1 / 0", "import not_there", "def"])
def test_a_broken_sitecustomize_is_reported_as_before_and_the_cap_holds(job, theirs):
    job.write({"sitecustomize.py": theirs})
    job.run("", {"PYTHONPATH": str(job.folder)}, stderr=None)
    assert "Error in sitecustomize" in job.stderr
    assert job.run(CLIENT, stderr=job.stderr) == CAPPED


def test_two_installations_on_the_path_cap_once_and_chain(job):
    shutil.copytree(PACKAGE, job.folder / "other/shardguard")
    job.write({"sitecustomize.py": "print('theirs')"})
    env = job.env(PYTHONPATH=f"{job.folder}/other/shardguard/hook/site:{job.folder}")
    program = CLIENT + "print(hasattr(xla_client.make_c_api_client.__wrapped__, '__wrapped__'))"
    assert job.run(program, env) == f"theirs\n{CAPPED}\nFalse"


def test_a_jobs_own_shardguard_is_neither_used_nor_hidden(job):
    job.write({"shardguard/__init__.py": "version = 'theirs'"})
    program = CLIENT + "import sys; print('shardguard' in sys.modules)\n"
    assert job.run(program + "import shardguard; print(shardguard.version)") == f"{CAPPED}\nFalse\ntheirs"


def test_a_patched_module_keeps_its_own_loader_and_no_other_framework_is_imported(job):
    program = """
import sys
from jaxlib import xla_client as module
print(type(module.__loader__).__name__, module.__spec__.loader is module.__loader__)
print([name for name in ("torch", "jax", "tensorflow", "cupy", "ctypes") if name in sys.modules])
"""
    assert job.run(program) == "SourceFileLoader True\n[]"


def test_a_missing_framework_is_missing_as_before(job):
    program = "try:\n    import torch.cuda\nexcept ImportError as error:\n    print(error)"
    assert job.run(program) == "No module named 'torch'"


def test_it_works_beside_another_import_hook_that_asks_the_other_finders(job):
    program = """
import importlib.util, sys, jaxlib
class Theirs:
    busy = False
    def find_spec(self, name, path, target=None):
        if not self.busy:
            self.busy = True
            try:
                return importlib.util.find_spec(name)
            finally:
                self.busy = False
sys.meta_path.insert(1, Theirs())
"""
    assert job.run(program + CLIENT) == CAPPED


def test_without_a_plan_it_does_nothing(job):
    assert job.run(CLIENT, {"PYTHONPATH": f"{SITE}:{job.folder}"}) == "None"


def test_a_framework_that_has_changed_gives_one_line_and_still_imports(job):
    job.write({"jaxlib/xla_client.py": "works = True"})
    program = "import importlib; from jaxlib import xla_client; print(importlib.reload(xla_client).works)"
    assert job.run(program, stderr=None) == "True"
    (line,) = job.stderr.splitlines()
    assert line.startswith("shardguard: JAX is not capped: AttributeError")


def test_a_container_that_has_only_the_site_folder_gives_one_line(job):
    shutil.copytree(SITE, job.folder / "partial/hook/site")
    env = job.env(package=job.folder / "partial", PYTHONPATH=str(job.folder))
    assert job.run(CLIENT, env, stderr=None) == "None"
    (line,) = job.stderr.splitlines()
    assert line.startswith("shardguard: this process is not capped: ")


@pytest.mark.parametrize("layers", ["env", "env,python"], ids=["alone", "beside the start-up hook"])
@pytest.mark.parametrize("program", [INSTALL + CLIENT, "import jaxlib.xla_client\n" + INSTALL * 2 + CLIENT])
@pytest.mark.parametrize("job", ["this"], indirect=True)
def test_install_patches_a_framework_once_before_or_after_its_import(job, layers, program):
    program += "print(hasattr(xla_client.make_c_api_client.__wrapped__, '__wrapped__'))"
    assert job.run(program, job.env(layers, PYTHONPATH=str(job.folder))) == f"{CAPPED}\nFalse"


@pytest.mark.parametrize(
    ("before", "exports"),
    [
        (None, ""),
        (None, "PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}/x"),
        (None, "PYTHONPATH=/x${PYTHONPATH:+:$PYTHONPATH}"),
        ("/mine", ""),
        ("/mine", "PYTHONPATH=$PYTHONPATH:/x"),
        ("/mine:", "PYTHONPATH=/x:$PYTHONPATH"),
    ],
)
def test_the_search_path_is_what_it_would_have_been_plus_our_folder(job_on_any_python, before, exports):
    job, users = job_on_any_python, {} if before is None else {"PYTHONPATH": before}
    hooked, plain = (
        ast.literal_eval(job.run("import sys; print(sys.path)", env, exports))
        for env in (job.env(**users), users)
    )
    hooked.remove(str(SITE))
    assert hooked == plain


def test_an_empty_pythonpath_does_not_become_the_working_directory(job):
    """Python 2.7, on which the hook does nothing, takes it for that."""
    assert job.run("import os, sys; print(os.getcwd() in sys.path)", job.env(PYTHONPATH="")) == "False"


@pytest.mark.parametrize("first", ["import jaxlib", "import importlib.util as u; u.find_spec('jaxlib')"])
def test_the_cap_holds_after_the_program_restores_sys_meta_path(job, first):
    assert (
        job.run(f"import sys\nsaved = sys.meta_path[:]\n{first}\nsys.meta_path[:] = saved\n{CLIENT}")
        == CAPPED
    )


def test_the_cap_holds_while_the_environment_is_cleared(job):
    assert job.run("import os, jaxlib\nos.environ.clear()\n" + CLIENT) == CAPPED


def test_the_hook_imports_nothing_under_the_global_import_lock(job):
    """On Python 3.13 that deadlocks against a thread that is importing the same module."""
    program = """
import _imp, builtins
plain, under_lock = builtins.__import__, []
def spy(name, *args, **kwargs):
    under_lock.extend([name] * _imp.lock_held())
    return plain(name, *args, **kwargs)
builtins.__import__ = spy
"""
    assert job.run(program + CLIENT + "print(under_lock)") == f"{CAPPED}\n[]"


def test_a_thread_can_import_a_framework_while_another_imports_logging(job):
    program = """
import faulthandler, sys, threading
import typing  # on 3.14, dataclasses fails while another thread is importing this
faulthandler.dump_traceback_later(60, exit=True)
sys.setswitchinterval(1e-5)
thread = threading.Thread(target=__import__, args=["jaxlib.xla_client"])
thread.start()
import logging
thread.join()
"""
    assert {job.run(program + CLIENT) for _ in range(5)} == {CAPPED}


def test_the_hooks_loader_can_be_copied(job):
    program = """
import copy, importlib.util
spec = importlib.util.find_spec("jaxlib.xla_client")
print(copy.copy(spec.loader).get_filename() == spec.origin)
"""
    assert job.run(program) == "True"


def test_jaxs_policy_flag_is_told_where_it_overrides_the_cap(job):
    job.run(CLIENT, exports="XLA_FLAGS=--xla_gpu_memory_fraction_policy=0.9", stderr=None)
    assert job.stderr.startswith("shardguard: JAX is not capped: --xla_gpu_memory_fraction_policy")
