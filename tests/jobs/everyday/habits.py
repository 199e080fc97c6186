"""What scripts and tools do to LD_PRELOAD and PYTHONPATH. Each habit ends in habit_programs/probe.py.

A script runs in a copy of habit_programs/, which is also its home, and `~` stands for that folder in its
output. $OWN and $OTHER are the user's own preloads.
"""

from typing import NamedTuple

SHELLS = ("bash", "dash", "zsh", "tcsh")
# What must become of each probe of the job:
HELD = "held"  # it has the library and the hook, and the job stays within its budget
NO_HOOK = "held without the hook"  # the same, for a Python that ignores PYTHONPATH
CAPPED = "capped"  # the library is lost, and the variables hold PyTorch
FREE = "free"  # it has nothing of shardguard's


class Habit(NamedTuple):
    script: str
    shows: str  # text in the control's output, which proves that the script does what its name says
    shell: str = "bash"
    probes: int = 1
    outcome: str = HELD
    needs: str = ""  # of habit_tools.TOOLS, and apptainer
    submitted_with: str = ""  # NAME=value words in the environment of sbatch
    task_prolog: str = ""  # what the site's TaskProlog prints
    differs: tuple = ()  # pairs: text in the control's output, and what the job has in its place
    told: str = ""  # a pattern for a `shardguard:` line that the job gets beside the usual ones


def sees(preload="(unset)", path="(unset)", mapped=""):
    """The start of the probe's line."""
    return f"probe: LD_PRELOAD={preload} PYTHONPATH={path} mapped={mapped}"


NOTHING = sees() + " "
OWN = sees("~/libown.so", mapped="libown")
BOTH = sees("~/libown.so", "/own", "libown")
USERS_VALUES = "LD_PRELOAD=$OWN PYTHONPATH=/own"


def in_each_shell(name, shows, sh, csh=None, **options):
    """`csh` is tcsh's spelling, where it has its own."""
    scripts = {shell: csh if csh and shell == "tcsh" else sh for shell in SHELLS}
    return {f"{name}, {shell}": Habit(script, shows, shell, **options) for shell, script in scripts.items()}


