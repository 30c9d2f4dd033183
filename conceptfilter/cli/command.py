"""The base class of all commands: logging, and errors without tracebacks."""

import gc
import io
import logging
import sys
from typing import Any

import click

from conceptfilter.errors import InputError, is_out_of_memory

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100}

_EXTRA_MODULES = {
    *("PIL", "pillow_heif", "imagecodecs", "tifffile"),
    *("open_clip", "timm", "torch", "torchvision"),
    *("jinja2", "safetensors", "starlette", "tokenizers", "uvicorn"),
}


class Command(click.Command):
    """A command with `--quiet`, which reports expected failures as one line on stderr."""

    extra = "clip"  # the extra that installs a missing module other than matplotlib

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(click.Option(["-q", "--quiet"], is_flag=True, help="Print results and warnings only."))

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("conceptfilter"), logging.StreamHandler()
        log.setLevel(logging.WARNING if ctx.params.pop("quiet") else logging.INFO)
        log.addHandler(handler)
        log.propagate = False
        if isinstance(sys.stdout, io.TextIOWrapper):  # names in any script must print on any terminal
            sys.stdout.reconfigure(errors="backslashreplace")
        gc.set_threshold(100_000)  # at the default, garbage collection adds a second to importing torch
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:  # click exits silently on this
            raise
        except OSError as error:
            location = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{location}{error.strerror or error}") from error
        except MemoryError as error:
            raise click.ClickException(f"out of memory. {error}") from error
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise click.ClickException(f"out of memory: {str(error).partition('. ')[0]}; try --device cpu") from error
        except ModuleNotFoundError as error:
            raise click.ClickException(self._format_install_hint((error.name or "").partition(".")[0])) from error
        finally:
            log.removeHandler(handler)
            log.setLevel(logging.NOTSET)
            log.propagate = True

    def _format_install_hint(self, module: str) -> str:
        if module != "matplotlib" and module not in _EXTRA_MODULES:
            return f"this command needs the Python package {module}, which is not installed"
        extra = "plot" if module == "matplotlib" and self.extra == "clip" else self.extra
        return f'this command needs {module}; run pip install ".[{extra}]" in the project directory'
