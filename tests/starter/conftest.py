from ..service.conftest import clone  # noqa: F401
