"""Where the packages are. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # kernels/ installs as fastconv.kernels: a top-level `kernels` would shadow Hugging Face's.
    packages=[
        *find_packages(include=["fastconv", "fastconv.*"], exclude=["fastconv.kernels*"]),
        "fastconv.kernels",
        *(f"fastconv.kernels.{name}" for name in find_packages("kernels")),
    ],
    package_dir={"fastconv.kernels": "kernels"},
    package_data={"": ["py.typed", "*.csv", "*.json"]},
)