SHELL_HABITS = {
    **in_each_shell("nothing", NOTHING, "./probe.py"),
    **in_each_shell(
        "values from before sbatch",
        BOTH,
        'echo "$LD_PRELOAD $PYTHONPATH"; ./probe.py',
        submitted_with=USERS_VALUES,
    ),
    **in_each_shell(
        "empty values from before sbatch",
        sees("", ""),
        'echo "${LD_PRELOAD-unset} ${PYTHONPATH-unset}"; ./probe.py',
        'echo "$?LD_PRELOAD $?PYTHONPATH"; ./probe.py',
        submitted_with="LD_PRELOAD= PYTHONPATH=",
    ),
    **in_each_shell(
        "list the variables",
        "0\n0\n0\n",
        "for list in env set 'export -p'; do eval $list | grep -cE '^([a-z -]* )?(LD_PRELOAD|PYTHONPATH)'\n"
        "done; ./probe.py",
        "foreach list (env setenv printenv)\n$list | grep -cE '^(LD_PRELOAD|PYTHONPATH)'\nend\n./probe.py",
    ),
    **in_each_shell(
        "test whether they are set",
        "set: 0 0",
        'echo "set: $((0${LD_PRELOAD+1})) $((0${PYTHONPATH+1}))"; ./probe.py',
        'echo "set: $?LD_PRELOAD $?PYTHONPATH"; ./probe.py',
    ),
    **in_each_shell(
        "an unset variable is an error",
        "preload: failed\npath: failed",
        "set -u\n(: $LD_PRELOAD) 2>/dev/null || echo preload: failed\n"
        "(: $PYTHONPATH) 2>/dev/null || echo path: failed\n./probe.py",
        "(eval ': $LD_PRELOAD') >& /dev/null || echo preload: failed\n"
        "(eval ': $PYTHONPATH') >& /dev/null || echo path: failed\n./probe.py",
    ),
    **in_each_shell(
        "default PYTHONPATH",
        sees(path="src"),
        "mkdir src; echo 'import probe; print(probe.probe())' > src/train.py\n"
        "export PYTHONPATH=${PYTHONPATH:-src}; python3 -m train",
        "mkdir src; echo 'import probe; print(probe.probe())' > src/train.py\n"
        "if (! $?PYTHONPATH) setenv PYTHONPATH src\npython3 -m train",
    ),
    **in_each_shell(
        "default LD_PRELOAD",
        "found own",
        'export LD_PRELOAD="${LD_PRELOAD:-$OWN}"; $C/needs-preload && ./probe.py',
        "if (! $?LD_PRELOAD) setenv LD_PRELOAD $OWN\n$C/needs-preload && ./probe.py",
        needs="c",
    ),
    **in_each_shell(
        "append with care, beside a json.py",
        sees("~/libown.so", "/own", "libown"),
        "mkdir work; cd work; echo 'raise SystemExit(9)' > json.py\n"
        "export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}/own LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}$OWN\n"
        "../probe.py",
        "mkdir work; cd work; echo 'raise SystemExit(9)' > json.py\n"
        "setenv LD_PRELOAD `printenv LD_PRELOAD`$OWN\n"
        "if ($?PYTHONPATH) then\nsetenv PYTHONPATH ${PYTHONPATH}:/own\nelse\nsetenv PYTHONPATH /own\nendif\n"
        "../probe.py",
    ),
    **in_each_shell(
        "append to nothing",
        sees(":~/libown.so", ":/own", "libown"),
        "mkdir work; cd work; export PYTHONPATH=$PYTHONPATH:/own LD_PRELOAD=$LD_PRELOAD:$OWN; ../probe.py",
        'mkdir work; cd work; setenv PYTHONPATH "`printenv PYTHONPATH`:/own"\n'
        'setenv LD_PRELOAD "`printenv LD_PRELOAD`:$OWN"; ../probe.py',
    ),
    **in_each_shell(
        "prepend to nothing",
        sees("~/libown.so:", "/own:", "libown"),
        "mkdir work; cd work; export PYTHONPATH=/own:$PYTHONPATH LD_PRELOAD=$OWN:$LD_PRELOAD; ../probe.py",
        'mkdir work; cd work; setenv PYTHONPATH "/own:`printenv PYTHONPATH`"\n'
        'setenv LD_PRELOAD "${OWN}:`printenv LD_PRELOAD`"; ../probe.py',
    ),
    **in_each_shell(
        "prepend to values, with a space",
        sees("~/libother.so ~/libown.so", "/new:/own", "libother,libown first=other"),
        'LD_PRELOAD="$OTHER $LD_PRELOAD"; PYTHONPATH=/new:$PYTHONPATH; ./probe.py',
        'setenv LD_PRELOAD "$OTHER $LD_PRELOAD"; setenv PYTHONPATH /new:$PYTHONPATH; ./probe.py',
        submitted_with=USERS_VALUES,
    ),
    **in_each_shell(
        "replace, with tcmalloc",
        "PYTHONPATH=/own mapped=libtcmalloc",
        "export LD_PRELOAD=$TCMALLOC/libtcmalloc_minimal.so.4 PYTHONPATH=/own; ./probe.py",
        "setenv LD_PRELOAD $TCMALLOC/libtcmalloc_minimal.so.4; setenv PYTHONPATH /own; ./probe.py",
        needs="tcmalloc",
    ),
    **in_each_shell(
        "set for one command",
        BOTH,
        f"{USERS_VALUES} ./probe.py; ./probe.py",
        "(setenv LD_PRELOAD $OWN; setenv PYTHONPATH /own; ./probe.py); ./probe.py",
        probes=2,
    ),
    **in_each_shell(
        "assign without export",
        NOTHING,
        "LD_PRELOAD=$OWN; PYTHONPATH=/own; ./probe.py",
        "set LD_PRELOAD=$OWN PYTHONPATH=/own; ./probe.py",
    ),
    **in_each_shell(
        "unset",
        NOTHING,
        "unset LD_PRELOAD PYTHONPATH; ./probe.py",
        "unsetenv LD_PRELOAD PYTHONPATH; ./probe.py",
        submitted_with=USERS_VALUES,
    ),
    **in_each_shell(
        "empty",
        sees("", ""),
        "export LD_PRELOAD= PYTHONPATH=; ./probe.py",
        "setenv LD_PRELOAD; setenv PYTHONPATH; ./probe.py",
    ),
    **in_each_shell(
        "save and restore",
        BOTH,
        "old=$LD_PRELOAD; LD_PRELOAD=$OTHER; ./probe.py; LD_PRELOAD=$old; echo $old; ./probe.py",
        "set old=$LD_PRELOAD; setenv LD_PRELOAD $OTHER; ./probe.py\n"
        "setenv LD_PRELOAD $old; echo $old; ./probe.py",
        probes=2,
        submitted_with=USERS_VALUES,
    ),
    **in_each_shell(
        "a sitecustomize of the user's",
        "the user's sitecustomize",
        'mkdir site; echo "print(\\"the user\'s sitecustomize\\")" > site/sitecustomize.py\n'
        "export PYTHONPATH=$PWD/site; ./probe.py",
        "mkdir site; echo 'print(\"the user'\"'\"'s sitecustomize\")' > site/sitecustomize.py\n"
        "setenv PYTHONPATH $PWD/site; ./probe.py",
    ),
    **in_each_shell("env -i", BOTH, f"env -i ./probe.py; env -i {USERS_VALUES} ./probe.py", probes=2),
    **in_each_shell(
        "env -u", NOTHING, "env -u LD_PRELOAD -u PYTHONPATH ./probe.py", submitted_with=USERS_VALUES
    ),
    **in_each_shell(
        "a clean login shell",
        BOTH,
        f'echo "export {USERS_VALUES}" | tee .profile > .zprofile\n'
        "env -i HOME=$HOME $THIS_SHELL -l -c ./probe.py",
        'echo "setenv LD_PRELOAD $OWN; setenv PYTHONPATH /own" > .login\n'
        "echo ./probe.py | env -i HOME=$HOME $THIS_SHELL -l",
    ),
    **in_each_shell(
        "a script in a script, and exec",
        BOTH,
        "printf '#!%s\\necho $PYTHONPATH\\nexec ./probe.py\\n' $THIS_SHELL > inner; chmod +x inner\n"
        f"export {USERS_VALUES}; exec ./inner",
        "printf '#\\!%s\\necho $PYTHONPATH\\nexec ./probe.py\\n' $THIS_SHELL > inner; chmod +x inner\n"
        "setenv LD_PRELOAD $OWN; setenv PYTHONPATH /own; exec ./inner",
    ),
    **in_each_shell(
        "a pipe, a substitution and the background",
        OWN,
        'export LD_PRELOAD=$OWN; ./probe.py | cat; echo "$(./probe.py)"; ./probe.py & wait',
        'setenv LD_PRELOAD $OWN; ./probe.py | cat; echo "`./probe.py`"; (./probe.py & ; wait) | grep probe:',
        probes=3,
    ),
    **in_each_shell(
        "xargs and find -exec",
        OWN,
        "echo a | env LD_PRELOAD=$OWN xargs ./probe.py; env -i find probe.py -exec ./probe.py \\;",
        probes=2,
    ),
    **in_each_shell(
        "nohup, setsid, timeout, nice and stdbuf",
        "mapped=libown,libstdbuf",
        "env LD_PRELOAD=$OWN nohup setsid -w timeout 100 nice stdbuf -oL ./probe.py",
    ),
    **in_each_shell(
        "awk's system and getline",
        OWN,
        """env -i LD_PRELOAD=$OWN awk 'BEGIN { print ENVIRON["LD_PRELOAD"]; system("./probe.py");"""
        """ while ("./probe.py" | getline) print }'""",
        probes=2,
    ),
    **in_each_shell(
        "srun",
        BOTH,
        f"export {USERS_VALUES}; srun ./probe.py",
        "setenv LD_PRELOAD $OWN; setenv PYTHONPATH /own; srun ./probe.py",
    ),
}

