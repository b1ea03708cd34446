"""BuildKit's rules for variables, stages, mounts and the choice of files, without any machine."""

import asyncio
import hashlib
import io
import json
import stat
from contextlib import closing
from unittest.mock import Mock

import pytest

from aenv_cli.dockerfile import parse_dockerfile
from aenv_cli.dockerfile.mounts import RunMount, parse_mount
from aenv_cli.dockerfile.outline import Outline
from aenv_cli.dockerfile.words import expand
from aenv_cli.errors import InvalidInput, NotFound
from aenv_cli.registry.manifest import ImageConfig, LayerChain
from aenv_cli.registry.oci import RunConfig
from aenv_cli.registry.progress import no_progress
from aenv_cli.runtime.build import DockerfilePlan
from aenv_cli.runtime.build.archive import Archive
from aenv_cli.runtime.build.context import Selection
from aenv_cli.runtime.build.modes import Chmod
from aenv_cli.runtime.build.scope import Scope
from aenv_cli.runtime.build.stage import Stage
from tests.support.oci import tar_of


def follow(text, given=None, target="", **base):
    """Return the last stage's scope and settings. Each stage starts from the one before it."""
    outline, config, variables = Outline(parse_dockerfile(text), given or {}, target), ImageConfig(**base), {}
    for instructions in outline.needed({}).values():
        scope = Scope(outline, config, variables)
        for instruction in instructions:
            config = config.model_copy(update=scope.settings(instruction, config))
        variables = scope.variables
    return scope, config


@pytest.mark.parametrize(("text", "given", "in_steps", "in_image"), [
    ("FROM a\nARG V", {"V": "given"}, "given", "base"),
    ("FROM a\nARG V", {}, "base", "base"),
    ("FROM a", {"V": "given"}, "base", "base"),
    ("FROM a\nARG V=$V.1", {}, "base.1", "base"),
    ("FROM a\nARG V=", {}, "", "base"),
    ("ARG V=global\nFROM a\nARG V", {}, "global", "base"),
    ("FROM a\nARG V\nENV V=env", {"V": "given"}, "env", "env"),
    ("FROM a\nENV V=env\nARG V", {"V": "given"}, "given", "env"),
    ("FROM a\nARG V\nENV V=${V:-unset}", {"V": "given"}, "given", "given"),
    ("FROM a\nARG V=1 W=$V\nARG V=$W$W", {}, "11", "base"),
    ("FROM a AS b\nARG V=arg\nFROM b", {}, "base", "base"),
    ("FROM a AS b\nARG W=inherited\nFROM b\nENV V=$W", {}, "inherited", "inherited"),
    ("FROM a AS b\nONBUILD ARG V=trigger\nFROM b", {}, "trigger", "base"),
    ("FROM a\nARG TARGETSTAGE\nARG V=$TARGETSTAGE", {}, "default", "base"),
    ("ARG V=$TARGETSTAGE\nFROM a AS b\nARG V\nENV V=$V\nFROM b AS last", {}, "last", "last"),
    ("FROM a\nARG TARGETOS TARGETARCH\nARG V=$TARGETOS-$TARGETARCH", {"TARGETOS": "x"}, "x-amd64", "base"),
])  # fmt: skip
def test_the_later_of_arg_and_env_wins(text, given, in_steps, in_image):
    scope, config = follow(text, given, env={"V": "base"})
    assert (scope.variables["V"], config.env["V"]) == (in_steps, in_image)


def test_proxies_need_no_arg_and_come_in_both_cases():
    scope, _ = follow("FROM a", {"HTTP_PROXY": "p", "no_proxy": "", "OTHER": "x"})
    assert scope.proxies == {"http_proxy": "p", "HTTP_PROXY": "p"}


def test_exposed_ports():
    _, config = follow("FROM a\nARG P='1 2/UDP'\nEXPOSE $P 7-8/sctp 127.0.0.1:80:8080 1/")
    assert config.exposed_ports == ("1/tcp", "2/udp", "7/sctp", "8/sctp", "8080/tcp")
    with pytest.raises(InvalidInput, match="'9-8' is not a port"):
        follow("FROM a\nEXPOSE 9-8")


@pytest.mark.parametrize(("text", "written"), [
    ("""'$A' "${A}"\n""", """'1' "1"\n"""),
    (r"\\ \$A \\$A \n", r"\ $A \1 n"),
    ("\\\n", "\n"),
    ("$(x) ${B:-'b'}", "$(x) 'b'"),
])  # fmt: skip
def test_a_here_document_keeps_its_quotes_and_loses_its_escapes(text, written):
    assert expand(text, {"A": "1"}, keep_quotes=True) == written


def test_triggers_are_recorded_as_they_were_written():
    text = (
        "FROM a\nonbuild \\\n copy --chown=1 $A b\nONBUILD RUN <<END\nONBUILD is text\nEND\nONBUILD ENV A=1"
    )
    _, config = follow(text)
    assert config.on_build == ("copy --chown=1 $A b", "RUN <<END\nONBUILD is text\nEND", "ENV A=1")
    assert RunConfig.of(config).image_config().on_build == config.on_build


