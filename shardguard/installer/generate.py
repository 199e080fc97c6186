"""Writes the C bindings and the bundle of modules. A script, run by the Python that will be embedded.

    generate.py OUT PACKAGE_FOLDER CFFI_FOLDER

The bundle saves a launch from finding and checking two dozen files, and keeps the policy whole while
an installation is being replaced. Its second part loads while root's child waits for the controller.
"""

import __future__

import ast
import importlib
import marshal
import sys
import types
from pathlib import Path
from typing import Any

# Root's part of the bundle, and the part that a policy process loads once it is the job's user.
PARTS = {"root": ["launch.process"], "user": ["launch.measuring", "launch.growth", "launch.server"]}

DECLARATIONS = """
enum { ESLURM_INVALID_JOB_ID, JOB_RUNNING, JOB_SUSPENDED, ... };
#define JOB_STATE_BASE ...
#define NO_VAL ...
#define SHOW_ALL ...
typedef int... time_t;
typedef struct {
    uint32_t user_id, job_state, num_nodes, array_job_id, array_task_id, het_job_id, het_job_offset;
    uint16_t restart_cnt, batch_flag, requeue;
    time_t start_time, resize_time, preempt_time;
    uint32_t gres_detail_cnt;
    char **gres_detail_str;
    char *account, *qos, *partition, *name, *nodes, *comment, *tres_per_node;
    ...;
} job_info_t;
typedef struct { uint32_t record_count; job_info_t *job_array; ...; } job_info_msg_t;
typedef struct { char *job_id_str, *admin_comment, *comment, *tres_per_node; ...; } job_desc_msg_t;
typedef struct { uint32_t job_array_count; uint32_t *error_code; ...; } job_array_resp_msg_t;
typedef struct { char *gres; ...; } node_info_t;
typedef struct { uint32_t record_count; node_info_t *node_array; ...; } node_info_msg_t;

int slurm_load_node(time_t, node_info_msg_t **, uint16_t);
int load_plugins(void);
int load_job(job_info_msg_t **, uint32_t);
int load_job_by_sluid(job_info_msg_t **, uint64_t);
int notify_job(uint32_t, char *);
uint32_t id_of(const job_info_t *);
uint64_t sluid_of(const job_info_t *);
int slurm_kill_job2(const char *, uint16_t, uint16_t, const char *);
int slurm_requeue2(char *, uint32_t, job_array_resp_msg_t **);
void slurm_init_job_desc_msg(job_desc_msg_t *);
int slurm_update_job2(job_desc_msg_t *, job_array_resp_msg_t **);
char *slurm_strerror(int);
"""


def write_bindings(out: Path) -> None:
    import cffi
    from cffi import recompiler

    ffi = cffi.FFI()
    ffi.cdef(DECLARATIONS)
    # FFI.emit_c_code would import setuptools, on some releases of cffi.
    source = str(out / "bindings.c")
    recompiler.make_c_source(ffi, "_shardguard_slurm", '#include "bindings.h"', source)


def _compile(path: Path, name: str) -> types.CodeType:
    """Without the import of `__future__`, which would be the only one from the standard library's files."""
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if getattr(node, "module", None) != "__future__"]
    flags = __future__.annotations.compiler_flag
    code: types.CodeType = compile(tree, name, "exec", flags, dont_inherit=True, optimize=2)
    return code


def _bundled(module: types.ModuleType, package: Path) -> tuple[str, str, object, types.CodeType]:
    path = Path(str(module.__file__))
    file = path.relative_to(package.parent)
    folder = str(file.parent) if hasattr(module, "__path__") else None
    return module.__name__, str(module.__package__), folder, _compile(path, str(file))


def write_bundle(out: Path, package: Path) -> None:
    # The package's own __init__ is for programs that import it in a job.
    top = sys.modules["shardguard"] = types.ModuleType("shardguard")
    top.__path__ = [str(package)]
    # A policy process is too short-lived to gain from collecting garbage.
    bundle: list[Any] = [("shardguard",) * 3 + (compile("import gc; gc.disable()", "shardguard", "exec"),)]
    for part, entries in PARTS.items():
        earlier = set(sys.modules)
        for entry in entries:
            importlib.import_module(f"shardguard.{entry}")
        # A module moves to the end of sys.modules when it has run, so these are in an order that works.
        names = [name for name in sys.modules if name.startswith("shardguard.") and name not in earlier]
        data = marshal.dumps([*bundle, *(_bundled(sys.modules[name], package) for name in names)])
        (out / f"{part}.bin").write_bytes(data)
        bundle = []


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[3])
    write_bundle(Path(sys.argv[1]), Path(sys.argv[2]))
    write_bindings(Path(sys.argv[1]))