MODULE = """mkdir modules; export MODULEPATH=$PWD/modules; . $LMOD/init/{shell}
echo 'prepend_path("PYTHONPATH", "/own"); setenv("LD_PRELOAD", os.getenv("OWN"))' > modules/own.lua
"""
CSH_MODULE = (
    MODULE.replace("export MODULEPATH=", "setenv MODULEPATH ")
    .replace("; . ", "\nsource ")
    .format(shell="tcsh")
)
LOAD_AND_PURGE = "module load own; ./probe.py\nmodule purge; printenv LD_PRELOAD PYTHONPATH; ./probe.py"
CONDA = """mkdir -p env/conda-meta env/etc/conda/{activate,deactivate}.d; touch env/conda-meta/history
echo '{"env_vars": {"PYTHONPATH": "/own"}}' > env/conda-meta/state
echo 'export OLD_PRELOAD=$LD_PRELOAD LD_PRELOAD=$OWN' > env/etc/conda/activate.d/own.sh
echo 'export LD_PRELOAD=$OLD_PRELOAD' > env/etc/conda/deactivate.d/own.sh
. $CONDA/etc/profile.d/conda.sh
"""
UV = f'echo "{USERS_VALUES}" | tr " " "\\n" > .env; export UV_OFFLINE=1 UV_PYTHON=/usr/bin/python3\n'
MPIEXEC = "python3 loopback_only.py $MPICH/bin/mpiexec -launcher fork -hosts 127.0.0.1 -n 2"
RANK = "/usr/bin/python3 mpi_rank.py $MPICH/lib/libmpi.so"
TORCH = "env LD_LIBRARY_PATH=gpus $TORCH/bin/python probe.py torch"
CH_RUN = "$CHARLIECLOUD/ch-run -b $PWD:/job -c /job"
TOOL_HABITS = {
    **{
        f"Lmod's load and purge, {shell}": Habit(
            (CSH_MODULE if shell == "tcsh" else MODULE.format(shell=shell.replace("dash", "sh")))
            + LOAD_AND_PURGE,
            BOTH,
            shell,
            probes=2,
            needs="lmod",
        )
        for shell in SHELLS
    },
    "conda's hooks save and restore": Habit(
        CONDA + "conda activate ./env; ./probe.py; conda deactivate; ./probe.py",
        BOTH,
        probes=2,
        needs="conda",
    ),
    "conda run": Habit(CONDA + "conda run -p ./env $CONDA/bin/python probe.py", BOTH, needs="conda"),
    "uv run": Habit(
        UV + "$UV/bin/uv -q venv; $UV/bin/uv run --env-file .env python probe.py", BOTH, needs="uv"
    ),
    "make's defaults": Habit(
        "printf 'export PYTHONPATH ?= /own\\nexport LD_PRELOAD += $(OWN)\\n' > Makefile\n"
        "printf 'all:\\n\\t./probe.py\\n\\t$(MAKE) inner\\ninner:\\n\\ttrue; ./probe.py\\n' >> Makefile\n"
        "make",
        BOTH,
        probes=2,
    ),
    "Ray's tasks": Habit(
        "python3 loopback_only.py $RAY/bin/python ray_tasks.py", "~/libown.so", probes=2, needs="ray"
    ),
    "mpiexec": Habit(f"{MPIEXEC} {RANK}", "one of 2 ranks", probes=2, needs="mpich"),
    "mpiexec with its own variables only": Habit(
        f"{MPIEXEC} -genvnone -genv LD_PRELOAD $OWN {RANK}", OWN, probes=2, needs="mpich"
    ),
    "Apptainer": Habit(
        f"{USERS_VALUES} apptainer exec $IMAGE ./probe.py", "PYTHONPATH=/own", needs="apptainer"
    ),
    "Apptainer with --cleanenv, then env -i": Habit(
        f'apptainer exec --cleanenv $IMAGE sh -c "./probe.py; env -i {USERS_VALUES} ./probe.py"',
        BOTH,
        probes=2,
        needs="apptainer",
    ),
    "Charliecloud with the installation in sight": Habit(
        f"{USERS_VALUES} {CH_RUN} $CHARLIECLOUD/image -- ./probe.py", BOTH, needs="charliecloud"
    ),
    "Charliecloud without it": Habit(
        f"{CH_RUN} --private-tmp $CHARLIECLOUD/image -- {TORCH}",
        NOTHING,
        outcome=CAPPED,
        needs="charliecloud torch",
    ),
    # With no library to carry it, the hook stays in sight, and so reaches the children.
    "sg": Habit(
        f'sg $(id -gn) -c "{TORCH}"',
        NOTHING,
        outcome=CAPPED,
        needs="torch",
        told="^sg is setuid",
        differs=(("PYTHONPATH=(unset)", "PYTHONPATH={hook}"), ("sys.path: ~ ", "sys.path: ~ {hook} ")),
    ),
    "a 32-bit program": Habit("$I386/hello32; sh -c $I386/hello32; ./probe.py", "32 bits\n32", needs="i386"),
    "python -I": Habit("PYTHONPATH=/own python3 -I probe.py", "PYTHONPATH=/own", outcome=NO_HOOK),
}

