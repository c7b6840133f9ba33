import pytest
import stand_in

collect_ignore_glob = [] if stand_in.IS_ACTIVE else ["test_*.py"]  # `make test-cuda` runs them


@pytest.fixture(autouse=True, scope="session")
def known_kernels():
    from stand_in import sources

    sources.keep()
