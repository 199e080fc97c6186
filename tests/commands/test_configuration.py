"""Finding and reading slurm.conf and plugstack.conf."""

import os

import pytest

from shardguard.errors import SlurmError
from shardguard.slurm.conf import FETCHED, ConfFiles
from shardguard.slurm.plugstack import Plugstack
from shardguard.slurm.site import Site


@pytest.mark.parametrize(
    "text",
    [
        "optional {plugin} {state}",
        "\n\n\t required\t{plugin}  {state}  # quiet=yes\n",
        "optional {plugin} {state}\r\n",
        "optional {plugin}\r\n",
        "\ufeffoptional {plugin} {state}\n",
        "Optional {plugin} {state}\n",
        "optional\xa0{plugin} {state}\n",
        'optional "{plugin}" {state}\n',
        "optional \\\n{plugin} {state}\n",
        "#optional {plugin}\n",
        "nonsense\noptional {plugin} {state}\n",
        "include {etc}/sub/*.conf\n",
        "include sub/a.conf\n",
        "include sub/a.conf\r\n",
        "include sub/none*.conf\n",
        "INCLUDE sub/a.conf\n",
    ],
)
def test_the_plugin_is_found_exactly_where_srun_loads_it(cluster, text):
    names = {
        "plugin": cluster.installation.plugin,
        "state": f"state_dir={cluster.state_dir}",
        "etc": cluster.etc,
    }
    (cluster.etc / "sub").mkdir(mode=0o755, exist_ok=True)
    (cluster.etc / "sub/a.conf").write_text("include deeper\n")
    (cluster.etc / "sub/deeper").write_text("optional {plugin} {state}\n".format(**names))
    path = cluster.etc / "plugstack.conf"
    path.write_bytes(text.format(**names).encode())
    found = any(os.path.isfile(line.plugin) for line in Plugstack(path, ConfFiles()).ours)
    assert found == ("--shardguard" in cluster.run("srun", "--help").stdout)


def test_a_file_that_includes_itself_is_an_error(tmp_path):
    (tmp_path / "plugstack.conf").write_text("include *.conf\n")
    with pytest.raises(SlurmError, match="includes itself"):
        Plugstack(tmp_path / "plugstack.conf", ConfFiles())


def test_includes_are_followed_among_the_files_of_a_configless_cluster():
    files = ConfFiles(
        {"plugstack.conf": b"include 10-*.conf", "10-a.conf": b"optional spank_shardguard.so quiet=yes"}
    )
    assert [line.words for line in Plugstack(FETCHED / "plugstack.conf", files).ours] == [["quiet=yes"]]


@pytest.mark.parametrize(
    ("slurm_conf", "name"),
    [
        ("ClusterName=c\n#PlugStackConfig=other.conf\n", "plugstack.conf"),
        ("plugstackconfig = {etc}/other.conf # a comment\r\n", "other.conf"),
        ('ClusterName=c PlugStackConfig="{etc}/other.conf"\n', "other.conf"),
        ("PlugStackConfig=\\\n{etc}/other.conf\n", "other.conf"),
        ("ClusterName=Site\nInclude %c.inc\n", "other.conf"),
    ],
)
def test_slurm_conf_says_where_plugstack_conf_is(tmp_path, monkeypatch, slurm_conf, name):
    (tmp_path / "slurm.conf").write_text(slurm_conf.format(etc=tmp_path))
    (tmp_path / "site.inc").write_text(f"PlugStackConfig={tmp_path}/other.conf\n")
    monkeypatch.setenv("SLURM_CONF", f"{tmp_path}/slurm.conf")
    assert Site(None, 1).plugstack.path == tmp_path / name


def test_a_bare_name_is_found_in_plugin_dir_and_a_link_leads_to_its_installation(
    tmp_path, monkeypatch, installation
):
    (tmp_path / "slurm.conf").write_text(f"PluginDir=/missing:{tmp_path}\n")
    (tmp_path / "plugstack.conf").write_text("optional spank_shardguard.so\n")
    (tmp_path / "spank_shardguard.so").symlink_to(installation.plugin)
    monkeypatch.setenv("SLURM_CONF", f"{tmp_path}/slurm.conf")
    assert Site(None, 1).installation().prefix == installation.prefix
