"""Toy projects with a C extension, whose one function says how much work a commit does."""

import shutil

import pytest

from ..toys import Project

needs_a_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

SOURCE = """
#include <Python.h>
#include "work.h"
static PyObject *work(PyObject *module, PyObject *unused) { return PyLong_FromLong(WORK); }
static PyMethodDef methods[] = {{"work", work, METH_NOARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "toy_ext", NULL, -1, methods};
PyMODINIT_FUNC PyInit_toy_ext(void) { return PyModule_Create(&definition); }
"""
SETUPTOOLS = {
    "setup.py": """
        import os
        from setuptools import Extension, setup
        if "bdist_wheel" in __import__("sys").argv:
            print("built", file=open(os.path.expanduser("~/builds"), "a"))
        setup(
            name="toy", version="1", packages=["toy"], package_dir={"": "src"},
            ext_modules=[Extension("toy_ext", ["csrc/ext.c"])],
        )
    """
}
SCIKIT_BUILD = {
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core", "torch==1.0"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "toy"
        version = "1"
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(toy C)
        find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
        Python_add_library(toy_ext MODULE csrc/ext.c WITH_SOABI)
        install(TARGETS toy_ext DESTINATION .)
    """,
}


class Compiled(Project):
    def __init__(self, root, benchmarks, files=SETUPTOOLS, **config):
        super().__init__(root, benchmarks, **config)
        self.home = root
        for name, text in (files | {"csrc/ext.c": SOURCE}).items():
            self.write(name, text)

    def work(self, amount):
        self.write("csrc/work.h", f"#define WORK {amount}\n")
        return self

    @property
    def builds(self):
        return len((self.home / "builds").read_text().split())
