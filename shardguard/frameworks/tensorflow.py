"""TensorFlow: no variable caps it, but this one stops it from taking the whole card at its start."""

from .framework import Framework

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..record import Edits
    from .target import Target

VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"


class TensorFlow(Framework):
    name = "TensorFlow"
    switches = (VARIABLE,)
    patches = {
        "tensorflow.python.eager.context": "hook.tensorflow.patch_context",
        "tensorflow.python.client.pywrap_tf_session": "hook.tensorflow.patch_sessions",
        "tensorflow.python.training.server_lib": "hook.tensorflow.patch_servers",
        "tensorflow.python.framework.errors_impl": "hook.tensorflow.patch_errors",
    }

    def apply(self, edits: "Edits", target: "Target") -> None:
        self.avoid_preallocation(edits)

    def avoid_preallocation(self, edits: "Edits") -> None:
        edits.set_default(VARIABLE, "true")


FRAMEWORK = TensorFlow()