@pytest.mark.parametrize(("text", "triggers", "needed"), [
    ("FROM a AS x\nFROM a AS y\nFROM a\nRUN --mount=from=y,target=/y x", {}, [1, 2]),
    ("FROM a\nFROM a\nFROM a\nCOPY --from=0 a b", {}, [0, 2]),
    ("FROM a AS x\nFROM b AS x\nFROM x", {}, [1, 2]),
    ("FROM a AS x\nFROM x AS x", {}, [0, 1]),
    ("FROM a AS x\nFROM a AS y\nONBUILD COPY --from=x a b", {}, [1]),
    ("FROM a AS x\nFROM a AS y\nONBUILD COPY --from=x a b\nFROM y", {}, [0, 1, 2]),
    ("FROM a AS x\nFROM b AS y\nFROM c", {"c": ["COPY --from=y a b"], "b": ["COPY --from=x a b"]}, [0, 1, 2]),
])  # fmt: skip
def test_only_the_stages_that_the_target_draws_on_are_built(text, triggers, needed):
    async def triggers_of(image, _):
        return triggers.get(image, ())

    assert list(asyncio.run(Outline(parse_dockerfile(text), {}).resolve(triggers_of))) == needed


@pytest.mark.parametrize(("stage", "message"), [
    ("FROM a AS x\nRUN --mount=type=ssh x", "line 2: aenv does not offer RUN --mount=type=ssh"),
    ("FROM a AS x\nRUN --network=host x", "line 2: aenv does not offer RUN --network=host"),
    ("FROM a AS x\nRUN --device=gpu x", "line 2: aenv does not offer RUN --device"),
    ("FROM a AS x\nADD --keep-git-dir https://git.test/a.git#v1 /", "line 2: .* from a Git repository"),
    ("FROM a AS x\nCOPY --from=y a b", "line 2: stage y does not come before this one"),
    ("FROM a AS x\nCOPY --from=7 a b", "line 2: stage 7 does not come before this one"),
    ("FROM --platform=linux/s390x a AS x", "line 1: sandboxes run linux/amd64 or linux/arm64, not"),
])  # fmt: skip
def test_what_cannot_be_done_is_refused_only_in_a_stage_that_is_built(stage, message):
    text = f"{stage}\nFROM a AS y"
    assert list(DockerfilePlan(text).outline.needed({})) == [1]
    with pytest.raises(InvalidInput, match=message):
        DockerfilePlan(text, target="x")


@pytest.mark.parametrize(("trigger", "message"), [
    ("FETCH x", "cannot run the base's ONBUILD 'FETCH x': unknown instruction"),
    ("RUN a\nRUN b", "it is not one instruction"),
    ("FROM b", "FROM cannot be an ONBUILD trigger"),
    ("RUN --mount=type=ssh x", "aenv does not offer"),
])  # fmt: skip
def test_a_bases_bad_trigger_is_named_at_the_from(trigger, message):
    with pytest.raises(InvalidInput, match=f"line 2: .*{message}"):
        Outline(parse_dockerfile("\nFROM a"), {}).needed({0: [trigger]})


@pytest.mark.parametrize(("own", "asked"), [("COPY a /", ["/b"]), ("COPY a b /", []), ("COPY . /", [])])
def test_the_client_is_asked_for_what_triggers_copy(own, asked):
    async def triggers_of(*_):
        return ["COPY a b /"]

    assert asyncio.run(DockerfilePlan(f"FROM x\n{own}").paths_to_send(triggers_of)) == asked


def mount(text):
    return parse_mount(text, lambda word: expand(word, {"D": "dir"}), "/work")


@pytest.mark.parametrize(("text", "expected"), [
    ("target=.", {"type": "bind", "target": "/work", "source": "/", "read_only": True}),
    ("from=x,SRC=../$D,dst=/a,rw", {"origin": "x", "source": "/dir", "read_only": False}),
    ("rw,destination=/a,ro=T", {"read_only": True}),
    ('"target=/a,b"', {"target": "/a,b"}),
    ("type=cache,target=$D/", {"target": "/work/dir", "id": "dir", "read_only": False, "mode": 0o755}),
    ("type=CACHE,target=/a,id=b,sharing=locked,uid=1,mode=700", {"id": "b", "locked": True, "mode": 0o700}),
    ("type=tmpfs,target=/a,size=1.5MiB", {"size": 3 << 19, "read_only": False}),
    ("type=secret,id=a/b", {"id": "a/b", "target": "/run/secrets/b", "mode": 0o400, "required": False}),
    ("type=secret,target=.npmrc,required", {"id": ".npmrc", "target": "/work/.npmrc", "required": True}),
    ("type=secret,source=a,env=A", {"id": "a", "target": "", "variable": "A"}),
    ("type=secret,id=a,env=A,target=/a", {"target": "/a", "variable": "A"}),
])  # fmt: skip
def test_mount_options(text, expected):
    found: RunMount = mount(text)
    assert {name: getattr(found, name) for name in expected} == expected


