from setuptools import Extension, setup

import strata

library = Extension(
    "strata_toy.libtoy", ["toy.c"], include_dirs=[strata.get_include()], libraries=["m"], py_limited_api=True
)
setup(packages=["strata_toy"], ext_modules=[library])
