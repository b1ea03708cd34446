"""Making and changing projects and their keys, and telling whose a key is."""

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

from aenv_cli.errors import Conflict, InvalidInput, LimitExceeded, NotFound
from aenv_cli.runtime.projects import PROJECT_NAME, Caller, acting_as, is_shared, qualified, sees
from aenv_cli.runtime.records import Snapshot, check_name, now
from aenv_cli.runtime.tenancy.directory import Directory, Key, Project, digest_of, new_key
from aenv_cli.runtime.tenancy.store import ProjectStore

# Of projects, of keys and of shared names. The whole directory then fits into one value of etcd's.
LIMIT = 1000


class Projects:
    def __init__(self, store: ProjectStore) -> None:
        self._store = store
        self._watches: dict[object, tuple[str, Callable[[], None]]] = {}
        store.on_change.add(self._tell_of_removals)

    async def caller_of(self, digest: str) -> Caller | None:
        directory = await self._store.read()
        if digest not in directory.keys:  # Another node may have just made it.
            directory = await self._store.read(fresh=True)
        key = directory.keys.get(digest)
        return directory.caller(key.project, digest) if key else None

    @contextmanager
    def watching(self, caller: Caller, on_removal: Callable[[], None]) -> Iterator[None]:
        """Call `on_removal` if the caller's key is removed during the block, or has just been."""
        self._watches[watch := object()] = caller.key, on_removal
        try:
            if caller.key not in self._store.directory.keys:
                self._tell_of_removals()
            yield
        finally:
            self._watches.pop(watch, None)

    def _tell_of_removals(self) -> None:
        for watch, (digest, on_removal) in list(self._watches.items()):
            if digest not in self._store.directory.keys:
                del self._watches[watch]
                on_removal()

    async def all(self) -> list[Project]:
        projects = (await self._store.read(fresh=True)).projects
        return [project for name, project in sorted(projects.items()) if sees(name)]

    async def set(
        self,
        name: str,
        quotas: Mapping[str, int | None],
        grant: Collection[str] = (),
        revoke: Collection[str] = (),
    ) -> Project:
        """Change a project, which is made if it is new. Quotas that are left out stay."""

        def change(directory: Directory) -> Directory:
            directory = _with_project(directory, name)
            project = directory.projects[name]
            grants = tuple(sorted({*project.grants, *grant} - {*revoke}))
            changed = project.model_copy(update={**quotas, "grants": grants})
            return directory.but(projects=directory.projects | {name: changed})

        await self._store.update(change)
        return self._store.directory.projects[name]

    async def remove(self, name: str) -> None:
        def change(directory: Directory) -> Directory:
            if name not in directory.projects:
                raise NotFound(f"no project {name!r}", hint="`aenv project ls` lists them")
            if any(key.project == name for key in directory.keys.values()):
                raise Conflict(f"project {name} still has keys", hint="`aenv key rm` removes them")
            return directory.but(projects={one: it for one, it in directory.projects.items() if one != name})

        await self._store.update(change)

    async def keys(self) -> list[Key]:
        keys = (await self._store.read(fresh=True)).keys.values()
        return sorted((key for key in keys if sees(key.project)), key=lambda key: (key.project, key.name))

    async def create_key(self, name: str, project: str) -> tuple[Key, str]:
        """Return the key's record and the key, which nothing keeps. A project that is new is made."""
        check_name(name)
        secret = new_key()
        key = Key(id=str(uuid.uuid4()), name=name, project=project, created_at=now(), ending=secret[-4:])

        def change(directory: Directory) -> Directory:
            directory = _with_project(directory, project)
            _check_room(directory.keys, "keys")
            _check_name_is_free(directory, key)
            return directory.but(keys=directory.keys | {digest_of(secret): key})

        await self._store.update(change)
        return key, secret

    async def rename_key(self, reference: str, name: str) -> None:
        check_name(name)

        def change(directory: Directory) -> Directory:
            digest = _find_key(directory, reference)
            renamed = directory.keys[digest].model_copy(update={"name": name})
            _check_name_is_free(directory, renamed)
            return directory.but(keys=directory.keys | {digest: renamed})

        await self._store.update(change)

    async def remove_key(self, reference: str) -> None:
        """By its ID, its name, or PROJECT~NAME."""

        def change(directory: Directory) -> Directory:
            digest = _find_key(directory, reference)
            return directory.but(keys={one: key for one, key in directory.keys.items() if one != digest})

        await self._store.update(change)

    async def share(self, name: str) -> None:
        check_name(name)

        def change(directory: Directory) -> Directory:
            _check_room(directory.shared - {name}, "shared templates")
            return directory.but(shared=directory.shared | {name})

        await self._store.update(change)

    async def unshare(self, name: str) -> None:
        def change(directory: Directory) -> Directory:
            if name not in directory.shared:
                known = ", ".join(sorted(directory.shared)) or "none"
                raise NotFound(f"{name!r} is not shared", hint=f"the shared names: {known}")
            return directory.but(shared=directory.shared - {name})

        await self._store.update(change)

    async def shared(self) -> list[str]:
        return sorted((await self._store.read(fresh=True)).shared)

    def shares(self, snapshot: Snapshot) -> bool:
        with acting_as(Caller(shared=self._store.directory.shared)):
            return not snapshot.project and any(map(is_shared, snapshot.names))


def _check_room(present: Collection[str], what: str) -> None:
    if len(present) >= LIMIT:
        raise LimitExceeded(f"a server has at most {LIMIT} {what}", hint="remove some")


def _with_project(directory: Directory, name: str) -> Directory:
    if name in directory.projects:
        return directory
    if not PROJECT_NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:80]!r} cannot name a project",
            hint="use up to 63 lower-case letters, digits, - and _, with a letter or digit first",
        )
    _check_room(directory.projects, "projects")
    return directory.but(projects=directory.projects | {name: Project(name=name, created_at=now())})


def _check_name_is_free(directory: Directory, key: Key) -> None:
    for other in directory.keys.values():
        if (other.project, other.name) == (key.project, key.name) and other.id != key.id:
            raise Conflict(
                f"project {key.project} has a key named {key.name!r}",
                hint="choose another, or remove that one",
            )


def _find_key(directory: Directory, reference: str) -> str:
    found = {
        digest: qualified(key.name, key.project)
        for digest, key in directory.keys.items()
        if reference in (key.id, key.name, qualified(key.name, key.project))
    }
    if len(found) > 1:
        raise InvalidInput(
            f"several projects have a key named {reference!r}",
            hint=f"say {' or '.join(sorted(found.values()))}",
        )
    if not found:
        raise NotFound(f"no key {reference[:80]!r}", hint="`aenv key ls` lists the keys")
    return next(iter(found))