@pytest.mark.parametrize(("text", "message"), [
    ("", "needs a target"),
    ("target=..", "needs a target other than /"),
    ("type=nfs,target=/a", "'nfs' is not a type of mount"),
    ("target", "'target' needs a value"),
    ("target=/a,uid=1", "a bind mount has no option 'uid'"),
    ("type=cache,target=/a,sharing=no", "cannot have sharing=no"),
    ("type=cache,target=/a,uid=root", "cannot have uid=root"),
    ("type=cache,target=/a,mode=9", "cannot have mode=9"),
    ("type=tmpfs,target=/a,size=big", "cannot have size=big"),
    ("target=/a,rw=maybe", "cannot have rw=maybe"),
    ("type=secret", "needs an id or a target"),
    ("type=secret,id=a,src=b", "not both"),
    ('"target=/a', "cannot read --mount"),
])  # fmt: skip
def test_bad_mount_options(text, message):
    with pytest.raises(InvalidInput, match=message):
        mount(text)


@pytest.mark.parametrize(("text", "before", "after"), [
    ("", 0o4755, 0o4755), ("0640", 0o4755, 0o640), ("+x", 0o644, 0o755), ("+w", 0o444, 0o666),
    ("u=rwX,go=rX", 0o600, 0o644), ("u=rwX,go=rX", 0o700, 0o755), ("a+X", stat.S_IFDIR | 0o600, 0o711),
    ("a-x,a+X", 0o700, 0o711), ("-X", 0o755, 0o644), ("g=u", 0o640, 0o660), ("go=", 0o2755, 0o700),
    ("u+s,+t", 0o755, 0o5755), ("o+st", 0o755, 0o755), ("u-w+x", 0o644, 0o544), ("=r", 0o4755, 0o444),
])  # fmt: skip
def test_chmod(text, before, after):
    assert Chmod(text).apply(before) == after


@pytest.mark.parametrize("text", ["rwx", "10000", "8", "u", "u+x,", "u+z"])
def test_bad_chmod(text):
    with pytest.raises(InvalidInput, match="is not a mode"):
        Chmod(text)


def picked(folder, selection):
    paths = ("t/a/b/c/d/foo", "t/a/b/c/d/e/bay", "t/a/b2/c/d/e/bar", "t/x.md", "t/a/y.md")
    with closing(Archive(folder)) as archive:
        archive.add_tar(io.BytesIO(tar_of(dict.fromkeys(paths, b""))), no_progress)
        sources = asyncio.run(selection.pick(archive, "the context"))
    return " ".join(sorted(path for one in sources for path, item in one.below if not item.is_folder))


@pytest.mark.parametrize(("pattern", "files"), [
    ("t/x.md", "t/x.md"),
    ("./t/a/b/c/d/.", "t/a/b/c/d/e/bay t/a/b/c/d/foo"),
    ("/t/a/b/./c/d", "c/d/e/bay c/d/foo"),
    ("/t/a/./b/./c", "b/c/d/e/bay b/c/d/foo"),
    ("/t/a/./*/c/d/e", "b/c/d/e/bay b2/c/d/e/bar"),
    ("/t/a/b*/./c/**/e", "c/d/e/bar c/d/e/bay"),
    ("**/*.md", "t/a/y.md t/x.md"),
    ("t/none*", ""),
])  # fmt: skip
def test_copy_parents(tmp_path, pattern, files):
    assert picked(tmp_path, Selection((pattern,), parents=True)) == files


@pytest.mark.parametrize(("excluded", "files"), [
    (("*.md", "a/b*"), "a/y.md"),
    (("**/*.md", "**/e"), "a/b/c/d/foo"),
    (("a", "!**/bar"), "a/b2/c/d/e/bar x.md"),
])  # fmt: skip
def test_copy_exclude(tmp_path, excluded, files):
    assert picked(tmp_path, Selection(("t",), excluded)) == files


def test_a_selection_names_what_is_wrong_with_it(tmp_path):
    with pytest.raises(NotFound, match=r"'t/\./none' is not in the context"):
        picked(tmp_path, Selection(("t/./none",), parents=True))
    with pytest.raises(InvalidInput, match=r"pattern '\['"):
        picked(tmp_path, Selection(("t",), ("[",)))


def test_a_step_that_aenv_0_1_cached_is_not_found():
    disk, asked = LayerChain(size=1), []
    cache = Mock(lock=lambda _: asyncio.Lock(), find=lambda key: asked.append(key) or disk)
    stage = Stage(Mock(), Mock(), cache, Mock(), Mock(disk=disk, architecture="amd64"), force=False)
    asyncio.run(stage.change("title", ["facts"], Mock()))
    old_key = hashlib.sha256(json.dumps([disk.model_dump(), ["facts"]], sort_keys=True).encode()).hexdigest()
    assert asked and old_key not in asked
