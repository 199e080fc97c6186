"""Writes the C bindings and the bundle of modules. A script, run by the Python that will be embedded.

    generate.py OUT PACKAGE_FOLDER CFFI_FOLDER

The bundle saves a launch from finding and checking two dozen files, and keeps the policy whole while
an installation is being replaced. A policy process unpacks only the modules that it imports.
"""

import __future__

import ast
import importlib
import marshal
import sys
import types
from pathlib import Path

# The modules of launch/ that are imported one after another. Each brings along all that it imports itself.
ENTRIES = ("process", "beginning", "query", "server", "ending", "measuring", "telling", "growth")
# spank/embed.c runs this, with `bundle` and `packages` set. Going through importlib for each module is slow.
LOADER = """
import gc, marshal, sys
gc.disable()  # a policy process is too short-lived to gain from it

def run(name, module):
    folder, start, end = PLACES[name]
    module.__package__ = name if folder else name.rpartition(".")[0]
    if folder:  # for the modules that few launches need
        module.__path__ = [f"{packages}/{folder}"]
    exec(marshal.loads(bundle[start : end or None]), vars(module))

def load(names):
    for name in names:
        if name not in sys.modules:
            run(name, sys.modules.setdefault(name, type(sys)(name)))

class Entries:
    def find_spec(name, path, target=None):
        return type(sys.__spec__)(name, Entries) if name in NEEDS else None

    def create_module(spec):
        load(NEEDS[spec.name][:-1])

    def exec_module(module):
        run(module.__name__, module)

sys.meta_path.insert(0, Entries)
load(["shardguard", *NEEDS["shardguard.launch.process"]])
"""

DECLARATIONS = """
enum { ESLURM_INVALID_JOB_ID, JOB_RUNNING, JOB_SUSPENDED, ... };
#define JOB_STATE_BASE ...
#define NO_VAL ...
#define SHOW_ALL ...
#define ASSOC_MGR_INFO_FLAG_ASSOC ...
#define ASSOC_MGR_INFO_FLAG_QOS ...
#define QOS_FLAG_OVER_PART_QOS ...
typedef int... time_t;
typedef struct {
    uint32_t user_id, job_state, num_nodes, array_job_id, array_task_id, het_job_id, het_job_offset, assoc_id;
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
typedef struct { uint16_t accounting_storage_enforce; ...; } slurm_conf_t;
typedef struct { char *name, *qos_char; ...; } partition_info_t;
typedef struct { uint32_t record_count; partition_info_t *partition_array; ...; } partition_info_msg_t;
typedef struct { struct xlist *acct_list, *qos_list; uint32_t flags; ...; } assoc_mgr_info_request_msg_t;
typedef struct {
    struct xlist *assoc_list, *qos_list; uint32_t tres_cnt; char **tres_names; ...;
} assoc_mgr_info_msg_t;
typedef struct {
    uint32_t id; uint64_t *grp_tres_ctld, *max_tres_ctld, *max_tres_pn_ctld; ...;
} slurmdb_assoc_rec_t;
typedef struct {
    char *name; uint32_t flags; double limit_factor;
    uint64_t *grp_tres_ctld, *max_tres_pa_ctld, *max_tres_pj_ctld, *max_tres_pn_ctld, *max_tres_pu_ctld;
    ...;
} slurmdb_qos_rec_t;

struct xlist *slurm_list_create(void (*)(void *));
void slurm_list_append(struct xlist *, void *);
void *slurm_list_pop(struct xlist *);
int slurm_load_ctl_conf(time_t, slurm_conf_t **);
int slurm_load_partitions(time_t, partition_info_msg_t **, uint16_t);
int slurm_load_assoc_mgr_info(assoc_mgr_info_request_msg_t *, assoc_mgr_info_msg_t **);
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


def write_bundle(out: Path, package: Path) -> None:
    """The loader, and then each module's code. Their places count from the end."""
    # The package's own __init__ is for programs that import it in a job.
    top = sys.modules["shardguard"] = types.ModuleType("shardguard")
    top.__path__ = [str(package)]
    needs, codes = {}, {"shardguard": ("shardguard", compile("", "shardguard", "exec"))}
    for entry in (f"shardguard.launch.{name}" for name in ENTRIES):
        importlib.import_module(entry)
        # A module moves to the end of sys.modules when it has run, so these are in an order that works.
        needs[entry] = [name for name in sys.modules if name.startswith("shardguard.")]
        for name in needs[entry]:
            path = Path(str(sys.modules.pop(name).__file__))
            vars(top).pop(name.partition(".")[2], None)
            file = path.relative_to(package.parent)
            if name not in codes:
                codes[name] = str(file.parent) if file.stem == "__init__" else "", _compile(path, str(file))
    data, places = b"", {}
    for name, (folder, code) in codes.items():
        end, data = -len(data), marshal.dumps(code) + data
        places[name] = folder, -len(data), end
    loader = compile(f"NEEDS, PLACES = {needs!r}, {places!r}{LOADER}", "bundle", "exec", dont_inherit=True)
    (out / "bundle.bin").write_bytes(marshal.dumps(loader) + data)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[3])
    write_bundle(Path(sys.argv[1]), Path(sys.argv[2]))
    write_bindings(Path(sys.argv[1]))
