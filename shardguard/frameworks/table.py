"""The one list of frameworks. To add one, write a module that has a `FRAMEWORK`, and name it here.

If it has `patches`, name its package in hook/site/sitecustomize.py too.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .framework import Framework

# In the order in which `shardguard explain` names them.
MODULES = (
    "pytorch",
    "jax",
    "tensorflow",
    "cupy",
    "julia",
    "paddle",
)

FRAMEWORKS: "list[Framework]" = [
    __import__(name, globals(), fromlist=["FRAMEWORK"], level=1).FRAMEWORK for name in MODULES
]
