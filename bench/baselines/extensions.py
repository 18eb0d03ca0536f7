"""The CUDA extensions of nerfacc 0.5.3 and gsplat 1.5.3. `python -m bench.baselines.extensions` builds them with nvcc.

Otherwise each library would compile on its first call, inside a timed case, and gsplat would compile all its kernels.
"""

import fcntl
import importlib
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils import cpp_extension

LIBRARIES = "nerfacc", "gsplat"
BUILD_DIRECTORY = Path(cpp_extension.get_default_build_root(), "evidence-transport-peers")
LOCK_FILE = BUILD_DIRECTORY / "build.lock"


def get_binary_path(library: str) -> Path:
    return BUILD_DIRECTORY / library / f"{library}_peer.so"


def build_extension(library: str) -> None:
    cuda = Path(importlib.import_module(library).__file__).parent / "cuda"
    sources, options = sorted(cuda.glob("csrc/*.c[up]*")), {"extra_cflags": ["-O3"], "extra_cuda_cflags": ["-O3"]}
    if library == "gsplat":  # only the spherical harmonics, with gsplat's compiler flags
        sources = [path for path in sources if "Harmonics" in path.name] + [Path(__file__).with_name("harmonics.cpp")]
        options["extra_include_paths"] = [str(cuda / "include"), str(cuda / "csrc/third_party/glm")]
        options["extra_cuda_cflags"].append("-use_fast_math")
    target = get_binary_path(library)
    target.parent.mkdir(parents=True, exist_ok=True)
    cpp_extension.load(target.stem, [*map(str, sources)], build_directory=str(target.parent), **options)


def load_extension(library: str) -> bool:
    """Load the extension from the wheel or `build_extension` as `{library}.csrc`, and return whether it exists."""
    name, path = f"{library}.csrc", get_binary_path(library)
    if name in sys.modules or importlib.util.find_spec(name):
        return True
    if LOCK_FILE.exists():
        with LOCK_FILE.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)  # wait for a build in another process
    if path.exists():
        spec = importlib.util.spec_from_file_location(path.stem, path)
        extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extension)
        sys.modules[library].csrc = sys.modules[name] = extension
    return path.exists()


def build_if_missing(library: str) -> None:
    try:
        if not (get_binary_path(library).exists() or importlib.util.find_spec(f"{library}.csrc")):
            build_extension(library)
        print(f"{library}: ready")
    except (ImportError, OSError, RuntimeError) as error:
        print(f"{library}: not built, so its CUDA code will not be timed: {error}")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("no CUDA device is available, so no extension is built")
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with LOCK_FILE.open("w") as lock, ThreadPoolExecutor() as executor:
        fcntl.flock(lock, fcntl.LOCK_EX)
        list(executor.map(build_if_missing, LIBRARIES))


if __name__ == "__main__":
    main()
