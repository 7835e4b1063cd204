"""Builds the native core: a plain shared library that links neither torch, Python nor OpenMP."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# Each level's flags for gcc and clang, and for MSVC.
LEVELS = {
    "portable": ([], []),
    "avx2": (AVX2, ["/arch:AVX2"]),
    "avx_vnni": ([*AVX2, "-mavxvnni"], ["/arch:AVX2"]),
    "avx512_vnni": ([*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"], ["/arch:AVX512"]),
}
# The AMX level is part of AVX-512-VNNI's object. No compiler uses its instructions unasked.
AMX = (["-mamx-tile", "-mamx-int8", "-DLB_AMX"], ["/DLB_AMX"])
AMX_PROBE = "#include <immintrin.h>\nvoid probe() { _tile_dpbsud(0, 1, 2); }\n"
# Without contraction, a sum's bits do not depend on how the compiler arranged the code around it.
UNIX_FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
]
# setuptools turns on /GL, with which the linker could move one level's instructions into another's code.
MSVC_FLAGS = ["/std:c++17", "/O2", "/GL-", "/EHsc", "/bigobj"]
# gcc does not align Windows stacks for AVX (bug 54412).
MINGW_FLAGS = ["-Wa,-muse-unaligned-vector-move", "-Wa,-mbig-obj"]
MINGW_LINK_FLAGS = ["-static", "-s"]  # Users do not have MinGW's DLLs.
# A wheel for other people must hold the core, with every level.
REQUIRED = os.environ.get("IPEX_LOWBIT_REQUIRE_CORE") == "1"


class BuildCore(build_ext):
    """Compiles csrc/kernels.cpp once for each instruction set that the compiler knows."""

    @property
    def is_for_windows(self) -> bool:
        return self.plat_name.startswith("win")

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".pyd" if self.is_for_windows else ".so")

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def accepts(self, flags: list[str], source: str = "int probe;") -> bool:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "probe.cpp")
            path.write_text(source)
            try:
                self.compiler.compile([str(path)], output_dir=folder, extra_postargs=flags)
            except CCompilerError:
                return False
        return True

    def defines(self, macro: str) -> bool:
        return self.accepts([], f"#ifdef {macro}\nint probe;\n#else\n#error Not this kind of target.\n#endif\n")

    def levels(self, msvc: bool) -> dict[str, list[str]]:
        x86 = self.defines("_M_X64" if msvc else "__x86_64__")
        wanted = {name: flags[msvc] for name, flags in LEVELS.items() if x86 or name == "portable"}
        known = {name: flags for name, flags in wanted.items() if self.accepts(flags)}
        if REQUIRED and known != wanted:
            raise CCompilerError(f"the compiler is too old for {', '.join(sorted(wanted.keys() - known.keys()))}")
        return known

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        newest = max(os.path.getmtime(path) for path in [*ext.sources, *ext.depends, __file__])
        if not (self.force or REQUIRED) and target.exists() and target.stat().st_mtime > newest:
            return
        msvc = self.compiler.compiler_type == "msvc"
        if not self.accepts([]):
            raise CCompilerError("no working C++ compiler: ipex_lowbit will run on its slower torch back end")
        mingw = self.is_for_windows and not msvc
        common = MSVC_FLAGS if msvc else [*UNIX_FLAGS, *(MINGW_FLAGS if mingw else ())]
        levels = self.levels(msvc)
        built = list(levels)
        if "avx512_vnni" in levels and (REQUIRED or self.accepts(AMX[msvc], AMX_PROBE)):
            levels["avx512_vnni"] = levels["avx512_vnni"] + AMX[msvc]
            built.append("amx")

        def compile_one(source: str, folder: str, macros: list[tuple[str, str]], flags: list[str]) -> str:
            output = os.path.join(self.build_temp, folder)
            return self.compiler.compile([source], output, macros, extra_postargs=[*common, *flags])[0]

        jobs = [
            ("csrc/api.cpp", "api", [(f"LB_HAS_{name}", "1") for name in built], []),
            ("csrc/openmp.cpp", "openmp", [], []),
        ]
        for name, flags in levels.items():
            jobs.append(("csrc/kernels.cpp", name, [("LB_LEVEL", name), (f"LB_LEVEL_{name}", "1")], flags))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, *zip(*jobs, strict=True)))
        # Where levels share a library function, the linker keeps the first copy: the one that runs everywhere.
        link_flags = MINGW_LINK_FLAGS if mingw else []
        self.compiler.link_shared_object(objects, str(target), extra_postargs=link_flags, target_lang="c++")


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


core = Extension(
    "ipex_lowbit.backends.cpu._core",
    sources=["csrc/api.cpp", "csrc/kernels.cpp", "csrc/openmp.cpp"],
    depends=sorted(path.as_posix() for path in Path("csrc").rglob("*.h")),
    optional=not REQUIRED,
)
setup(ext_modules=[core], cmdclass={"build_ext": BuildCore, "bdist_wheel": AnyPythonWheel})
