"""turbo's C extension. It is optional: without a compiler or headers, turbo runs on wheels."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "backends/loadbench_backends/turbo/native"

setup(
    ext_modules=[
        Extension(
            "loadbench_backends.turbo._native",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            libraries=["jpeg"],
            # A libjpeg without libjpeg-turbo's cropping must fail the build, not the import.
            extra_compile_args=[
                "-O3",
                "-fvisibility=hidden",
                "-Werror=implicit-function-declaration",
            ],
            optional=True,
        )
    ]
)
