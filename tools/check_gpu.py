"""Checks the CUDA backend on this machine's GPU, and writes one report.

It downloads nothing. It needs nvcc, CMake, ninja, pybind11, scikit-build-core, numpy, Pillow,
pytest and gguf; wheels of any that are missing can be brought along in a folder.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build/gpu"
SITE, BROUGHT, BUILD = WORK / "site", WORK / "brought", WORK / "cmake"
STEPS = ("install", "kernels", "instructions", "ops", "goldens", "sanitizer", "bench")
STEP_SECONDS = 570
# Where the build also looks for nvcc.
TOOLKITS = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
REPORTED_LINES = 120
# Each is a process, since the emulator takes one core.
TEST_GROUPS = (
    ["tests/session/test_conversation_goldens.py::test_duplex"],
    [
        "tests/session/test_conversation_goldens.py",
        "--deselect",
        "tests/session/test_conversation_goldens.py::test_duplex",
    ],
    ["tests/networks/test_speech_goldens.py"],
    [
        "tests/networks/test_perception_goldens.py",
        "tests/cuda/test_gpu.py",
        "tests/cuda/test_gpu_choice.py",
    ],
)


class StepFailed(Exception):
    pass


class Checker:
    """Each of STEPS is a method, which adds to `shown` what the report should have."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.emulated = options.device == "cuda-emulator"
        self.shown: list[str] = []
        self.deadline = 0.0
        paths = [str(SITE), str(BROUGHT), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PATH": os.pathsep.join([str(BROUGHT / "bin"), *os.get_exec_path()]),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the tests need none of a machine's plugins
            "OMNI_CPP_CUDA_MODULES": str(BUILD),
        }

    def take(self, step: str) -> tuple[str, str]:
        """The verdict, and the step's part of the report."""
        start, self.shown = time.monotonic(), []
        self.deadline = start + self.options.step_seconds
        try:
            verdict = getattr(self, step)() or "passed"
        except StepFailed as failure:
            verdict = f"FAILED ({failure})"
        heading = f"## {step}: {verdict}, {time.monotonic() - start:.0f} s"
        return verdict, "\n".join([heading, "", "```", *self.shown, "```", ""])

    def run(self, *command: object, show: bool = True, **settings: str) -> str:
        words = list(map(str, command))
        if not shutil.which(words[0], path=self.environment["PATH"]):
            raise StepFailed(f"{words[0]} was not found")
        with subprocess.Popen(
            words,
            cwd=ROOT,
            env=self.environment | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that its children end with it
        ) as process:
            try:
                output = process.communicate(timeout=self.deadline - time.monotonic())[0]
                problem = f"exit status {process.returncode}" if process.returncode else None
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                output, problem = process.communicate()[0], "out of time"
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        lines = output.splitlines()[-REPORTED_LINES:] if show or problem else []
        self.shown += [f"$ {shlex.join(words)}", *lines]
        if problem:
            raise StepFailed(problem)
        return output

    def build(self, *targets: str) -> str:
        settings = ["OMNI_PYTHON=OFF", "OMNI_TESTS=ON", "OMNI_CUDA=ON", "OMNI_CUDA_EMULATOR=ON"]
        settings.append(f"OMNI_CUDA_ARCHITECTURES={self.options.architectures}")
        settings.append(f"OMNI_WERROR={'ON' if self.options.werror else 'OFF'}")
        definitions = [f"-D{each}" for each in settings]
        self.run("cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *definitions, show=False)
        return self.run("cmake", "--build", BUILD, "--target", *targets, show=False)

    def build_modules(self, *targets: str) -> None:
        self.build("omni_cuda_emulator", *([] if self.emulated else ["omni_cuda"]), *targets)

    def install(self) -> None:
        """Without this step, the later ones use whichever omni_cpp Python finds."""
        shutil.rmtree(SITE, ignore_errors=True)
        wheels = sorted(self.options.wheels.resolve().glob("*.whl")) if self.options.wheels else []
        install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"]
        if wheels:  # first, since the build may need them
            self.run(*install, "--target", BROUGHT, *wheels)
        flags = [
            "--no-build-isolation",
            "--config-settings=cmake.define.OMNI_PROBE=ON",
            f"--config-settings=build-dir={WORK / 'wheel'}",
        ]
        self.run(*install, *flags, "--target", SITE, ROOT)

    def kernels(self) -> None:
        self.run(
            "nvcc",
            "-std=c++20",
            "-I.",
            "-c",
            "tests/native/driver_signatures.cpp",
            "-o",
            os.devnull,
        )
        (BUILD / "kernels.fatbin").unlink(missing_ok=True)  # only compiling shows the registers
        pattern = r"function 'omni_(\w+)' for '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) reg"
        found = re.findall(pattern, self.build("omni_cuda"), re.DOTALL)
        table: dict[str, dict[str, str]] = defaultdict(dict)
        for name, architecture, spilled, registers in found:
            table[name][architecture] = f"{registers}/{spilled}"
        columns = sorted({each[1] for each in found}, key=lambda name: int(name[3:]))
        rows = [["registers/bytes spilled", *columns]]
        rows += [[name, *map(table[name].__getitem__, columns)] for name in sorted(table)]
        self.shown += [f"{row[0]:<28}" + "".join(f"{cell:>8}" for cell in row[1:]) for row in rows]
        if not found:
            raise StepFailed("nvcc reported no kernel")
        if spilling := sorted({name for name, _, spilled, _ in found if int(spilled)}):
            raise StepFailed(f"{', '.join(spilling)} spill")

    def instructions(self) -> None:
        self.build_modules("test_cuda", "test_emulator")
        self.run(BUILD / "test_emulator")
        self.run(BUILD / "test_cuda", self.options.device, "instructions")

    def ops(self) -> None:
        self.build_modules("test_cuda")
        for order in ["reverse=0", "reverse=1"] if self.emulated else [""]:
            command = BUILD / "test_cuda", self.options.device, "ops", "streams"
            self.run(*command, OMNI_CPP_EMULATOR=order)

    def goldens(self) -> None:
        self.build_modules()
        chosen = ["-k", "not wide"] if self.emulated else ["-m", "not trained"]
        command = sys.executable, "-m", "pytest", "-q", "--device", self.options.device, *chosen
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda files: self.run(*command, *files), TEST_GROUPS))

    def sanitizer(self) -> str | None:
        if self.emulated or not shutil.which("compute-sanitizer"):
            return "skipped, since it needs a GPU and compute-sanitizer"
        self.build_modules("test_cuda")
        for tool in ("memcheck", "racecheck", "synccheck"):
            flags = ["--tool", tool, "--error-exitcode", "1"]
            self.run("compute-sanitizer", *flags, BUILD / "test_cuda", "cuda", "ops")
        return None

    def bench(self) -> None:
        self.build_modules()
        flags = ["-m", "synthetic:tiny", "--repeats", "1"] if self.emulated else []
        self.run(
            sys.executable,
            "-m",
            "omni_cpp",
            "bench",
            "--device",
            self.options.device,
            *flags,
            TQDM_DISABLE="1",
        )


