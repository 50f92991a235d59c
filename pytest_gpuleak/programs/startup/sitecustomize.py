"""`gpuleak run` puts this folder on PYTHONPATH, so each Python that the program starts runs this.

It starts watching the process, and then gives way to any other `sitecustomize`. It may be run by
an old Python, or by one that lacks our dependencies, and must then do no harm.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_HOME_OF_THE_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _watch(folder: str) -> None:
    earlier_modules = set(sys.modules)
    sys.path.append(_HOME_OF_THE_PACKAGE)
    try:
        from pytest_gpuleak.programs import processes

        processes.watch_a_new_python(earlier_modules)
    except Exception as error:
        try:
            with open(os.path.join(folder, str(os.getpid()) + ".unwatched"), "w") as file:
                file.write(sys.executable + " was not watched: " + str(error))
        except OSError:
            pass  # the job has ended
    finally:
        sys.path.pop()


def _give_way() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_is_a_helper = "multiprocessing.resource_tracker" in " ".join(getattr(sys, "orig_argv", ()))
if os.path.isdir(os.environ.get("GPULEAK_JOB", "")) and not _is_a_helper:
    _watch(os.environ["GPULEAK_JOB"])
_give_way()
