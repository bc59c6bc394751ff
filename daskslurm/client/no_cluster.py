"""Once a cluster has ended under its client, compute() raises. Dask would run the cluster's work on this machine."""

from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import dask
import distributed.client
from distributed import Client, default_client

from daskslurm.errors import DaskSlurmError

_OF_A_CLIENT = "dask.distributed"
_FIX = 'make a client of another cluster, or to compute on this machine, pass scheduler="threads"'


class _NoCluster(str):
    """A value for Dask's `scheduler` setting, which compute() calls if it is true, and otherwise passes over.

    It is text too, since Dask copies its config to other processes.
    """

    cause: str
    clients_made: int
    set_configs: dict[Client, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DaskSlurmError(self.cause, _FIX)

    def __bool__(self) -> bool:
        """Count as unset once a later client has been made, which restores this value as it closes."""
        return distributed.client._global_client_index[0] == self.clients_made

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (_OF_A_CLIENT,)


def forbid_local_compute(clients: list[Client], cause: str) -> None:
    """Make compute() raise, if it would go to one of `clients`."""
    with suppress(ValueError):
        if (current := dask.config.get("scheduler", None)) == _OF_A_CLIENT and default_client() in clients:
            setting = _NoCluster(_OF_A_CLIENT)
            setting.cause, setting.clients_made = cause, distributed.client._global_client_index[0]
            setting.set_configs = {client: getattr(client, "_set_config", None) for client in clients}
            if isinstance(current, _NoCluster) and current:  # An earlier call has replaced them already.
                setting.set_configs |= current.set_configs
            dask.config.set(scheduler=setting)
            for client in clients:  # As it closes, each would put back the setting that it found.
                client._set_config = nullcontext()  # type: ignore[assignment]


def allow_compute() -> None:
    """Undo `forbid_local_compute` if the client that compute() goes to has connected again."""
    setting = dask.config.get("scheduler", None)
    with suppress(ValueError):
        default = default_client()
        if isinstance(setting, _NoCluster) and default in setting.set_configs and default.status == "running":
            dask.config.set(scheduler=_OF_A_CLIENT)
            for client, set_config in setting.set_configs.items():
                client._set_config = set_config


def is_forbidden() -> bool:
    return isinstance(current := dask.config.get("scheduler", None), _NoCluster) and bool(current)