EXEC_CALLS = "execv execvp execl execlp execve execvpe execle fexecve execveat"
SPAWN_CALLS = "posix_spawn posix_spawnp vfork system popen"
LAUNCHED = sees("./libown.so", "/own", "libown")


def c_launcher(ways, program="$C/launch", shows=LAUNCHED):
    return Habit(f"{program} {ways}", shows, probes=len(ways.split()), needs="c")


LAUNCHERS = {
    "Python": Habit("python3 launch.py", "python: None None", probes=10),
    "Perl": Habit("perl launch.pl", "perl: undef undef", probes=3),
    "Node": Habit("node launch.js", "node: undefined undefined", probes=3),
    "Java": Habit(
        "java -Xshare:auto -XX:-UsePerfData -cp $JAVA Launch", "java: null null", probes=2, needs="java"
    ),
    "Go": Habit(
        f"{USERS_VALUES} $GO/launch ./probe.py",
        BOTH,
        needs="go",
        differs=(
            (
                "go: LD_PRELOAD=~/libown.so PYTHONPATH=",
                "go: LD_PRELOAD={library}:~/libown.so PYTHONPATH={hook}:",
            ),
        ),
    ),
    "C's exec calls": c_launcher(f"{EXEC_CALLS} null-environment signal-handler"),
    "C's other calls": c_launcher(SPAWN_CALLS),
    "C on a small stack": c_launcher("small-stack-spawn small-stack-vfork", shows="/own:/own mapped=libown"),
}

