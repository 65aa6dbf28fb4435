"""Processes that must not outlive this one."""

import ctypes
import os
import signal


def die_with_parent() -> None:
    """A preexec_fn. The child also leaves our process group, so that it gets no signal twice."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)
    os.setpgid(0, 0)


def describe_end(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, probably for lack of memory"
    return f"ended with {signal.Signals(-status).name if status < 0 else f'status {status}'}"
