"""Running the command line on a real pseudo-terminal."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios

from tests.conftest import ROOT


def in_terminal(arguments, columns, **variables):
    """Everything that it prints there."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
    inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "NO_COLOR")}
    process = subprocess.Popen(
        [sys.executable, "-m", "convcalc", *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=terminal,
        stderr=terminal,
        cwd=ROOT,
        env={**inherited, "TERM": "xterm", "PYTHONUTF8": "1", **variables},
    )
    os.close(terminal)
    printed = b""
    # Linux ends the stream with an error once the process has gone.
    with contextlib.suppress(OSError):
        while chunk := os.read(screen, 65536):
            printed += chunk
    process.wait()
    os.close(screen)
    return printed.decode().replace("\r\n", "\n")
