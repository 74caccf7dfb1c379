"""When the variables may be saved, whatever the format."""

from collections.abc import Callable, Collection

from popxl._base.log import Logger
from popxl.core.ir import Weight
from popxl.runtime.distributed import job
from popxl.runtime.state.weights import Weights

_log = Logger("session")


def vet_save(
    weights: Weights, saved: Collection[Weight], path: object, is_taken: Callable[[], bool]
) -> bool:
    """Raise if saving would pass old or bad values off as good. Return whether any is suspect."""
    if dropped := [c.name for c in weights.all.values() if c.is_changed and not c.is_on_device]:
        raise RuntimeError(
            f"Nothing is saved to {path}, because what runs did to {dropped} never reached the "
            "host. Save inside the `with` block, or leave `weights_to_host_on_exit` on. To save "
            "the older values, enter the Session again first."
        )
    if not (suspects := [weight for weight in saved if weights[weight].is_suspect]):
        return False
    program, names = suspects[0].value.body.program, [weight.value.name for weight in suspects]
    taken = [is_taken()]
    if program.replicas > program.local_replicas:
        taken = job.exchange("save suspect variables", taken[0])
    if taken[0]:
        raise RuntimeError(
            f"{path} is not replaced, because a fault may have partly updated {names}. Save to a "
            "new path, or first accept the values with `Session.weights_to_host`."
        )
    _log.warn(f"Saving {names} to {path}, although a fault may have partly updated them.")
    return True
