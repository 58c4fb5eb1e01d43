"""`cluster.setup`, as shell code."""

import shlex
from collections.abc import Sequence


def setup_lines(lines: Sequence[str]) -> list[str]:
    """A line that fails ends the launch. None can read stdin, on which a host's request comes."""
    code = []
    for line in lines:
        message = shlex.quote(f"cluster.setup: this line failed: {line}")
        code.append(f"{{ {line}\n}} </dev/null >&2 || {{ printf '%s\\n' {message} >&2; exit 2; }}")
    return code
