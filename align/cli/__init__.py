"""The `align` command: parse the arguments, call the command's function, and print what came of it."""

import io
import os
import sys
from collections.abc import Sequence

from align import commands
from align.cli.parser import parse
from align.cli.results import show
from align.errors import UserError, first_line, is_out_of_memory
from align.options import RunOptions, resolve
from align.system import processes
from align.system.allocator import collect_garbage_less_often, keep_freed_memory, never_collect_imports
from align.system.terminal import printable


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot take every character
    try:
        kind, given = parse(sys.argv[1:] if arguments is None else arguments)
        options = None if kind is RunOptions else resolve(kind, given)  # a mistake is refused before torch loads
        owns_the_process = arguments is None
        if owns_the_process:
            keep_freed_memory()
            collect_garbage_less_often()
        command = commands.function(kind.command)
        if owns_the_process:
            never_collect_imports()
        result = command(**given)
        show(options, result)
        return 0 if getattr(result, "passed", True) else 1
    except UserError as error:
        print(f"align: {printable(str(error))}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if processes.is_lost_contact(error):
            print(
                f"align: another process has gone ({first_line(error):.200}). The same command resumes.",
                file=sys.stderr,
            )
            return 1
        if not is_out_of_memory(error):
            raise
        print("align: out of memory. Try a lower --micro-tokens or --max-length, or a smaller model.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader of our output has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
