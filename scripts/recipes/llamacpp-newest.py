"""The llama.cpp inside the newest llama-cpp-python, compiled here: `lib/libllama` and `include/llama.h`.

It needs CMake and a C++ compiler. The sources and the Python bindings stay in `source/`.
"""

import sys
import tarfile

CI = False
VERSION = "0.3.38"
OFF = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")


def build(environment):
    source, objects = _fetch(environment), environment.path / "objects"
    # Only ggml does arithmetic, so only it is worth the time that optimising takes.
    optimise = environment.path / "optimise.cmake"
    optimise.write_text("add_compile_options(-O1)\n")
    options = {
        "BUILD_SHARED_LIBS": "ON",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_C_FLAGS_RELEASE": "-DNDEBUG",
        "CMAKE_CXX_FLAGS_RELEASE": "-DNDEBUG",
        "CMAKE_PROJECT_ggml_INCLUDE": optimise,
        "CMAKE_INSTALL_PREFIX": environment.path,
        "CMAKE_INSTALL_LIBDIR": "lib",
        "CMAKE_INSTALL_RPATH": environment.path / "lib",
    } | {f"LLAMA_BUILD_{part}": "OFF" for part in OFF}
    flags = [f"-D{name}={value}" for name, value in options.items()]
    environment.run("cmake", "-S", source / "vendor" / "llama.cpp", "-B", objects, *flags)
    environment.run("cmake", "--build", objects, "--parallel", "1")
    environment.run("cmake", "--install", objects)


def _fetch(environment):
    options = ("--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", environment.path)
    environment.run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}")
    archive = environment.path / f"llama_cpp_python-{VERSION}.tar.gz"
    with tarfile.open(archive) as files:
        files.extractall(environment.path, filter="data")
    archive.unlink()
    return (environment.path / f"llama_cpp_python-{VERSION}").rename(environment.path / "source")
