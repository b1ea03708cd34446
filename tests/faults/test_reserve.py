from contextlib import closing

from aenv_cli.runtime.catalog import Catalog
from tests.faults.disks import small_disk


def test_catalog_that_has_just_grown_takes_writes_without_end_on_a_full_disk(tmp_path):
    with small_disk(tmp_path, 64) as disk, closing(Catalog(disk.path / "catalog.db")) as catalog:
        catalog.set_meta("grown", "x" * 100_000)
        disk.fill()
        for number in range(4000):  # The log holds 1,500.
            catalog.set_meta("counter", str(number))
        assert catalog.get_meta("counter") == "3999"