def describe_machine() -> str:
    card = [
        "nvidia-smi",
        "--query-gpu=name,compute_cap,memory.total,driver_version",
        "--format=csv",
    ]
    lines = [time.strftime("%Y-%m-%d")]
    for command in (card, ["nvcc", "--version"]):
        if shutil.which(command[0]):
            lines += subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        else:
            lines.append(f"{command[0]} was not found")
    return "\n".join(["```", *lines, "```", ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--device", choices=["cuda", "cuda-emulator"], default="cuda")
    parser.add_argument("--report", type=Path, default=WORK / "report.md")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="installed with the package")
    parser.add_argument("--architectures", default="local", help="local, all, or such as '86;89'")
    parser.add_argument("--werror", action="store_true", help="treat warnings as errors")
    parser.add_argument("--step-seconds", type=int, default=STEP_SECONDS, help="each step's limit")
    options = parser.parse_args()

    toolkits = [f"{each}/bin" for each in TOOLKITS if each]
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), *toolkits])
    checker, failed = Checker(options), []
    parts = [f"# omni-cpp on {options.device}\n", describe_machine()]
    options.report.parent.mkdir(parents=True, exist_ok=True)
    for step in options.steps:
        verdict, part = checker.take(step)
        print(part, flush=True)
        parts.append(part)
        failed += [step] if verdict.startswith("FAILED") else []
        partial = options.report.with_name(options.report.name + ".partial")
        partial.write_text("\n".join(parts), encoding="utf-8")
        partial.replace(options.report)
    print(f"{', '.join(failed) or 'No step'} failed. The report is {options.report}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
