"""One line on why something failed."""

import signal


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    # Triton's starts with a position and the kernel's source, and ends with what is wrong.
    line = lines[-1] if type(error).__name__ == "CompilationError" else lines[0]
    return f"{type(error).__name__}: {line[:300]}"


def ending(code: int) -> str:
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"code {code}"
    return f"the worker ended with {how}"