GDB = "gdb -q -nx -batch -iex 'set debuginfod enabled off'"
PRELOAD_MANAGERS = {
    "gdb": Habit(
        f"{GDB} -ex 'show environment LD_PRELOAD' -ex \"set environment LD_PRELOAD $OWN\" -ex run"
        " --args /usr/bin/python3 probe.py | sed 's/process [0-9]*//'",
        OWN,
    ),
    # The simulated GPU changes code in libc, which valgrind has to be told.
    "valgrind": Habit(
        "LD_PRELOAD=$OWN valgrind -q --tool=none --smc-check=all /usr/bin/python3 probe.py", "vgpreload_core"
    ),
    "valgrind's children": c_launcher("execve vfork system", "valgrind -q --error-exitcode=9 $C/launch"),
    **{
        f"a program with -fsanitize={name}": c_launcher(f"execv {SPAWN_CALLS}", f"$C/launch-{name}")
        for name in ("address", "leak", "thread", "undefined")
    },
    "AddressSanitizer as a preload": Habit(
        "ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD=$(cc -print-file-name=libasan.so) ./probe.py",
        "mapped=libasan",
    ),
    "fakeroot": Habit(
        "LD_PRELOAD=$OWN fakeroot sh -c 'id -u; ./probe.py'", "0\nprobe: LD_PRELOAD=libfakeroot"
    ),
    "a Python wrapper that executes itself": Habit("python3 again.py", "suited at start 2"),
    "a shell wrapper that executes itself": Habit(
        'echo start; [ "$LD_PRELOAD" = $OWN ] || [ $# = 5 ] || LD_PRELOAD=$OWN exec $0 "$@" x; ./probe.py',
        "start\nstart\n" + OWN,
    ),
}

OFF = "srun --shardguard=off ./probe.py"
SLURM = "PATH=$PATH SLURM_CONF=$SLURM_CONF"
CPU_JOB = "sbatch -Q --wait -o cpu.out --wrap ./probe.py >/dev/null; cat cpu.out"
SLURM_HABITS = {
    "a TaskProlog exports both": Habit(
        "./probe.py; srun ./probe.py",
        sees("./libown.so", "/site", "libown"),
        probes=2,
        task_prolog="export LD_PRELOAD=./libown.so\nexport PYTHONPATH=/site",
    ),
    "a TaskProlog unsets both": Habit(
        "./probe.py; srun ./probe.py",
        NOTHING,
        probes=2,
        submitted_with=USERS_VALUES,
        task_prolog="unset LD_PRELOAD\nunset PYTHONPATH",
    ),
    "srun --export=NONE": Habit("srun --export=NONE ./probe.py", NOTHING),
    "env -i srun": Habit(f"env -i {SLURM} SLURM_JOB_ID=$SLURM_JOB_ID srun $OPT_OUT ./probe.py", NOTHING),
    "a step opts out": Habit(OFF, NOTHING, outcome=FREE),
    "a step opts out, after an export": Habit(f"export {USERS_VALUES}; {OFF}", BOTH, outcome=FREE),
    "a step opts out, under env -i": Habit(
        f"env -i {SLURM} SLURM_JOB_ID=$SLURM_JOB_ID {OFF}", NOTHING, outcome=FREE
    ),
    "a CPU job is submitted": Habit(f"export PYTHONPATH=/own; {CPU_JOB}", sees(path="/own"), outcome=FREE),
    "a CPU job is submitted under env -i": Habit(f"env -i {SLURM} {CPU_JOB}", NOTHING, outcome=FREE),
}

HABITS = {**SHELL_HABITS, **TOOL_HABITS, **LAUNCHERS, **PRELOAD_MANAGERS, **SLURM_HABITS}
