import pytest

from tests.site.accounting import prometheus, workload
from tests.site.accounting.cluster import AccountingCluster


@pytest.fixture(scope="module")
def accounting_cluster(installation):
    """n1 and n2 have four simulated a100 of 40 GiB and 8 shards; n3 has two t4 of 16 GiB and 4 shards."""
    with AccountingCluster(installation) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def history(installation):
    """One in report mode that writes no notes, after the workload. It has `ids`, and a `prometheus`."""
    cluster = AccountingCluster(installation, "mode=report note=no", dbd_conf={"PrivateData": "jobs"})
    with cluster, prometheus.scraping(cluster) as server:
        cluster.prometheus, cluster.ids = server, workload.run(cluster)
        yield cluster
