# shardguard's start-up hook. Every Python in a capped job compiles this file, 2.7 included, so it only
# waits: the rest of the hook is loaded when a framework is imported or one of our variables is defaulted.
import os
import sys

_here = os.path.dirname(__file__)
_wrote = " " + os.environ.get("SHARDGUARD_WROTE", "")
_hooked = ("torch", "jaxlib", "tensorflow", "cupy")  # the packages that hook/__init__.py patches


class _Tripwire:
    hook = None  # type: object
    failed = asking = False

    def find_spec(self, name, path=None, target=None):  # type: (str, object, object) -> object
        if self.asking or self.failed or name.partition(".")[0] not in _hooked:
            return None
        if self.hook:
            self.hook.install()  # type: ignore  # again, if the program has restored sys.meta_path
        elif "." in name:
            return None
        self.asking = True  # Python holds its global import lock here, so no other thread can see this
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next((s for s in (f.find_spec(name, path, target) for f in finders) if s), None)  # type: ignore
        finally:
            self.asking = False
        if not self.hook and spec and spec.loader:
            self.trip_before(spec.loader)
        return spec

    def trip_before(self, loader):  # type: (object) -> None
        """Importing under the global import lock can deadlock, so wait until the module is about to run."""

        def exec_module(module):  # type: (object) -> None
            vars(loader).pop("exec_module", None)
            self.trip()
            loader.exec_module(module)  # type: ignore

        if hasattr(loader, "exec_module") and isinstance(getattr(loader, "__dict__", None), dict):
            vars(loader).setdefault("exec_module", exec_module)
        else:
            self.trip()

    def trip(self):  # type: () -> bool
        """Whether this call has loaded the hook."""
        if self.hook or self.failed:
            return False
        try:
            # Under a name of its own, because the job may have another version of shardguard.
            package = type(sys)("_shardguard")
            package.__path__ = [os.path.dirname(os.path.dirname(_here))]
            sys.modules.setdefault("_shardguard", package)
            hook = __import__("_shardguard.hook").hook
            hook.install()
            self.hook = hook
        except Exception as error:
            self.failed = True
            if sys.stderr:
                sys.stderr.write("shardguard: this process is not capped: " + repr(error) + "\n")
        return True


def _setdefault(environ, key, value):  # type: (os._Environ[str], str, str) -> str
    if isinstance(key, str) and " " + key + "=" in _wrote and _tripwire.trip():
        return environ.setdefault(key, value)
    return _plain_setdefault(environ, key, value)


if sys.version_info >= (3, 6) and "SHARDGUARD_PLAN" in os.environ:
    _tripwire = _Tripwire()
    sys.meta_path.insert(0, _tripwire)  # type: ignore
    _plain_setdefault = os._Environ.setdefault
    os._Environ.setdefault = _setdefault  # type: ignore

if _here in sys.path and __name__ == "sitecustomize":
    _place = sys.path.index(_here)
    del sys.path[_place]
    _self = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this file shadows
    except ImportError as _error:
        if getattr(_error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _self)
        # Without the library to carry it, the hook reaches the children of a program that passes sys.path on.
        if _here in os.environ.get("PYTHONPATH", ""):
            sys.path.insert(_place, _here)
