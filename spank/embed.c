/*
 * policy.so: an isolated interpreter, and the policy's modules, compiled in. Nothing of the job or of the
 * environment has a say in what it loads.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <marshal.h>

#include "embed.h"

/* write_bundle in shardguard/installer/generate.py makes this: (name, package, folder or None, code) for each module. */
__asm__(".section .rodata\n"
	"bundle_start: .incbin \"bundle.bin\"\n"
	"bundle_end:\n"
	".previous\n");
extern const char bundle_start[] __attribute__((visibility("hidden")));
extern const char bundle_end[] __attribute__((visibility("hidden")));

static PyObject *launch, *server;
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

static PyStatus search_in(PyConfig *config, const char *folder)
{
	wchar_t *wide = Py_DecodeLocale(folder, NULL);
	return wide ? PyWideStringList_Append(&config->module_search_paths, wide) : PyStatus_NoMemory();
}

static PyStatus start_interpreter(const char *packages)
{
	const char *search_path[] = { PYTHON_STDLIB, PYTHON_DYNLOAD, packages, PYTHON_CFFI };
	PyPreConfig early;
	PyConfig config;

	PyPreConfig_InitIsolatedConfig(&early);
	early.utf8_mode = 1;
	PyStatus status = Py_PreInitialize(&early);

	PyConfig_InitIsolatedConfig(&config);
	config.site_import = 0;
	config.write_bytecode = 0;
	config.module_search_paths_set = 1;
	/* With these given, Python does not search PATH and the disk for itself. */
	wchar_t **paths[] = { &config.program_name, &config.executable, &config.base_executable, &config.home };
	for (size_t i = 0; i < 4 && !PyStatus_Exception(status); i++)
		status = PyConfig_SetBytesString(&config, paths[i], paths[i] == &config.home ? PYTHON_HOME : PYTHON);
	for (size_t i = 0; i < 4 && !PyStatus_Exception(status); i++)
		if (search_path[i][0])
			status = search_in(&config, search_path[i]);
	return PyStatus_Exception(status) ? status : Py_InitializeFromConfig(&config);
}

/* Runs each module, and gives the last. A package gets its folder, for the modules that few launches need. */
static PyObject *run_bundle(const char *packages)
{
	PyObject *bundle = PyMarshal_ReadObjectFromString(bundle_start, bundle_end - bundle_start), *module = NULL;

	for (Py_ssize_t i = 0; bundle && i < PyTuple_GET_SIZE(bundle); i++) {
		const char *name, *parent, *folder;
		PyObject *code;

		if (!PyArg_ParseTuple(PyTuple_GET_ITEM(bundle, i), "sszO", &name, &parent, &folder, &code) ||
		    !(module = PyImport_AddModule(name)) || PyModule_AddStringConstant(module, "__package__", parent))
			return NULL;
		PyObject *globals = PyModule_GetDict(module);
		if (folder && PyModule_AddObject(module, "__path__",
						 Py_BuildValue("[N]", PyUnicode_FromFormat("%s/%s", packages, folder))))
			return NULL;
		if (PyDict_SetItemString(globals, "__builtins__", PyEval_GetBuiltins()) ||
		    !PyEval_EvalCode(code, globals, globals))
			return NULL;
	}
	return module;
}

static PyObject *text_list(int count, char **words)
{
	PyObject *list = PyList_New(count);

	for (int i = 0; list && i < count; i++) {
		PyObject *word = PyUnicode_DecodeFSDefault(words[i]);
		if (!word)
			return NULL;
		PyList_SET_ITEM(list, i, word);
	}
	return list;
}

static const char *prepare(const char *library_dir)
{
	char packages[PATH_MAX + 8];

	if (launch)
		return NULL;
	snprintf(packages, sizeof packages, "%s/python", library_dir);
	PyStatus status = start_interpreter(packages);
	if (PyStatus_Exception(status)) {
		snprintf(failure, sizeof failure, "cannot start the Python interpreter of %s: %s; run `shardguard check`",
			 PYTHON_STDLIB, status.err_msg ? status.err_msg : "it exited");
		return failure;
	}
	return (launch = run_bundle(packages)) ? NULL : python_failure();
}

static const char *rehearse(const char *library_dir)
{
	if (prepare(library_dir))
		return failure;
	return PyObject_CallMethod(launch, "rehearse", "s", library_dir) ? NULL : python_failure();
}

/* Nothing here is freed: the process ends as soon as its tasks have their answers. */
static const char *start(const char *library_dir, int fact_count, char **facts, int setting_count,
			 char **settings)
{
	if (prepare(library_dir))
		return failure;
	server = PyObject_CallMethod(launch, "Server", "sNN", library_dir, text_list(fact_count, facts),
				     text_list(setting_count, settings));
	return server ? NULL : python_failure();
}

static const char *answer(int fd)
{
	return PyObject_CallMethod(server, "answer", "i", fd) ? NULL : python_failure();
}

__attribute__((visibility("default"))) const struct policy POLICY_SYMBOL = { start, answer };
__attribute__((visibility("default"))) const struct warming WARMING_SYMBOL = { prepare, rehearse };
