"""Refusing work that cannot fit, before the operating system kills the process for it."""

from pathlib import Path

from emu.errors import TooLargeError

_NOT_WORTH_ASKING = 64 << 20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    import psutil

    available = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        try:
            available = min(available, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
        except (OSError, ValueError):
            continue
    return max(available, 0)


def require(size: int, what: str) -> None:
    if size > _NOT_WORTH_ASKING and size > (available := available_bytes()):
        raise TooLargeError(
            f"{what} needs {format_size(size)} of memory, but {format_size(available)} is available. "
            "Use smaller shapes, or run it in parts"
        )


def format_size(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.4g} {unit}" if size < 1 << 80 else "more than 2^80 bytes"
    return f"{size} bytes"
