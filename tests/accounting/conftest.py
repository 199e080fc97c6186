import pytest

from tests.accounting.cluster import AccountingCluster


@pytest.fixture(scope="module")
def accounting_cluster(installation):
    """n1 and n2 have four simulated a100 of 40 GiB and 8 shards; n3 has two t4 of 16 GiB and 4 shards."""
    with AccountingCluster(installation) as cluster:
        yield cluster
