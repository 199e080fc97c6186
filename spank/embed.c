/*
 * policy.so: an isolated interpreter, and the policy's modules, compiled in. It is the only file linked to
 * libpython. Nothing of the job or of the environment has a say in what it loads.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fcntl.h>
#include <marshal.h>
#include <sys/prctl.h>

#include "policy.h"

/* write_bundle in shardguard/installer/generate.py makes it. */
__asm__(".section .rodata\n"
	"bundle: .incbin \"bundle.bin\"\n"
	"bundle_end: .previous\n");
extern __attribute__((visibility("hidden"))) char bundle[], bundle_end[];

static PyObject *process; /* shardguard/launch/process.py */
static char packages[PATH_MAX + 8];
static char failure[1024];

static const char *python_failure(void)
{
	PyObject *type, *value, *traceback;

	PyErr_Fetch(&type, &value, &traceback);
	PyErr_NormalizeException(&type, &value, &traceback);
	PyObject *text = value ? PyObject_Str(value) : NULL;
	PyObject *bytes = text ? PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace") : NULL;
	snprintf(failure, sizeof failure, "the policy raised %s: %s", type ? ((PyTypeObject *)type)->tp_name : "?",
		 bytes ? PyBytes_AS_STRING(bytes) : "?");
	return failure;
}

static PyStatus start_interpreter(void)
{
	PyPreConfig early;
	PyConfig config;

	PyPreConfig_InitIsolatedConfig(&early);
	early.utf8_mode = 1;
	PyStatus status = Py_PreInitialize(&early);
	if (PyStatus_Exception(status))
		return status;

	wchar_t *search_path[] = { Py_DecodeLocale(packages, NULL), L"" PYTHON_STDLIB, L"" PYTHON_DYNLOAD };
	PyConfig_InitIsolatedConfig(&config);
	config.site_import = 0;
	config.write_bytecode = 0;
	/* With these given, Python does not search PATH and the disk for itself. It copies them. */
	config.program_name = config.executable = config.base_executable = L"" PYTHON;
	config.home = L"" PYTHON_HOME;
	config.module_search_paths = (PyWideStringList){ 3, search_path };
	config.module_search_paths_set = 1;
	return search_path[0] ? Py_InitializeFromConfig(&config) : PyStatus_NoMemory();
}

static PyObject *run_bundle(void)
{
	PyObject *loader = PyMarshal_ReadObjectFromString(bundle, bundle_end - bundle);
	PyObject *globals = Py_BuildValue("{sNsssO}", "bundle", PyMemoryView_FromMemory(bundle, bundle_end - bundle, PyBUF_READ),
					  "packages", packages, "__builtins__", PyEval_GetBuiltins());

	return loader && globals && PyEval_EvalCode(loader, globals, globals) ?
		       PyImport_AddModule("shardguard.launch.process") : NULL;
}

static const char *prepare(const char *library_dir)
{
	if (process)
		return NULL;
	snprintf(packages, sizeof packages, "%s/python", library_dir);
	PyStatus status = start_interpreter();
	if (PyStatus_Exception(status)) {
		snprintf(failure, sizeof failure, "cannot start the Python interpreter of %s: %s; run `shardguard check`",
			 PYTHON_STDLIB, status.err_msg ? status.err_msg : "it exited");
		return failure;
	}
	return (process = run_bundle()) ? NULL : python_failure();
}

/* The process is a copy of slurmstepd's or the agent's memory, which the job's user must not read or trace. */
static PyObject *hide(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments))
{
	prctl(PR_SET_DUMPABLE, 0);
	Py_RETURN_NONE;
}

static const char *rehearse(const char *library_dir, bool has_slurm)
{
	if (prepare(library_dir))
		return failure;
	return PyObject_CallMethod(process, "rehearse", "si", library_dir, has_slurm) ? NULL : python_failure();
}

/* reserve(fd, size) gives 0 or an errno. Python's own posix_fallocate would change the file's size. */
static PyObject *reserve(PyObject *Py_UNUSED(self), PyObject *arguments)
{
	int fd, size;

	if (!PyArg_ParseTuple(arguments, "ii", &fd, &size))
		return NULL;
	return PyLong_FromLong(TEMP_FAILURE_RETRY(fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, size)) == 0 ? 0 : errno);
}

/* Nothing here is freed: the process ends when this returns. */
static const char *serve(const char *library_dir, const char *facts, size_t length, const int *channels)
{
	static PyMethodDef calls[] = { { "hide", hide, METH_NOARGS, NULL },
				       { "reserve", reserve, METH_VARARGS, NULL } };

	if (prepare(library_dir))
		return failure;
	PyObject *done = PyObject_CallMethod(process, "serve", "sy#(iii)NN", library_dir, facts, (Py_ssize_t)length,
					     channels[TASKS], channels[MAILBOX], channels[NODE_DIR],
					     PyCFunction_New(&calls[0], NULL), PyCFunction_New(&calls[1], NULL));
	return done ? NULL : python_failure();
}

__attribute__((visibility("default"))) const struct policy POLICY_SYMBOL = { rehearse, serve };
